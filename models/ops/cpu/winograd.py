"""3x3 convolution by Winograd's F(4x4, 3x3), which oneDNN does not offer on a CPU.

For each 4x4 tile of the result, a direct convolution multiplies 144 times. Evaluating the tile's 6x6 patch of inputs
and the weight as polynomials at 36 points takes 36 multiplications, and interpolating then gives the tile. See Lavin
and Gray, "Fast Algorithms for Convolutional Neural Networks".

Squares are gathered as (side, side, tiles, channels), so that every step is a matrix product over long rows.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from psenet.models.ops.cpu import onednn
from psenet.models.ops.cpu.library import FLOAT32, empty, empty_map
from psenet.models.ops.cpu.onednn import matmul

_TILE, _PATCH = 4, 6
_WINDOW = onednn.Window.centred(3)
#: Along one axis. The sixth is infinity.
_POINTS = (0, 1, -1, 0.5, -2)
#: With fewer, the transforms cost about as much as the products save.
_MIN_CHANNELS, _MIN_TILES = 32, 32
#: How many tiles go through at once, which keeps the temporaries in the processor's cache. Narrow maps get more.
_BAND_TILES, _BAND_VALUES = 256, 40_000


def _powers(count: int) -> np.ndarray:
    """The (6, count) matrix that evaluates a polynomial at the points."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


#: From pixels to the points, along one axis.
_OF_TILE, _OF_PATCH = _powers(_TILE).astype(np.float32), np.linalg.inv(_powers(_PATCH)).T.astype(np.float32, order="C")
#: And back.
_TO_TILE = _OF_TILE.T.copy()
#: From a weight's nine taps to all 36 points.
_OF_WEIGHT = np.kron(_powers(3), _powers(3)).astype(np.float32)


def pays(x: np.ndarray, filter: onednn.Filter) -> bool:
    batch, _, height, width = x.shape
    return (
        (x.dtype, filter.window, filter.groups) == (FLOAT32, _WINDOW, 1)
        and min(filter.weight.shape[:2]) >= _MIN_CHANNELS
        and batch * height * width >= _MIN_TILES * _TILE**2
    )


def evaluate_weight(weight: np.ndarray) -> np.ndarray:
    """From (K, C, 3, 3) to its values (36, K, C) at the points."""
    points = empty((_PATCH**2, *weight.shape[:2]))
    matmul(_OF_WEIGHT, weight.reshape(-1, 9).T, points.reshape(_PATCH**2, -1))
    return points


def convolve(x: np.ndarray, points: np.ndarray, bias: np.ndarray | None) -> np.ndarray:
    """The convolution that keeps the size of the float32 map `x`."""
    result = empty_map((len(x), points.shape[1], *x.shape[2:]))
    for band in _bands(x):
        values = _evaluate(x, band, _OF_PATCH)
        products = matmul(values, points.swapaxes(1, 2), empty((*values.shape[:2], points.shape[1])))
        if bias is not None:
            products[_PATCH + 1] += bias  # the point (1, 1) counts once in each pixel of a tile
        _interpolate(products, band, into=result)
    return result


def input_gradient(slopes: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """A convolution too, with the weight turned by 180 degrees, and its inputs and outputs swapped."""
    points = empty((_PATCH**2, *weight.shape[:2]))
    matmul(_OF_WEIGHT[:, ::-1].copy(), weight.reshape(-1, 9).T, points.reshape(_PATCH**2, -1))
    return convolve(slopes, points.swapaxes(1, 2), None)


def weight_gradient(x: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    channels = slopes.shape[1], x.shape[1]
    points, gradient = empty((_PATCH**2, *channels)), empty((*channels, 3, 3))
    for index, band in enumerate(_bands(x)):
        of_slopes, of_x = _evaluate(slopes, band, _OF_TILE), _evaluate(x, band, _OF_PATCH)
        matmul(of_slopes.swapaxes(1, 2), of_x, points, accumulate=index > 0)
    matmul(points.reshape(_PATCH**2, -1).T, _OF_WEIGHT, gradient.reshape(-1, 9))
    return gradient


class _Band(NamedTuple):
    """Whole rows of tiles, in some of a batch's images."""

    images: slice
    rows: range


def _tiles(pixels: int) -> int:
    return -(-pixels // _TILE)


def _bands(x: np.ndarray) -> Iterator[_Band]:
    """Several small images make one band, and a large one is shared out evenly."""
    rows, columns = map(_tiles, x.shape[2:])
    tiles = max(_BAND_TILES, _BAND_VALUES // x.shape[1])
    images, count = max(1, tiles // (rows * columns)), min(rows, -(-rows * columns // tiles))
    for first in range(0, len(x), images):
        for band in range(count):
            yield _Band(slice(first, first + images), range(rows * band // count, rows * (band + 1) // count))


def _squares(pixels: np.ndarray, side: int) -> np.ndarray:
    """A view of (N, H, W, C) as (side, side, N, rows, columns, C), with a square at every tile."""
    (batch, height, width, channels), (image, down, across, channel) = pixels.shape, pixels.strides
    shape = side, side, batch, (height - side) // _TILE + 1, (width - side) // _TILE + 1, channels
    return as_strided(pixels, shape, (down, across, image, down * _TILE, across * _TILE, channel))


def _transform(matrix: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """`matrix @ square @ matrix.T` for all squares at once. They are the first two axes."""
    after, before = matrix.shape
    down = matmul(matrix, squares.reshape(1, before, -1), empty((1, after, squares.size // before)))
    result = empty((after, after, *squares.shape[2:]))
    matmul(matrix, down.reshape(after, before, -1), result.reshape(after, after, -1))
    return result


def _evaluate(x: np.ndarray, band: _Band, matrix: np.ndarray) -> np.ndarray:
    """The values (36, tiles, C) at the points, of the square around each tile in `band`. Outside `x` are zeros."""
    pixels, side = x[band.images].transpose(0, 2, 3, 1), matrix.shape[1]
    (batch, height, width, channels), margin = pixels.shape, (side - _TILE) // 2
    top, bottom = band.rows.start * _TILE - margin, band.rows.stop * _TILE + margin
    first, last = max(top, 0) - top, min(bottom, height) - top
    padded = inside = pixels[:, top + first : top + last]
    if inside.shape != (shape := (batch, bottom - top, _tiles(width) * _TILE + 2 * margin, channels)):
        padded = empty(shape)
        padded[:, :first] = padded[:, last:] = padded[:, :, :margin] = padded[:, :, margin + width :] = 0
        padded[:, first:last, margin : margin + width] = inside
    squares = _squares(padded, side)
    gathered = empty(squares.shape)
    gathered[...] = squares
    return _transform(matrix, gathered).reshape(_PATCH**2, -1, channels)


def _interpolate(values: np.ndarray, band: _Band, into: np.ndarray) -> None:
    """Write the tiles of `band` into a map, given their `values` (36, tiles, K) at the points."""
    target = into[band.images, :, band.rows.start * _TILE : band.rows.stop * _TILE].transpose(0, 2, 3, 1)
    batch, height, width, channels = target.shape
    shape = batch, len(band.rows) * _TILE, _tiles(width) * _TILE, channels
    whole = target if shape == target.shape else empty(shape)
    tiles = _squares(whole, _TILE)
    tiles[...] = _transform(_TO_TILE, values.reshape(_PATCH, _PATCH, *tiles.shape[2:]))
    if whole is not target:
        target[...] = whole[:, :height, :width]
