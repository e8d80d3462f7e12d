import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle import nn

from psenet.models import ops
from psenet.models.backbones import Bottleneck, freeze_stages
from psenet.models.ops import tune
from psenet.models.ops.batch_norm import freeze, freeze_batch_norm, synchronise_batch_norm
from psenet.models.ops.cpu import bfloat16, library, onednn, winograd
from psenet.models.ops.layers import (
    Conv,
    ConvBlock,
    FoldableNorm,
    PixelShuffle,
    PyramidConv,
    ReLU,
    SlicedPyramidConv,
    TransposedConv,
)
from tests.models.test_network import assert_close, build, variable

needs_onednn = pytest.mark.skipif(not library.version(), reason="this Paddle has no oneDNN")


@pytest.fixture(autouse=True)
def _same_weights():
    paddle.seed(0)


def outcome(model, *inputs, passes=1):
    """The result, the gradients of all that wants one, and the weights and statistics afterwards."""
    tensors = [x for x in (*paddle.utils.flatten(inputs), *model.parameters()) if not x.stop_gradient]
    for _ in range(passes):
        result = model(*inputs)
        slopes = np.random.default_rng(0).standard_normal(result.shape, np.float32)
        (result * paddle.to_tensor(slopes).astype(result.dtype)).sum().backward()
    arrays = [result.numpy(), *(x.grad.numpy() for x in tensors), *(x.numpy() for x in model.parameters())]
    for x in tensors:
        x.clear_gradient(False)
    return arrays


def assert_tuning_changes_nothing(plain, *inputs, change=lambda model: None, passes=1):
    fast = tune(copy.deepcopy(plain), "cpu")
    for model in (plain, fast):
        change(model)
    found, wanted = (outcome(model, *inputs, passes=passes) for model in (fast, plain))
    largest = max(np.abs(array).max() for array in wanted)
    for one, other in zip(found, wanted, strict=True):
        if np.abs(other).max() < 1e-5 * largest:  # a bias before a BatchNorm has no gradient but rounding
            assert np.abs(one - other).max() < 1e-5 * largest
        else:
            assert_close(one, other)


def smooth(model):
    """Keeps most ReLUs away from zero. One that rounding flips changes a gradient by far more than 1e-4."""
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, nn.BatchNorm2D):
            layer.bias.set_value(paddle.full_like(layer.bias, 3.0))
    return model


def images(*shape):
    return paddle.to_tensor(np.random.default_rng(1).standard_normal((shape[0], 3, *shape[1:]), np.float32))


def synchronise(model):
    synchronise_batch_norm(model, SimpleNamespace(rank=0, size=1, all_reduce=lambda *tensors: None))


