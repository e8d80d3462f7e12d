"""DBNet's targets, loss and decoding. The numbers called PaddleOCR's are what its release 2.10 gives for WORDS."""

import cv2
import numpy as np
import paddle
import pytest

import psenet
from psenet.configs.schema import TestConfig
from psenet.models import ops
from psenet.models.db import DB
from psenet.models.db.decoding import decode
from psenet.models.db.loss import as_expressions, with_known_gradient
from psenet.models.db.targets import BAND, KERNEL, TRAINING, draw_targets
from psenet.models.ops.batch_norm import fold_batch_norm
from tests.blots import box

SHAPE = (192, 256)
WORDS = [box(20, 20, 100, 30), np.float32([[130, 110], [220, 80], [230, 110], [140, 140]]), box(20, 150, 60, 20)]


def targets_of(words, ignore=None, shape=SHAPE, min_text_size=0):
    return draw_targets(words, ignore or [False] * len(words), box(0, 0, *shape[::-1]), shape, 0.4, min_text_size)


def logits_of(bits):
    return cv2.GaussianBlur(np.float32(bits & KERNEL != 0), (0, 0), 1) * 12 - 6


def model_config(loss="DiceLoss"):
    overrides = {"model.type": "DBNet", "model.detection_head.loss_probability.type": loss}
    return psenet.load_config("quickstart", overrides).model


def test_targets_and_boxes_are_paddleocrs():
    bits, nearness = targets_of(WORDS, [False, False, True])
    assert (np.count_nonzero(bits & KERNEL), np.count_nonzero(~bits & TRAINING)) == (1936, 1281)
    assert np.count_nonzero(bits & BAND) == pytest.approx(11878, rel=0.03)
    across_an_edge = [0.3, 0.329, 0.452, 0.576, 0.7, 0.576, 0.452, 0.329, 0.3, 0.3]
    assert 0.3 + 0.4 / 255 * nearness[8:36:3, 70] == pytest.approx(across_an_edge, abs=0.002)

    found = sorted(one.polygon.tolist() for one in decode(logits_of(bits), SHAPE, TestConfig(min_score=0.6)))
    np.testing.assert_allclose(found, [box(23, 23, 94, 24), [[130, 110], [219, 80], [229, 109], [140, 139]]], atol=1)


