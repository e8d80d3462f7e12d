import copy

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

from psenet.models.ops import tune
from psenet.models.ops.layers import Conv, PyramidConv, ResNetConv, Upsample
from tests.models.test_network import assert_close, build, variable


def assert_same_in_values_and_gradients(plain, arguments, inputs):
    fast = tune(copy.deepcopy(plain), "cpu")
    assert type(fast) is not type(plain)
    upstream = paddle.randn(plain(*arguments).shape)

    def outcome(layer):
        result = layer(*arguments)
        return [result, *paddle.grad(result, [*layer.parameters(), *inputs], upstream)]

    for found, wanted in zip(outcome(fast), outcome(plain), strict=True):
        assert_close(found, wanted)


@pytest.mark.parametrize("seed", range(5))
def test_upsampling_by_matrices_is_bilinear_interpolation(seed):
    rng = np.random.default_rng(seed)
    small = rng.integers(1, 9, 2)
    x, like = variable(rng, 2, 3, *small), paddle.zeros([1, 1, *(small + rng.integers(1, 30, 2)).tolist()])
    assert_same_in_values_and_gradients(Upsample(), [x, like], [x])


@pytest.mark.parametrize(("width", "size"), [(32, (16, 24)), (5, (11, 18)), (5, (3, 5))])
def test_convolving_by_level_is_convolving_the_joined_levels(width, size):
    rng = np.random.default_rng(0)
    layer = PyramidConv(4 * width, 32)
    layer.bias.set_value(variable(rng, 32))
    levels = [variable(rng, 2, width, *(-(-side // stride) for side in size)) for stride in (1, 2, 4, 8)]
    assert_same_in_values_and_gradients(layer, [levels], levels)


@pytest.mark.parametrize(
    ("kind", "training", "fast"), [(Conv, True, True), (ResNetConv, False, True), (ResNetConv, True, False)]
)
def test_layers_take_the_fast_form_except_in_a_resnet_that_trains(kind, training, fast):
    rng = np.random.default_rng(0)
    layer, x = tune(kind(64, 64, 3, bias=True), "cpu"), variable(rng, 1, 64, 32, 32)
    layer.bias.set_value(variable(rng, 64))
    layer.training = training
    plain = F.conv2d(x, layer.weight, layer.bias, padding=1)
    assert_close(layer(x), plain)
    assert np.array_equal(layer(x).numpy(), plain.numpy()) != fast


@pytest.mark.parametrize("backbone", ["tiny", "resnet18"])
def test_a_tuned_network_has_the_same_parameters_and_logits(backbone):
    model, images = build(backbone), paddle.randn([2, 3, 96, 128])
    before, wanted = [(key, id(value)) for key, value in model.state_dict().items()], model(images)
    tuned = tune(tune(model, "cpu"), "cpu")
    assert [(key, id(value)) for key, value in tuned.state_dict().items()] == before
    assert_close(tuned(images), wanted)


class Doubled(Conv):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("make", "device"), [(build, "gpu"), (lambda: nn.Sequential(Doubled(3, 3, 3), nn.ReLU(), nn.Linear(2, 2)), "cpu")]
)
def test_unknown_layers_and_devices_stay_plain(make, device):
    model = make()
    kinds = list(map(type, model.sublayers()))
    assert list(map(type, tune(model, device).sublayers())) == kinds
