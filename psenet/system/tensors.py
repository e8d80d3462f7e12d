"""Tensors from arrays, for code that runs in every step.

Paddle's constructor, and so `paddle.to_tensor`, leaks about 100 bytes at each call. Filling an empty tensor does not.
"""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np
import paddle


@contextlib.contextmanager
def on_device(device: str) -> Iterator[None]:
    """Within it, new tensors lie on `device`."""
    previous = paddle.get_device()
    if previous == device:
        yield
        return
    paddle.set_device(device)
    try:
        yield
    finally:
        paddle.set_device(previous)


def from_array(array: np.ndarray) -> paddle.Tensor:
    """A copy on the present device."""
    return _on_cpu(array, shares=False) if paddle.get_device() == "cpu" else paddle.to_tensor(array)


def constant(array: np.ndarray) -> paddle.Tensor:
    """A small array on the present device, which nobody may write to.

    A copy to a device waits for all the work that is queued there. So the same values are copied only once.
    """
    return _constant(array.tobytes(), array.dtype, array.shape, paddle.get_device())


@functools.lru_cache(maxsize=1024)
def _constant(content: bytes, dtype: np.dtype, shape: tuple[int, ...], device: str) -> paddle.Tensor:
    return from_array(np.frombuffer(content, dtype).reshape(shape))


def sharing(array: np.ndarray) -> paddle.Tensor:
    """A CPU tensor on the array's own memory, which it keeps alive."""
    return _on_cpu(array, shares=True)


def _on_cpu(array: np.ndarray, shares: bool) -> paddle.Tensor:
    tensor = paddle.empty([0], "float32")
    tensor.get_tensor().set(array, paddle.CPUPlace(), shares)
    return tensor