@pytest.mark.parametrize("bbox_type", ["rect", "poly"])
def test_any_word_has_one_kernel_and_comes_back_as_one_clockwise_polygon_around_it(bbox_type):
    rng, config = np.random.default_rng(0), TestConfig(min_score=0, min_area=0, bbox_type=bbox_type)
    dumbbell = np.float32([[0, 0], [30, 0], [30, 12], [60, 12], [60, 0], [90, 0], [90, 30], [0, 30], [0, 16]]) + 50
    turned = [((128, 96), (rng.uniform(6, 150), rng.uniform(6, 60)), rng.uniform(-90, 90)) for _ in range(40)]
    for word in [dumbbell, *map(cv2.boxPoints, turned)]:
        kernel = targets_of([word])[0] & KERNEL != 0
        (found,) = decode(np.where(kernel, np.float32(9), np.float32(-9)), (384, 768), config)
        assert cv2.contourArea(found.polygon, oriented=True) > 0
        y, x = np.argwhere(kernel)[kernel.sum() // 2]
        assert cv2.pointPolygonTest(found.polygon, (3.0 * x + 1, 2.0 * y + 0.5), True) > -1


def test_words_without_area_or_below_min_text_size_are_ignored_and_padding_is_empty():
    odd = [box(5, 5, 40, 0), box(5, 20, 40, 7), box(-1e6, -1e6, 5, 5), np.zeros((0, 2))]
    bits, nearness = targets_of(odd, min_text_size=8)
    assert not (bits & (KERNEL | BAND) | nearness).any()
    assert not bits[23, 20] & TRAINING
    assert not draw_targets(WORDS, [False] * 3, box(0, 0, 99, 191), SHAPE, 0.4, 0)[:, :, 100:].any()


def test_a_hole_is_no_word_and_thresholds_drop_faint_and_small_kernels():
    logits = np.full((64, 96), -9, np.float32)
    logits[8:28, 8:48], logits[40:50, 8:48], logits[40:42, 70:72] = 9, 0, 9
    logits[14:22, 20:30] = -9
    settings = ({}, {"min_score": 0.4}, {"min_score": 0.4, "pixel_score": 0.6}, {"min_area": 4})
    assert [len(decode(logits, (64, 96), TestConfig(**setting))) for setting in settings] == [1, 2, 1, 2]


def published_loss(first, second, planes, kind):
    """Of one sample, as the paper and PaddleOCR define it."""
    p, t = 1 / (1 + np.exp(-np.float64([first, second])))
    counted, kernel, band = (planes[0] & bit != 0 for bit in (TRAINING, KERNEL, BAND))

    def dice(x):
        return 1 - 2 * x[kernel & counted].sum() / (x[counted].sum() + kernel[counted].sum())

    inside = -np.log(p[kernel & counted])
    entropy = np.append(inside, np.sort(-np.log(1 - p[~kernel & counted]))[-3 * len(inside) :]).mean()
    distance = np.abs(t - 0.3 - 0.4 / 255 * planes[1])[band].mean()
    return 5 * (dice(p) if kind == "DiceLoss" else entropy) + 10 * distance + dice(1 / (1 + np.exp(-50 * (p - t))))


@pytest.mark.parametrize("kind", ["DiceLoss", "BCELoss"])
def test_both_forms_of_the_loss_have_the_published_value_and_one_gradient(kind):
    head, words = model_config(kind).detection_head, [box(4, 4, 40, 12), box(10, 20, 30, 9)]
    planes = np.stack([targets_of(words, ignore, (32, 48)) for ignore in ([0, 0], [0, 1], [1, 1])])
    values = np.random.default_rng(0).normal(0, 2, (2, 3, 1, 32, 48)).astype(np.float32)
    results = []
    for form in (as_expressions, with_known_gradient):
        first_two, _ = form([paddle.to_tensor(one[:2]) for one in values], paddle.to_tensor(planes[:2]), head)
        wanted = np.mean([published_loss(*values[:, n, 0], planes[n], kind) for n in range(2)])
        assert first_two.item() == pytest.approx(wanted, rel=1e-4)

        logits = [paddle.to_tensor(one, stop_gradient=False) for one in values]
        total, terms = form(logits, paddle.to_tensor(planes), head)
        (3 * total).backward()
        results.append([[term.item() for term in (total, *terms)], *(one.grad.numpy() for one in logits)])
    for one, other in zip(*results, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-3, atol=1e-6)


def test_the_fast_network_has_the_plain_ones_loss_gradients_and_logits():
    config, family = model_config(), DB()
    images = paddle.to_tensor(np.random.default_rng(0).normal(size=(2, 3, 62, 66)).astype(np.float32))
    targets = paddle.to_tensor(np.stack([targets_of([box(4, 4, 50, 20)], shape=(62, 66))] * 2))
    results = []
    for prepare in (lambda model: model, lambda model: ops.tune(model, "cpu")):
        paddle.seed(0)
        model = family.build(config)
        means = family.loss(prepare(model)(images), targets, config)
        means["loss"].backward()
        assert family.log_format.format(**{key: mean.item() for key, mean in means.items()}).startswith("Loss(")
        slopes = [branch.conv2.weight.grad for branch in (model.probability, model.threshold)]
        model.eval()
        with paddle.no_grad():
            logits = prepare(fold_batch_norm(model))(images) if results else model(images)
        results.append([one.numpy() for one in (means["loss"], *slopes, logits)])
    for plain, fast in zip(*results, strict=True):
        np.testing.assert_allclose(fast, plain, atol=2e-3 * np.abs(plain).max())
