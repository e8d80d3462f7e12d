import numpy as np
import paddle
import pytest
from paddle.nn import functional as F

from psenet.models.network import winograd
from psenet.models.network.layers import Conv, ResNetConv
from psenet.models.network.upsampling import upsample_like
from tests.models.test_network import assert_close, variable


@pytest.mark.parametrize("shape", [(1, 3, 1, 1), (2, 5, 8, 12), (3, 4, 37, 43), (1, 2, 9, 1001), (2, 256, 32, 30)])
def test_values_and_gradients_are_those_of_the_plain_convolution(shape):
    rng = np.random.default_rng(0)
    x, weight = variable(rng, *shape), variable(rng, 6, shape[1], 3, 3)
    upstream = variable(rng, shape[0], 6, *shape[2:])
    fast, plain = winograd.convolve(x, weight), F.conv2d(x, weight, padding=1)
    assert_close(fast, plain, 2e-5)
    for found, wanted in zip(*(paddle.grad(y, [x, weight], upstream) for y in (fast, plain)), strict=True):
        assert_close(found, wanted, 2e-5)


@pytest.mark.parametrize("frozen", [0, 1])
def test_either_argument_may_be_frozen(frozen):
    rng = np.random.default_rng(0)
    arguments = [variable(rng, 1, 2, 5, 5), variable(rng, 2, 2, 3, 3)]
    arguments[frozen].stop_gradient = True
    winograd.convolve(*arguments).sum().backward()
    assert [one.grad is None for one in arguments] == [frozen == 0, frozen == 1]


@pytest.mark.parametrize(
    ("kind", "training", "fast"), [(Conv, True, True), (ResNetConv, False, True), (ResNetConv, True, False)]
)
def test_layers_take_the_fast_form_except_in_a_resnet_that_trains(kind, training, fast):
    rng = np.random.default_rng(0)
    layer, x = kind(64, 64, 3, bias=True), variable(rng, 1, 64, 32, 32)
    layer.bias.set_value(variable(rng, 64))
    layer.training = training
    plain = F.conv2d(x, layer.weight, layer.bias, padding=1)
    assert_close(layer(x), plain)
    assert np.array_equal(layer(x).numpy(), plain.numpy()) != fast


def test_upsampling_by_matrices_has_the_gradient_of_interpolation():
    rng = np.random.default_rng(0)
    x, upstream = variable(rng, 2, 3, 4, 7), variable(rng, 2, 3, 9, 13)
    fast, plain = upsample_like(x, upstream), F.interpolate(x, [9, 13], mode="bilinear")
    assert_close(*(paddle.grad(y, x, upstream)[0] for y in (fast, plain)))
