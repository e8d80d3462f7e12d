"""The benchmark compares like with like only if the plain baseline and psenet give the same results."""

import shutil
import sys
from types import SimpleNamespace

import cv2
import numpy as np
import paddle
import pytest

from benchmarks.baseline import decoding, network, samples, training
from benchmarks.speed.inputs import logits_like, page_logits, unpacked
from psenet.configs.schema import BackboneConfig, HeadConfig, ModelConfig, TestConfig, TrainData
from psenet.datasets.records import Instance, Record
from psenet.detection import samples as our_samples
from psenet.detection.inference.runtimes import EagerNetwork
from psenet.models.pse.decoding import decode
from psenet.models.pse.loss import pse_loss
from psenet.models.pse.network import PSENet
from psenet.models.pse.targets import draw_targets
from tests.models.test_expansion import agreement, label_map
from tests.models.test_network import assert_close, reference_weight

compiled = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("c++"), reason="needs a C++ compiler")

POLYGONS = np.int32(
    [
        [(20, 30), (150, 20), (155, 70), (25, 80)],
        [(140, 60), (230, 70), (225, 110), (135, 100)],
        [(60, 120), (130, 120), (130, 150), (60, 150)],
    ]
)
IGNORED = [False, False, True]
WORDS = tuple(map(Instance, np.float32(POLYGONS), IGNORED))
SHAPE = (160, 256)
MASKS = draw_targets(
    [word.polygon for word in WORDS],
    [word.ignore for word in WORDS],
    np.array([(0, 0), (256, 0), (256, 160), (0, 160)]),
    SHAPE,
    7,
    0.4,
)


def test_folded_resnet50_gives_the_plain_networks_logits():
    plain, ours = network.build(), PSENet(ModelConfig(backbone=BackboneConfig(type="resnet50")))
    assert set(plain.state_dict()) == set(ours.state_dict())
    weights = {key: np.float32(reference_weight(key, tensor.shape)) for key, tensor in plain.state_dict().items()}
    plain.set_state_dict(weights)
    plain.eval()
    ours.set_state_dict(weights)
    image = np.random.default_rng(0).standard_normal((1, 3, 256, 288), np.float32)
    with paddle.no_grad():
        assert_close(EagerNetwork(ours, "cpu")(image), plain(paddle.to_tensor(image)))


def test_losses_and_their_gradient_agree():
    noise = np.random.default_rng(0).standard_normal((7, 40, 64), np.float32)
    logits = paddle.to_tensor((logits_like(MASKS) / 4 + noise)[None], stop_gradient=False)
    maps = paddle.to_tensor(unpacked(MASKS[None]))
    plain = training.losses(logits, {"training": maps[:, 0], "text": maps[:, 1], "kernels": maps[:, 2:]})
    ours = pse_loss(logits, paddle.to_tensor(MASKS[None]), HeadConfig())
    for found, wanted in zip(ours, plain, strict=True):
        assert_close(found, wanted)
    assert_close(*(paddle.grad((losses[0] + losses[1]).sum(), logits)[0] for losses in (ours, plain)))


def test_targets_agree():
    assert np.array_equal(unpacked(MASKS), samples.draw_maps(POLYGONS, IGNORED, SHAPE))


@pytest.mark.parametrize(("scale", "degrees"), [(1.25, 9.0), (1.0, -6.0), (0.75, 3.0)])
def test_one_warp_gives_what_scaling_rotating_and_cropping_give(scale, degrees):
    uniform = iter([scale, 1.0, degrees, 0.0, 0.0])  # between and after them: no stretch, and no change of colour
    central = SimpleNamespace(uniform=lambda *_: next(uniform), random=lambda size=0: 0.5 if size else 1.0)
    image = cv2.resize(np.random.default_rng(0).integers(0, 255, (10, 16, 3), np.uint8), SHAPE[::-1])
    config = TrainData(type="TextDataset", short_size=160, img_size=96)
    ours = our_samples.make_sample(
        Record("a", image, WORDS), config, ModelConfig(backbone=BackboneConfig(type="tiny")), central
    )

    scaled = cv2.resize(image, None, fx=scale, fy=scale)
    corner = (np.array(scaled.shape[:2]) - 96) // 2
    plain = samples.crop(samples.rotate(scaled, degrees, cv2.INTER_LINEAR), corner, 96)
    assert np.abs(ours["image"] - np.float32(plain)).mean() < 0.5

    maps = samples.draw_maps(np.int32(np.rint(POLYGONS * scale)), IGNORED, scaled.shape[:2])
    for found, whole in zip(unpacked(ours["masks"]), maps, strict=True):
        wanted = samples.crop(samples.rotate(whole, degrees, cv2.INTER_NEAREST), corner, 96)
        edges = samples.crop(samples.rotate(near_edges(whole), degrees, cv2.INTER_NEAREST), corner, 96)
        assert not ((found != wanted) & (edges == 0)).any()


def near_edges(mask):
    """Corners, the distance to shrink by and the rotation are each rounded to whole pixels."""
    return cv2.morphologyEx(mask, cv2.MORPH_GRADIENT, np.ones((7, 7), np.uint8))


@compiled
@pytest.mark.parametrize("touching", [False, True])
def test_a_page_decodes_to_the_same_instances_and_boxes(touching):
    logits = page_logits(60, touching)
    size = 4 * logits.shape[1], 4 * logits.shape[2]
    maps = np.stack([cv2.resize(one, size[::-1]) for one in logits])
    assert cv2.connectedComponents(np.uint8(maps[0] > 0), connectivity=4)[0] - 1 == (10 if touching else 60)
    assert agreement(label_map(logits, size, 16), decoding.expand(maps)) >= 0.995

    ours = np.array([found.polygon for found in decode(logits, size, size, TestConfig())])
    assert len(ours) == 60
    np.testing.assert_allclose(np.sort(ours, axis=1), np.sort(decoding.decode(maps, size), axis=1), atol=0.5)


@compiled
@pytest.mark.shared
@pytest.mark.parametrize("photograph", range(5))
def test_the_compiled_search_agrees_with_the_original(shared, photograph):
    original = np.load(shared / "reference/expansion.npz")
    logits, wanted = np.float32(original[f"logits_{photograph}"]), original[f"labels_{photograph}"]
    maps = np.stack([cv2.resize(one, wanted.shape[::-1]) for one in logits])
    assert agreement(decoding.expand(maps), wanted) >= 0.995
