import json
import zlib

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

from psenet.configs.schema import BackboneConfig, HeadConfig, ModelConfig
from psenet.models.loss import pse_loss
from psenet.models.network import PSENet
from psenet.models.network.head import convolve_by_level, convolve_joined
from psenet.models.network.modes import freeze, freeze_batch_norm, synchronise_batch_norm
from psenet.models.network.upsampling import upsample_like
from psenet.models.weights.fitting import last_stage_of


def build(backbone="tiny", stem="classic", last_stage="full"):
    config = BackboneConfig(type=backbone, stem=stem, last_stage=last_stage)
    return PSENet(ModelConfig(backbone=config, detection_head=HeadConfig(in_channels=32, hidden_dim=8)))


def variable(rng, *shape):
    return paddle.to_tensor(rng.standard_normal(shape, dtype=np.float32), stop_gradient=False)


def assert_close(found, wanted, tolerance=1e-4):
    """Equal to within a fraction of the largest value."""
    found, wanted = np.array(found), np.array(wanted)
    assert found.shape == wanted.shape
    assert np.abs(found - wanted).max() <= tolerance * np.abs(wanted).max()


def reference_weight(key, shape):
    z = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
    if len(shape) == 4:
        return z / np.sqrt(np.prod(shape[1:]))
    return 1 + 0.1 * np.abs(z) if key.endswith((".weight", "._variance")) else 0.1 * z


@pytest.mark.shared
def test_resnet50_reproduces_the_original(shared):
    layout = json.loads((shared / "reference/checkpoint_layout.json").read_text())["pdparams"]
    original = np.load(shared / "reference/forward.npz")
    model = PSENet(ModelConfig(backbone=BackboneConfig(type="resnet50")))
    assert [(key, list(value.shape)) for key, value in model.state_dict().items()] == list(layout.items())

    model.set_state_dict({key: reference_weight(key, layout[key]).astype(np.float32) for key in layout})
    images = paddle.to_tensor(original["imgs"])
    model.eval()
    assert_close(model(images), original["eval_logits"])

    maps = [original["training_masks"][:, None], original["gt_texts"][:, None], original["gt_kernels"]]
    masks = paddle.to_tensor(np.packbits(np.concatenate(maps, axis=1), axis=1, bitorder="little"))
    model.train()
    losses = pse_loss(model(images), masks, HeadConfig())
    for found, name in zip(losses, ["loss_text", "loss_kernels", "iou_text", "iou_kernel"], strict=True):
        assert_close(found, original[name])

    (losses.text + losses.kernels).mean().backward()
    parameters = dict(model.named_parameters())
    norms = [np.linalg.norm(parameters[name].grad.numpy().astype(float)) for name in original["grad_names"]]
    assert_close(norms, original["grad_norms"], 1e-3)


@pytest.mark.parametrize(("backbone", "stem"), [("tiny", "deep"), ("resnet18", "deep"), ("resnet18", "classic")])
def test_sides_need_not_be_multiples_of_32(backbone, stem):
    assert list(build(backbone, stem)(paddle.randn([2, 3, 44, 70])).shape) == [2, 7, 11, 18]


@pytest.mark.parametrize(("backbone", "published"), [("resnet34", 21_797_672), ("resnet101", 44_549_160)])
def test_classic_resnets_have_their_published_size(backbone, published):
    with paddle.LazyGuard():
        parameters = build(backbone).backbone.named_parameters()
    size = sum(np.prod(value.shape) for key, value in parameters if "._" not in key)
    classifier = 1000 * (513 if backbone == "resnet34" else 2049)
    assert size + classifier == published


@pytest.mark.parametrize("backbone", ["resnet18", "resnet50"])
def test_a_thin_last_stage_changes_nothing_before_it_and_shows_in_the_weights(backbone):
    with paddle.LazyGuard():
        full, thin = (
            {key: tuple(value.shape) for key, value in build(backbone, last_stage=stage).state_dict().items()}
            for stage in ("full", "thin")
        )
    assert {key.split(".")[1] for key, _ in full.items() ^ thin.items()} == {"layer4", "toplayer_"}
    assert sum(map(np.prod, thin.values())) < 0.45 * sum(map(np.prod, full.values()))
    assert (last_stage_of(full), last_stage_of(thin)) == ("full", "thin")


