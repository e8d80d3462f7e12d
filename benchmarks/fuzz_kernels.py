"""Runs the oneDNN binding from several threads, with its cache overflowing and each array ending at a guard page.

Seeded convolutions are held to NumPy, and a network that the threads share is held to plain Paddle. It needs Linux.

python -m benchmarks.fuzz_kernels --seconds 60
"""

import argparse
import copy
import ctypes
import faulthandler
import itertools
import math
import mmap
import random
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

import numpy as np
import paddle
from paddle import nn
from paddle.vision.models import mobilenet_v3_small

from psenet.models import ops
from psenet.models.ops.cpu import kernels, library, onednn, operations, winograd
from psenet.models.ops.cpu.onednn import Filter, Window

CALLERS = 4
#: Far fewer than one pass of the network takes, so primitives are dropped while other threads run them.
CACHED_PRIMITIVES = 8
SEEDS_IN_A_BATCH = 40
SEEDS_FOR_EACH_NETWORK_PASS = 20
_ALIGNMENT, _NO_ACCESS = 64, 0


def guarded(shape: Sequence[int], dtype: np.dtype = library.FLOAT32) -> np.ndarray:
    """Like `library.empty`, but full of NaN and between two pages that cannot be touched."""
    size = math.ceil(math.prod(shape) * dtype.itemsize / _ALIGNMENT) * _ALIGNMENT
    end = (math.ceil(size / mmap.PAGESIZE) + 1) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    memory[:] = 0xFF
    for page in (0, end):
        ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page), mmap.PAGESIZE, _NO_ACCESS)
    return np.ndarray(shape, dtype, memory, end - size)


def draw_window(rng: random.Random) -> Window:
    size = _pair(rng, 1, 1, 2, 3, 3, 5, 7)
    before = (size[0] // 2, size[1] // 2) if rng.random() < 0.5 else _pair(rng, 0, 0, 1, 2, 3, 6)
    after = before if rng.random() < 0.8 else _pair(rng, 0, 1, 2)
    return Window(size, _pair(rng, 1, 1, 2, 2, 3), before, after, _pair(rng, 1, 1, 1, 2, 6))


def _pair(rng: random.Random, *choices: int) -> tuple[int, int]:
    first = rng.choice(choices)
    return first, first if rng.random() < 0.7 else rng.choice(choices)


def in_numpy(x: np.ndarray, filter: Filter, slopes: np.ndarray) -> list[np.ndarray]:
    """The result without the bias, and the gradients of the map and of the weight."""
    window, weight, groups = filter.window, filter.weight, filter.groups
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)])
    by_group = slopes.reshape(len(x), groups, -1, *slopes.shape[2:])
    y, of_padded, of_weight = np.zeros(slopes.shape), np.zeros(padded.shape), np.zeros(weight.shape)
    for row, column in np.ndindex(*window.size):
        rows = row * window.dilation[0] + window.stride[0] * np.arange(y.shape[2])
        columns = column * window.dilation[1] + window.stride[1] * np.arange(y.shape[3])
        met = np.s_[:, :, rows[:, None], columns]
        pixels = padded[met].reshape(len(x), groups, -1, *y.shape[2:])
        tap = weight[:, :, row, column].reshape(groups, -1, weight.shape[1])
        y += np.einsum("ngchw,gkc->ngkhw", pixels, tap).reshape(y.shape)
        of_padded[met] += np.einsum("ngkhw,gkc->ngchw", by_group, tap).reshape(len(x), -1, *y.shape[2:])
        of_weight[:, :, row, column] = np.einsum("ngkhw,ngchw->gkc", by_group, pixels).reshape(len(weight), -1)
    top, left = window.before
    return [y, of_padded[:, :, top : top + x.shape[2], left : left + x.shape[3]], of_weight]


def check_convolution(seed: int) -> bool:
    """False if the drawn one is left to Paddle."""
    rng, values = random.Random(seed), np.random.default_rng(seed)
    groups = rng.choice([1, 1, 1, 2, 5, 8, 16, 19])
    widths = [1] if groups > 1 and rng.random() < 0.6 else [1, 2, 3, 4, 8, 9, 16, 20, 48]
    inputs, outputs = groups * rng.choice(widths), groups * rng.choice(widths)
    window, shape = draw_window(rng), (rng.randint(1, 3), inputs, *_pair(rng, 1, 2, 3, 4, 7, 8, 14, 17, 33))
    after = window.shape_after(shape, outputs)
    if min(after) < 1 or window.can_miss_the_map:
        return False
    x, slopes = library.empty_map(shape), library.empty_map(after)
    weight, bias = guarded((outputs, inputs // groups, *window.size)), guarded([outputs])
    for array in (x, slopes, weight, bias):
        array[...] = values.normal(size=array.shape)
    filter = Filter(weight, bias, window, groups)
    kernel = kernels.convolution(filter, [x], is_packed_once=rng.random() < 0.3)
    found = [kernel.forward([x], library.FLOAT32) - bias[:, None, None], *kernel.backward([x], slopes, [True, True])]
    for ours, expected in zip(found, in_numpy(x, filter, slopes), strict=True):
        np.testing.assert_allclose(np.asarray(ours), expected, rtol=1e-3, atol=2e-3, err_msg=f"seed {seed}")
    return True


def check_network(plain: nn.Layer, tuned: nn.Layer, seed: int) -> None:
    rng = np.random.default_rng(seed)
    images = paddle.to_tensor(rng.standard_normal((1, 3, *rng.integers(8, 64, 2)), np.float32))
    expected = plain(images).numpy()
    np.testing.assert_allclose(tuned(images).numpy(), expected, atol=1e-3 * abs(expected).max(), err_msg=f"seed {seed}")


def check(plain: nn.Layer, tuned: nn.Layer, threads: int, seed: int) -> bool:
    with library.on_threads(threads):
        if seed % SEEDS_FOR_EACH_NETWORK_PASS == 0:
            check_network(plain, tuned, seed)
        return check_convolution(seed)


def networks() -> tuple[nn.Layer, nn.Layer]:
    paddle.seed(0)
    plain = mobilenet_v3_small(scale=0.5, num_classes=10)
    plain.eval()
    for parameter in plain.parameters():
        parameter.stop_gradient = True
    return plain, ops.tune(copy.deepcopy(plain), "cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0, help="the first one")
    parser.add_argument("--threads", type=int, default=2, help="that oneDNN has for each caller")
    arguments = parser.parse_args()
    faulthandler.enable()
    for module in (library, onednn, kernels, winograd, operations):
        vars(module)["empty"] = guarded
    library._cached = lru_cache(CACHED_PRIMITIVES)(library._cached.__wrapped__)
    checker = partial(check, *networks(), arguments.threads)
    deadline, convolutions = time.monotonic() + arguments.seconds, 0
    with ThreadPoolExecutor(CALLERS) as pool:
        for first in itertools.count(arguments.seed, SEEDS_IN_A_BATCH):
            print(f"Seeds from {first:,}", end="\r", flush=True)
            convolutions += sum(pool.map(checker, range(first, first + SEEDS_IN_A_BATCH)))
            if time.monotonic() > deadline:
                break
    passes = (first + SEEDS_IN_A_BATCH - arguments.seed) // SEEDS_FOR_EACH_NETWORK_PASS
    made = library._cached.cache_info().misses
    print(f"{convolutions:,} convolutions and {passes:,} passes of the network agree. They made {made:,} primitives.")


if __name__ == "__main__":
    main()
