"""3x3 convolution by Winograd's F(4x4, 3x3), for CPUs.

For each 4x4 tile of the result, Paddle multiplies 144 times. Evaluating the tile's 6x6 patch of inputs and the
weight as polynomials at 36 points takes 36 multiplications, and interpolating then gives the tile. See Lavin
and Gray, "Fast Algorithms for Convolutional Neural Networks".

Moving the pixels would cost more than the arithmetic, so they move once, to (height, width, batch and channels).
In that order a patch is a strided view, which NumPy hands to BLAS as it lies, in products too small for
NumPy's threads to wake and compete with Paddle's. The large products, over the channels, go to Paddle.
"""

import math
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
import paddle
from numpy.lib.stride_tricks import sliding_window_view

_TILE, _PATCH = 4, 6
#: Along one axis. The sixth is infinity.
_POINTS = (0, 1, -1, 0.5, -2)
#: With fewer, the transforms cost about as much as the products save.
_MIN_CHANNELS, _MIN_TILES = 32, 32
#: How many tiles go through at once, which bounds the temporaries.
_BAND_TILES = 256
#: In bytes. Paddle's sums round by the address of their data, so a chance address would give a chance result.
_ALIGNMENT = 64


def _powers(count: int) -> np.ndarray:
    """The (6, count) matrix that evaluates a polynomial at the points."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


#: From pixels to the points, along one axis. The transpose of the tile's leads back.
_OF_TILE, _OF_PATCH = _powers(_TILE).astype(np.float32), np.linalg.inv(_powers(_PATCH)).T.astype(np.float32, order="C")
#: From a weight's nine taps to all 36 points.
_OF_WEIGHT = np.kron(_powers(3), _powers(3)).astype(np.float32)


def pays(x: paddle.Tensor, weight: paddle.Tensor) -> bool:
    batch, _, height, width = x.shape
    return min(weight.shape[:2]) >= _MIN_CHANNELS and batch * height * width >= _MIN_TILES * _TILE**2


def convolve(x: paddle.Tensor, weight: paddle.Tensor) -> paddle.Tensor:
    """`F.conv2d(x, weight, padding=1)` for float32 (N, C, H, W) and (K, C, 3, 3), up to rounding."""
    return _Convolution.apply(x, weight)


class _Convolution(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: paddle.Tensor, weight: paddle.Tensor) -> paddle.Tensor:
        ctx.save_for_backward(x, weight)
        ctx.wanted = not x.stop_gradient, not weight.stop_gradient
        return _convolve(x.numpy(), weight)

    @staticmethod
    def backward(ctx: Any, upstream: paddle.Tensor) -> tuple[paddle.Tensor | None, paddle.Tensor | None]:
        x, weight = ctx.saved_tensor()
        slopes, (for_x, for_weight) = upstream.numpy(), ctx.wanted
        return (
            _convolve(slopes, weight, backwards=True) if for_x else None,
            _weight_gradient(x.numpy(), slopes) if for_weight else None,
        )


def _convolve(x: np.ndarray, weight: paddle.Tensor, *, backwards: bool = False) -> paddle.Tensor:
    """`backwards` turns the weight by 180 degrees, and swaps its inputs and outputs."""
    of_weight = paddle.to_tensor(_OF_WEIGHT[:, ::-1] if backwards else _OF_WEIGHT, place=weight.place)
    points = paddle.matmul(of_weight, weight.reshape([-1, 9]), transpose_y=True).reshape([-1, *weight.shape[:2]])
    result = _empty((len(x), weight.shape[1 if backwards else 0], *x.shape[2:]))
    for band in _bands(x):
        products = paddle.matmul(_evaluate(x, band, _OF_PATCH), points, transpose_y=not backwards)
        _interpolate(products.numpy(), band, into=result)
    return _share(result)


def _weight_gradient(x: np.ndarray, slopes: np.ndarray) -> paddle.Tensor:
    outputs, inputs = slopes.shape[1], x.shape[1]
    total, of_weight = paddle.zeros([outputs * inputs, 9]), paddle.to_tensor(_OF_WEIGHT, place=paddle.CPUPlace())
    for band in _bands(x):
        products = paddle.matmul(_evaluate(slopes, band, _OF_TILE), _evaluate(x, band, _OF_PATCH), transpose_x=True)
        total.add_(paddle.matmul(products.reshape([_PATCH**2, -1]), of_weight, transpose_x=True))
    return total.reshape([outputs, inputs, 3, 3])


def _tiles(pixels: int) -> int:
    return -(-pixels // _TILE)


def _bands(x: np.ndarray) -> Iterator[range]:
    """Shares the rows of tiles out evenly."""
    rows = _tiles(x.shape[2])
    count = min(rows, -(-len(x) * rows * _tiles(x.shape[3]) // _BAND_TILES))
    return (range(rows * band // count, rows * (band + 1) // count) for band in range(count))


def _evaluate(x: np.ndarray, band: range, transform: np.ndarray) -> paddle.Tensor:
    """The values (36, tiles, C) at the points, of the square around each tile in `band`. Outside `x` are zeros."""
    batch, channels, height, width = x.shape
    planes, rows, columns, side = batch * channels, len(band), _tiles(width), transform.shape[1]
    margin = (side - _TILE) // 2
    top, bottom = band.start * _TILE - margin, band.stop * _TILE + margin
    first, last = max(top, 0), min(bottom, height)

    pixels = np.empty((bottom - top, width, planes), x.dtype)
    pixels[: first - top] = pixels[last - top :] = 0
    cv2.transpose(x[:, :, first:last].reshape(planes, -1), pixels[first - top : last - top].reshape(-1, planes))

    down = np.empty((rows, _PATCH, columns * _TILE + 2 * margin, planes), x.dtype)
    down[:, :, :margin] = down[:, :, margin + width :] = 0
    inside = down[:, :, margin : margin + width]
    np.matmul(transform, _windows(pixels.swapaxes(0, 1), side).swapaxes(0, 1), out=inside.swapaxes(1, 2))

    values = _empty((_PATCH, _PATCH, rows, columns, planes))
    np.matmul(transform, _windows(down, side), out=values.transpose(2, 0, 3, 1, 4))
    return _share(values.reshape(_PATCH**2, -1, channels))


def _windows(lines: np.ndarray, side: int) -> np.ndarray:
    """A view of (..., lines, n) as (..., tiles, side, n)."""
    return sliding_window_view(lines, side, axis=-2)[..., ::_TILE, :, :].swapaxes(-1, -2)


def _interpolate(values: np.ndarray, band: range, into: np.ndarray) -> None:
    """Write the tiles of `band` into (N, K, H, W), given their `values` (36, tiles, K) at the points."""
    batch, channels, _, width = into.shape
    planes, rows, columns = batch * channels, len(band), _tiles(width)
    across = np.empty((_PATCH, rows * columns, _TILE, planes), values.dtype)
    np.matmul(_OF_TILE.T, values.reshape(_PATCH, _PATCH, -1, planes).swapaxes(1, 2), out=across)
    pixels = np.empty((rows, _TILE, width, planes), values.dtype)
    inside = across.reshape(_PATCH, rows, -1, planes)[:, :, :width]
    np.matmul(_OF_TILE.T, inside.transpose(1, 2, 0, 3), out=pixels.swapaxes(1, 2))
    target = into[:, :, band.start * _TILE : band.stop * _TILE].reshape(planes, -1)
    cv2.transpose(pixels.reshape(-1, planes)[: target.shape[1]], target)


def _empty(shape: tuple[int, ...]) -> np.ndarray:
    """Float32 memory that is aligned as Paddle's own is."""
    size = math.prod(shape) * np.float32().itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(np.float32).reshape(shape)


def _share(array: np.ndarray) -> paddle.Tensor:
    """Unlike `paddle.to_tensor`, this makes no copy. The memory must come from `_empty`."""
    return paddle.Tensor(array, place=paddle.CPUPlace(), zero_copy=True)