CHANGES = {
    "as built": lambda model: None,
    "frozen stages": lambda model: freeze_stages(model, 2),
    "frozen backbone": lambda model: freeze_stages(model, 5),
    "frozen neck": lambda model: freeze(model.fpn),
    "frozen head": lambda model: freeze(model.det_head),
    "freeze_bn": freeze_batch_norm,
    "sync_bn": synchronise,
    "eval mode": lambda model: model.eval(),
    "a hook": lambda model: model.fpn.smooth2_.conv.register_forward_post_hook(lambda layer, x, y: y.tanh()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_tuned_network_has_the_same_logits_gradients_and_statistics(change):
    assert_tuning_changes_nothing(smooth(build("tiny")), images(2, 70, 101), change=CHANGES[change])


@pytest.mark.parametrize("shape", [(1, 97, 131), (3, 64, 64)])
def test_a_tuned_resnet_agrees_over_odd_sizes_and_accumulated_passes(shape):
    assert_tuning_changes_nothing(smooth(build("resnet18")), images(*shape), passes=2)


@pytest.mark.parametrize(("inputs", "stride"), [(32, 1), (12, 2)])
@pytest.mark.parametrize("change", [lambda model: None, freeze])
def test_a_tuned_bottleneck_agrees(inputs, stride, change):
    x = variable(np.random.default_rng(0), 2, inputs, 9, 14)
    assert_tuning_changes_nothing(Bottleneck(inputs, 32, stride), x, change=change)


@pytest.mark.parametrize(("width", "size"), [(32, (37, 50)), (5, (11, 18)), (5, (3, 5)), (1, (1, 1))])
def test_convolving_by_level_is_convolving_the_joined_levels(width, size):
    rng = np.random.default_rng(0)
    layer = PyramidConv(4 * width, 32)
    layer.bias.set_value(variable(rng, 32))
    levels = [variable(rng, 2, width, *(-(-side // stride) for side in size)) for stride in (1, 2, 4, 8)]
    assert_tuning_changes_nothing(layer, levels)


class Chain(nn.Sequential):
    pass


@pytest.mark.parametrize(("maps", "factor"), [(1, 4), (3, 2), (2, 1)])
def test_a_tuned_pixel_shuffle_agrees(maps, factor):
    layers = Chain(Conv(5, maps * factor**2, 1, bias=True), PixelShuffle(factor))
    assert_tuning_changes_nothing(layers, variable(np.random.default_rng(0), 2, 5, 7, 9))


@pytest.mark.parametrize("change", [lambda model: None, freeze])
@pytest.mark.parametrize(("inputs", "outputs"), [(6, 6), (5, 3)])
def test_a_tuned_transposed_convolution_agrees_and_folds_its_batch_norm_by_output(inputs, outputs, change):
    rng = np.random.default_rng(0)
    layers = Chain(
        TransposedConv(inputs, outputs), FoldableNorm(outputs), ReLU(), TransposedConv(outputs, 1, bias=True)
    )
    for parameter in (layers[1].weight, layers[1].bias, layers[1]._mean, layers[3].bias):
        parameter.set_value(variable(rng, *parameter.shape))
    assert_tuning_changes_nothing(layers, variable(rng, 2, inputs, 7, 9), change=change)


@pytest.mark.parametrize("shape", [(1, 24, 24), (31, 23, 26), (1, 141, 150), (2, 1, 5100), (1, 600, 2)])
def test_winograds_method_is_the_convolution(shape):
    rng = np.random.default_rng(0)
    layer = Conv(32, 40, 3, bias=True)
    layer.bias.set_value(variable(rng, 40))
    assert_tuning_changes_nothing(layer, variable(rng, shape[0], 32, *shape[1:]))


@needs_onednn
@pytest.mark.parametrize(("channels", "side", "pays"), [(64, 32, True), (16, 32, False), (64, 16, False)])
def test_only_wide_layers_on_large_maps_take_winograds_method(channels, side, pays):
    layer, x = tune(Conv(channels, 64, 3), "cpu"), variable(np.random.default_rng(0), 1, channels, side, side)
    by_winograd = winograd.convolve(onednn.as_map(x.numpy()), winograd.evaluate_weight(layer.weight.numpy()), None)
    assert np.array_equal(layer(x).numpy(), by_winograd) == pays


def test_tuning_keeps_the_parameters_and_their_keys():
    model = build("tiny")
    before = [(key, id(value)) for key, value in model.state_dict().items()]
    assert [(key, id(value)) for key, value in tune(tune(model, "cpu"), "cpu").state_dict().items()] == before


@pytest.mark.parametrize("key", ["fpn.smooth1_.conv.weight", "det_head.conv1.weight", "backbone.stem.bn._variance"])
@pytest.mark.parametrize("write", [lambda x: x.set_value(x.numpy() * 2), lambda x: x.scale_(2.0)])
def test_folded_layers_follow_their_weights(key, write):
    plain, x = build("tiny"), images(1, 64, 64)
    plain.eval()
    fast = tune(copy.deepcopy(plain), "cpu")
    with paddle.no_grad():
        before = fast(x).numpy()
        for model in (plain, fast):
            write(model.state_dict()[key])
        assert not np.array_equal(fast(x).numpy(), before)
        assert_close(fast(x), plain(x))


def test_a_retained_graph_gives_its_gradients_again_and_counts_its_batch_once():
    model, x = tune(ConvBlock(3, 8, 3), "cpu"), variable(np.random.default_rng(0), 2, 3, 8, 8)
    loss, mean = model(x).square().sum(), model.bn._mean.numpy()
    first, second = (paddle.grad(loss, [x, model.conv.weight], retain_graph=True) for _ in range(2))
    assert all(np.array_equal(one.numpy(), other.numpy()) for one, other in zip(first, second, strict=True))
    assert np.array_equal(model.bn._mean.numpy(), mean)


class Doubled(Conv):
    def forward(self, x):
        return 2 * super().forward(x)


class Own(nn.Layer):
    """A user's backbone, which has some of our layers and reads one map twice."""

    def __init__(self):
        super().__init__()
        self.first, self.doubled, self.inner = Conv(3, 4, 3), Doubled(4, 4, 3), build("tiny").backbone

    def forward(self, x):
        x = self.first(x)
        return self.inner((self.doubled(x) * x)[:, 1:])


def test_layers_that_are_not_known_run_as_they_are_among_those_that_are():
    model = build("tiny")
    model.backbone = Own()
    assert_tuning_changes_nothing(smooth(model), images(2, 64, 96))


def test_float64_runs_as_it_is():
    layer = Conv(3, 4, 3)
    layer.to(dtype="float64")
    assert_tuning_changes_nothing(layer, images(1, 8, 8).astype("float64"))


@pytest.mark.parametrize(
    ("make", "device"), [(build, "gpu"), (lambda: nn.Sequential(Doubled(3, 3, 3), nn.ReLU(), nn.Linear(2, 2)), "cpu")]
)
def test_unknown_layers_and_devices_stay_plain(make, device):
    model = make()
    kinds = list(map(type, model.sublayers()))
    assert list(map(type, tune(model, device).sublayers())) == kinds


def test_without_the_library_plain_layers_run(monkeypatch):
    monkeypatch.setattr(library, "_load", lambda: None)
    assert type(tune(build("tiny"), "cpu").det_head.conv1) is SlicedPyramidConv
    with ops.autocast("bfloat16"):
        assert_tuning_changes_nothing(smooth(build("tiny")), images(2, 64, 64))


@pytest.mark.parametrize(
    ("shape", "dtype"), [([1, 4, 32, 32], "float32"), ([3, 32, 32], "float32"), ([1, 3, 8, 8], "int32")]
)
def test_a_wrong_shape_or_type_raises(shape, dtype):
    with pytest.raises((ValueError, RuntimeError)) as raised:
        tune(build("tiny"), "cpu")(paddle.zeros(shape, dtype))
    assert "oneDNN" not in str(raised.value)


def test_threads_share_a_tuned_network():
    model, inputs = tune(build("tiny"), "cpu"), [images(1, 32 * side, 64) for side in (1, 2, 3, 4)] * 3
    model.eval()
    freeze(model)
    with ThreadPoolExecutor(4) as pool:
        for x, logits in zip(inputs, list(pool.map(model, inputs)), strict=True):
            assert np.array_equal(logits.numpy(), model(x).numpy())


def test_a_pass_leaves_nothing_for_the_garbage_collector():
    model, x = tune(build("tiny"), "cpu"), images(2, 32, 32)
    gc.disable()
    try:
        model(x).sum().backward()
        model(x)
        with paddle.no_grad():
            model(x)
        conv = weakref.ref(model.det_head.conv1)
        del model
        assert conv() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_two_passes_agree_bit_for_bit(precision):
    model, x = tune(build("resnet18"), "cpu"), images(2, 64, 96)
    with ops.autocast(precision):
        first, second = (outcome(one, x) for one in (copy.deepcopy(model), model))
    assert all(map(np.array_equal, first, second))


@needs_onednn
def test_bfloat16_is_near_float32_and_gives_float32():
    model, x = tune(smooth(build("tiny")), "cpu"), images(4, 96, 96)
    exact = outcome(copy.deepcopy(model), x)
    with ops.autocast("bfloat16"):
        rounded = outcome(model, x)
    assert {array.dtype for array in rounded} == {np.dtype(np.float32)}
    for found, wanted in zip(rounded[:2], exact[:2], strict=True):  # the logits, and the first layer's gradient
        assert 1e-4 < np.linalg.norm(found - wanted) / np.linalg.norm(wanted) < 0.2


@needs_onednn
@pytest.mark.parametrize("faulty", [False, True])
def test_bfloat16_is_chosen_only_if_its_trial_agrees(faulty, monkeypatch, caplog):
    gradient = onednn.weight_gradient
    monkeypatch.setattr(
        library, "has", lambda wanted, has=library.has: wanted == library.AVX512_BFLOAT16 or has(wanted)
    )
    if faulty:
        monkeypatch.setattr(onednn, "weight_gradient", lambda x, *rest: gradient(x, *rest) * x.itemsize)
    assert bfloat16.is_fast.__wrapped__() != faulty
