import numpy as np
import paddle
import pytest

from psenet.models.ops.cpu import library, onednn
from psenet.models.ops.cpu.library import BFLOAT16, empty, empty_map
from psenet.models.ops.cpu.onednn import ADD, MAXIMUM, RELU, Filter, Norm, Window, as_map

pytestmark = pytest.mark.skipif(not library.version(), reason="this Paddle has no oneDNN")

X, OTHER = empty_map((2, 4, 6, 6)), empty_map((2, 4, 6, 5))
WINDOW = Window.centred(3)
FILTER, VECTOR = Filter(empty((4, 4, 3, 3)), None, WINDOW), empty([4])
MISUSES = {
    "channels": lambda: onednn.convolve(empty_map((2, 5, 6, 6)), FILTER),
    "float64": lambda: onednn.convolve(X.astype(np.float64), FILTER),
    "float64 weight": lambda: onednn.convolve(X, Filter(np.zeros((4, 4, 3, 3)), None, WINDOW)),
    "bias": lambda: Filter(FILTER.weight, empty([3]), WINDOW),
    "residual": lambda: onednn.convolve(X, FILTER, plus=OTHER),
    "slopes": lambda: onednn.weight_gradient(X, FILTER, OTHER),
    "sum": lambda: onednn.combine(ADD, X, OTHER),
    "reversed": lambda: onednn.activate(RELU, X[::-1]),
    "empty": lambda: onednn.activate(RELU, X[:0]),
    "statistics": lambda: onednn.normalise(X, Norm(VECTOR, VECTOR, VECTOR, VECTOR[:3], 1e-5, True, False)),
    "workspace": lambda: onednn.pool_backward(MAXIMUM, X.shape, WINDOW, np.zeros(1, np.uint8), X),
    "product": lambda: onednn.matmul(empty((2, 3)), empty((1, 4, 5)), empty((1, 2, 5))),
    "room for a product": lambda: onednn.matmul(empty((2, 3)), empty((1, 3, 5)), empty((1, 2, 4))),
    "float64 product": lambda: onednn.matmul(np.zeros((2, 3)), empty((1, 3, 5)), empty((1, 2, 5))),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_a_wrong_shape_or_type_raises_in_python(misuse):
    with pytest.raises(ValueError, match=r"Expected|Cannot"):
        MISUSES[misuse]()


def test_bfloat16_rounds_to_the_nearest_and_ties_to_even():
    values = np.float32([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8 - 2**-20, np.inf, np.nan]).reshape(1, -1, 1, 1)
    np.testing.assert_array_equal(as_map(as_map(values, BFLOAT16)).ravel(), [1, 1 + 2**-6, -1 - 2**-7, np.inf, np.nan])


def test_the_cache_of_primitives_is_bounded():
    x = np.zeros(library.CAPACITY + 10, np.float32)
    for size in range(1, len(x)):
        onednn.copy(x[:size], empty([size]))
    assert library._cached.cache_info().currsize == library.CAPACITY


def test_the_library_takes_as_many_threads_as_paddle():
    count = library.loaded().threads
    before = count()
    try:
        for threads in (3, 1):
            paddle.base.core.set_num_threads(threads)
            assert count() == threads
    finally:
        paddle.base.core.set_num_threads(before)
