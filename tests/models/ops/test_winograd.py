import numpy as np
import paddle
import pytest
from paddle.nn import functional as F

from psenet.models.ops import winograd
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


def test_paddle_gets_only_aligned_memory_whatever_lies_on_the_heap():
    """BatchNorm's sums show it: they round by the address of their input."""
    rng = np.random.default_rng(0)
    x, weight = variable(rng, 2, 32, 18, 22), variable(rng, 32, 32, 3, 3)
    assert winograd.pays(x, weight)
    kept, results = [], set()
    for size in range(1, 25):
        y = winograd.convolve(x, weight)
        normalised = paddle.nn.BatchNorm2D(32)(y)
        gradients = paddle.grad((normalised**3).sum(), [x, weight])
        assert y.data_ptr() % 64 == 0
        results.add(b"".join(tensor.numpy().tobytes() for tensor in (normalised, *gradients)))
        kept += [y, np.empty(2048 + 16 * size, np.uint8)]
    assert len(results) == 1
