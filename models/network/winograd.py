"""3x3 convolution by Winograd's F(4x4, 3x3), for CPUs.

For each 4x4 tile of the result, Paddle multiplies 144 times. Evaluating the tile's 6x6 patch of inputs and the
weight as polynomials at 36 points takes 36 multiplications, and interpolating then gives the tile. Over all
channels and tiles each of those steps is a matrix product, for which Paddle has the threads. NumPy cuts the
patches. See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.lib.stride_tricks import sliding_window_view

_TILE, _PATCH = 4, 6
#: Along one axis. The sixth is infinity.
_POINTS = (0, 1, -1, 0.5, -2)
#: With fewer, the transforms cost about as much as the products save.
_MIN_CHANNELS, _MIN_TILES = 64, 64
#: How many tiles go through at once, which bounds the temporaries.
_BAND_TILES = 192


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
            _convolve(slopes, _tensor(weight.numpy()[:, :, ::-1, ::-1].swapaxes(0, 1))) if for_x else None,
            _weight_gradient(x.numpy(), slopes) if for_weight else None,
        )


def _convolve(x: np.ndarray, weight: paddle.Tensor) -> paddle.Tensor:
    batch, inputs, height, width = x.shape
    outputs, rows, columns = weight.shape[0], _tiles(height), _tiles(width)
    transform = _transforms()
    weight = paddle.matmul(transform.weight, weight.reshape([-1, 9]), transpose_y=True).reshape([-1, outputs, inputs])

    # A tile's row moves as one element, which NumPy copies several times as fast as four.
    result = np.empty((batch, outputs, rows, _TILE, columns), f"V{_TILE * x.itemsize}")
    for band in _bands(x):
        products = paddle.matmul(weight, _evaluate(transform.patch, _squares(x, band, _PATCH)))
        tiles = paddle.matmul(products.reshape([_PATCH**2, -1]), transform.tile, transpose_x=True).numpy()
        tiles = tiles.view(result.dtype).reshape(outputs, batch, len(band), columns, _TILE)
        result[:, :, band.start : band.stop] = tiles.transpose(1, 0, 2, 4, 3)
    return _tensor(result.view(x.dtype).reshape(batch, outputs, rows * _TILE, -1)[:, :, :height, :width])


def _weight_gradient(x: np.ndarray, slopes: np.ndarray) -> paddle.Tensor:
    outputs, inputs, transform = slopes.shape[1], x.shape[1], _transforms()
    total = paddle.zeros([outputs * inputs, 9])
    for band in _bands(x):
        tiles = _evaluate(transform.tile, _squares(slopes, band, _TILE))
        patches = _evaluate(transform.patch, _squares(x, band, _PATCH))
        products = paddle.matmul(tiles, patches, transpose_y=True)
        total.add_(paddle.matmul(products.reshape([_PATCH**2, -1]), transform.weight, transpose_x=True))
    return total.reshape([outputs, inputs, 3, 3])


def _tiles(pixels: int) -> int:
    return -(-pixels // _TILE)


def _bands(x: np.ndarray) -> Iterator[range]:
    """Shares the rows of tiles out evenly."""
    rows = _tiles(x.shape[2])
    count = min(rows, -(-len(x) * rows * _tiles(x.shape[3]) // _BAND_TILES))
    return (range(rows * band // count, rows * (band + 1) // count) for band in range(count))


def _squares(x: np.ndarray, band: range, side: int) -> paddle.Tensor:
    """The square of pixels centred on each tile in `band`, as (side², C, tiles). They are zero outside `x`."""
    batch, channels, _, width = x.shape
    margin = (side - _TILE) // 2
    top, bottom = band.start * _TILE - margin, band.stop * _TILE + margin
    padded = np.zeros((batch, channels, bottom - top, _tiles(width) * _TILE + 2 * margin), x.dtype)
    inside = x[:, :, max(top, 0) : bottom]
    padded[:, :, max(-top, 0) :, margin:][:, :, : inside.shape[2], :width] = inside
    squares = sliding_window_view(padded, (side, side), axis=(2, 3))[:, :, ::_TILE, ::_TILE]
    return _tensor(squares.transpose(4, 5, 1, 0, 2, 3).reshape(side**2, channels, -1))


def _evaluate(transform: paddle.Tensor, squares: paddle.Tensor) -> paddle.Tensor:
    """The values (36, C, tiles) at the points."""
    return paddle.matmul(transform, squares.flatten(1)).reshape([-1, *squares.shape[1:]])


def _tensor(array: np.ndarray) -> paddle.Tensor:
    """Unlike `paddle.to_tensor`, this shares a contiguous array's memory."""
    return paddle.Tensor(np.ascontiguousarray(array), place=paddle.CPUPlace(), zero_copy=True)


class _Transforms(NamedTuple):
    """From a square's flattened pixels to the 36 points. The transpose of `tile` leads back."""

    weight: paddle.Tensor
    tile: paddle.Tensor
    patch: paddle.Tensor


@cache
def _transforms() -> _Transforms:
    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])

    along_an_axis = powers(3), powers(_TILE), np.linalg.inv(powers(_PATCH)).T
    return _Transforms(*(_tensor(np.kron(matrix, matrix).astype(np.float32)) for matrix in along_an_axis))
