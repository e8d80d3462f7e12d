"""Arithmetic on the own memory of a CPU's tensors, shared out among threads.

One thread does all that concerns one tensor, so any number of threads rounds alike.
"""

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from typing import TypeVar

import numpy as np
import paddle
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")

#: So many values of a few arrays fit a core's own cache.
_BLOCK = 2**15
#: Small tensors are taken together until they have so many values.
_BATCH = 2**18
#: More would only wait for the memory and the GIL.
_MOST_THREADS = 8
_pool = ThreadPoolExecutor(_MOST_THREADS - 1, "psenet-arithmetic")


def suits(tensor: paddle.Tensor) -> bool:
    return tensor.dtype == paddle.float32 and tensor.place.is_cpu_place() and tensor.is_contiguous()


def dense_float32(gradient: paddle.Tensor) -> paddle.Tensor:
    """A gradient may be a strided view, or of the type that a task's own layer has given it."""
    return gradient if suits(gradient) else gradient.detach().astype("float32").contiguous()


def view(tensor: paddle.Tensor) -> np.ndarray:
    """The flat values of a tensor that `suits`. Keep the tensor meanwhile, and not the view, as its memory may move."""
    return _floats_at(tensor.data_ptr(), math.prod(tensor.shape))


@lru_cache(maxsize=4096)
def _floats_at(address: int, count: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_float * count).from_address(address)), np.float32)


def share_out(work: Callable[[list[Item]], None], items: Sequence[Item], sizes: Sequence[int], threads: int) -> None:
    """Call `work` on batches of the items, whose `sizes` count values. Each goes to the first thread that is free."""
    batches = list(_batches(items, sizes))
    pending = iter(batches)

    @np.errstate(all="ignore")  # Paddle's kernels are silent too, and the trainer tells of what is not finite
    def take_turns() -> None:
        with _blas().limit(limits=1):  # some builds keep this setting for each thread
            for batch in pending:
                work(batch)

    with _blas().limit(limits=1):  # NumPy's own threads would change the rounding
        helpers = [_pool.submit(take_turns) for _ in range(min(threads, _MOST_THREADS, len(batches)) - 1)]
        try:
            take_turns()
        finally:
            for helper in helpers:
                if not helper.cancel():
                    helper.result()


def _batches(items: Sequence[Item], sizes: Sequence[int]) -> Iterator[list[Item]]:
    """Largest first, so that the threads end at about the same time."""
    batch: list[Item] = []
    size = 0
    for number in sorted(range(len(items)), key=sizes.__getitem__, reverse=True):
        batch.append(items[number])
        size += sizes[number]
        if size >= _BATCH:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def blocks(first: np.ndarray, second: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Pieces of two flat arrays, so that all passes over a piece but the first find it in the cache."""
    if len(first) <= _BLOCK:
        return [(first, second)]
    return [(first[start : start + _BLOCK], second[start : start + _BLOCK]) for start in range(0, len(first), _BLOCK)]


def squared_norm(tensors: Sequence[paddle.Tensor], threads: int) -> float:
    """Of tensors that `suits` accepts."""
    arrays = [view(tensor) for tensor in tensors]
    squares: list[float] = []

    def add_squares(batch: list[np.ndarray]) -> None:
        squares.extend([float(array.dot(array)) for array in batch])

    share_out(add_squares, arrays, [len(array) for array in arrays], threads)
    return math.fsum(squares)  # which is exact, and so the same in any order


def approach(averages: Sequence[paddle.Tensor], weights: Sequence[paddle.Tensor], share: float, threads: int) -> None:
    """By the difference, so that the average of a frozen weight stays that weight to the last bit."""

    def move(batch: list[tuple[np.ndarray, np.ndarray]]) -> None:
        for pair in batch:
            for average, target in blocks(*pair):
                change = target - average
                change *= share
                average += change

    pairs = list(zip(map(view, averages), map(view, weights), strict=True))
    share_out(move, pairs, [len(average) for average, _ in pairs], threads)