@pytest.mark.parametrize(("backbone", "stem"), [("tiny", "deep"), ("resnet18", "deep"), ("resnet18", "classic")])
def test_the_five_parts_of_a_backbone_are_all_of_it_in_order(backbone, stem):
    with paddle.LazyGuard():
        layer = build(backbone, stem).backbone
    assert len(layer.parts()) == 5
    assert [p.name for part in layer.parts() for p in part.parameters()] == [p.name for p in layer.parameters()]


def test_synchronising_keeps_the_weights_and_leaves_frozen_layers_frozen():
    model = build()
    freeze(model.backbone.stem)
    before = model.state_dict()
    synchronise_batch_norm(model)
    plain = [name for name, layer in model.named_sublayers() if type(layer) is nn.BatchNorm2D]
    assert plain == ["backbone.stem.bn"]
    assert isinstance(model.det_head.bn1, nn.SyncBatchNorm)
    assert [(key, id(value)) for key, value in model.state_dict().items()] == [(k, id(v)) for k, v in before.items()]


def test_fresh_weights_follow_from_the_seed():
    def weights(seed):
        paddle.seed(seed)
        return np.concatenate([value.numpy().ravel() for value in build().parameters()])

    assert np.array_equal(weights(1), weights(1))
    assert not np.array_equal(weights(1), weights(2))


def test_fresh_convolutions_have_the_originals_variance():
    weight = build().backbone.stages[3][1].conv.weight.numpy()
    assert weight.var() == pytest.approx(2 / np.prod(weight.shape[:3]), rel=0.05)


@pytest.mark.parametrize("seed", range(5))
def test_upsampling_by_matrices_is_bilinear_interpolation(seed):
    rng = np.random.default_rng(seed)
    small = rng.integers(1, 9, 2)
    size = (small + rng.integers(1, 30, 2)).tolist()
    x = variable(rng, 2, 3, *small)
    assert_close(upsample_like(x, paddle.zeros([1, 1, *size])), F.interpolate(x, size, mode="bilinear"))


@pytest.mark.parametrize("size", [(16, 24), (11, 18), (3, 5)])
def test_fast_head_matches_the_plain_one_in_values_and_gradients(size):
    rng = np.random.default_rng(0)
    layer = nn.Conv2D(20, 6, 3, padding=1, bias_attr=nn.initializer.Normal())
    levels = [variable(rng, 2, 5, *(-(-side // stride) for side in size)) for stride in (1, 2, 4, 8)]
    upstream = variable(rng, 2, 6, *size)

    def outcome(convolve):
        result = convolve(layer, levels)
        return [result, *paddle.grad(result, [layer.weight, layer.bias, *levels], upstream)]

    for fast, plain in zip(outcome(convolve_by_level), outcome(convolve_joined), strict=True):
        assert_close(fast, plain)


def test_exported_graph_takes_any_size(tmp_path):
    model = build()
    model.eval()
    images = paddle.randn([2, 3, 64, 100])
    eager = model(images)
    spec = [paddle.static.InputSpec([None, 3, None, None], "float32")]
    paddle.jit.save(model, str(tmp_path / "model"), input_spec=spec)
    assert_close(paddle.jit.load(str(tmp_path / "model"))(images), eager)


def test_frozen_batch_norm_stays_as_it_is_while_the_rest_trains():
    model = build()
    freeze_batch_norm(model)
    model.train()
    before = {key: value.numpy() for key, value in model.state_dict().items()}
    model(paddle.randn([2, 3, 64, 64])).sum().backward()
    paddle.optimizer.Adam(0.1, parameters=model.parameters()).step()
    changed = {key for key, value in model.state_dict().items() if not np.array_equal(value, before[key])}
    assert changed == {key for key in before if ".conv" in key}


def test_frozen_batch_norm_is_an_affine_map_in_both_directions():
    rng = np.random.default_rng(0)
    state = {key: rng.uniform(0.5, 2, 3).astype(np.float32) for key in ("weight", "bias", "_mean", "_variance")}
    layer = nn.BatchNorm2D(3)
    layer.set_state_dict(state)
    freeze_batch_norm(layer)
    x, upstream = variable(rng, 2, 3, 4, 5), variable(rng, 2, 3, 4, 5)
    y = layer(x)
    y.backward(upstream)

    weight, bias, mean, variance = (value[:, None, None] for value in state.values())
    scale = weight / np.sqrt(variance + 1e-5)
    assert_close(y, (x.numpy() - mean) * scale + bias)
    assert_close(x.grad, upstream.numpy() * scale)
