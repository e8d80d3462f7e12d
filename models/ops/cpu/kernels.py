"""Convolutions, pixel shuffles and bilinear resizing, forward and backward, on the maps of `onednn`."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from psenet.models import bilinear
from psenet.models.ops.cpu import onednn, winograd
from psenet.models.ops.cpu.onednn import FLOAT32, Filter, as_map, empty, empty_map

#: A resizing matrix is zero away from its diagonal, so it is applied this many rows at a time.
_BAND_ROWS = 16


class Convolution:
    """Of one map, by the faster method. It keeps its weight in the form that the method wants."""

    def __init__(self, filter: Filter) -> None:
        self.filter = filter

    def forward(
        self, inputs: Sequence[np.ndarray], dtype: np.dtype, plus: np.ndarray | None = None, relu: bool = False
    ) -> np.ndarray:
        (x,) = inputs
        if not self._takes_winograd(x):
            return onednn.convolve(x, self.filter, plus=plus, relu=relu, dtype=dtype)
        y = winograd.convolve(x, self._points, self.filter.bias)
        if plus is not None:
            return onednn.add(y, plus, relu=relu, out=y)
        return onednn.relu(y, out=y) if relu else y

    def backward(
        self, inputs: Sequence[np.ndarray], slopes: np.ndarray, wanted: Sequence[bool]
    ) -> list[np.ndarray | None]:
        """The `wanted` ones among the gradients of the inputs and, last, of the weight."""
        (x,), (of_x, of_weight) = inputs, wanted
        slopes = as_map(slopes, x.dtype)
        if self._takes_winograd(x):
            return [
                winograd.input_gradient(slopes, self.filter.weight) if of_x else None,
                winograd.weight_gradient(x, slopes) if of_weight else None,
            ]
        return [
            onednn.convolve_backward(x.shape, self.filter, slopes) if of_x else None,
            onednn.weight_gradient(x, self.filter, slopes) if of_weight else None,
        ]

    def unpack(self) -> None:
        """Free the other forms of a weight that is about to change."""
        self.filter.unpack()
        vars(self).pop("_points", None)

    def _takes_winograd(self, x: np.ndarray) -> bool:
        self.filter.shape_after(x.shape)
        return winograd.pays(x, self.filter)

    @cached_property
    def _points(self) -> np.ndarray:
        return winograd.evaluate_weight(self.filter.weight)


class ConvolutionByLevel:
    """A 3x3 convolution of levels that are upsampled and joined. Both steps are linear, so they can swap places.

    This mixes a coarse level's channels for each of the nine taps at its own resolution, then upsamples, shifts and
    adds. That takes the same weights and a fraction of the arithmetic, and the joined map is never built.
    """

    def __init__(self, filter: Filter, channels: Sequence[int]) -> None:
        filter.shape_after((1, sum(channels), 1, 1))
        finest, *coarser = np.split(filter.weight, np.cumsum(channels)[:-1], axis=1)
        self._finest = Convolution(Filter(finest.copy(), filter.bias))
        # A 1x1 convolution each, whose outputs are (tap's column, tap's row, K).
        taps = (weight.transpose(3, 2, 0, 1).copy().reshape(-1, weight.shape[1], 1, 1) for weight in coarser)
        self._coarser = [Convolution(Filter(weight)) for weight in taps]

    def forward(
        self, inputs: Sequence[np.ndarray], dtype: np.dtype, plus: np.ndarray | None = None, relu: bool = False
    ) -> np.ndarray:
        total = self._finest.forward(inputs[:1], FLOAT32, plus)
        batch, outputs, height, width = total.shape
        for level, taps in zip(inputs[1:], self._coarser, strict=True):
            h, w = level.shape[2:]
            mixed = _pixels(taps.forward([level], FLOAT32)).reshape(len(level) * h, 3 * w, 3, outputs)
            wide = empty((batch * h, 3, width, outputs))
            for row in range(3):
                _resize(_bands(w, width, shifted=True), mixed[:, :, row], wide[:, row])
            _resize(_bands(h, height, shifted=True), wide.reshape(batch, 3 * h, -1), _rows(total), accumulate=True)
        return as_map(onednn.relu(total, out=total) if relu else total, dtype)

    def backward(
        self, inputs: Sequence[np.ndarray], slopes: np.ndarray, wanted: Sequence[bool]
    ) -> list[np.ndarray | None]:
        (batch, outputs, height, width), of_weight = slopes.shape, wanted[-1]
        pairs = [self._finest.backward(inputs[:1], slopes, [wanted[0], of_weight])]
        rows = _rows(as_map(slopes))
        for level, taps, of_level in zip(inputs[1:], self._coarser, wanted[1:-1], strict=True):
            h, w = level.shape[2:]
            wide, of_taps = empty((batch * h, 3, width, outputs)), empty_map((batch, 9 * outputs, h, w))
            _resize(_bands(h, height, shifted=True, backward=True), rows, wide.reshape(batch, 3 * h, -1))
            mixed = _pixels(of_taps).reshape(batch * h, 3 * w, 3, outputs)
            for row in range(3):
                _resize(_bands(w, width, shifted=True, backward=True), wide[:, row], mixed[:, :, row])
            pairs.append(taps.backward([level], of_taps, [of_level, of_weight]))
        of_levels, (finest, *coarser) = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        if finest is None:
            return [*of_levels, None]
        parts = [part.reshape(3, 3, outputs, -1).transpose(2, 3, 1, 0) for part in coarser if part is not None]
        joined = empty((outputs, sum(level.shape[1] for level in inputs), 3, 3))
        return [*of_levels, np.concatenate([finest, *parts], axis=1, out=joined)]

    def unpack(self) -> None:
        for convolution in (self._finest, *self._coarser):
            convolution.unpack()


class TransposedConvolution:
    """2x2 with stride 2. No two taps meet, so it is a 1x1 convolution to each pixel's four, and a pixel shuffle.

    The filter's weight is (K, C, 2, 2) like any other, and the weight's gradient is (C, K, 2, 2) like Paddle's.
    """

    def __init__(self, filter: Filter) -> None:
        # Outputs of (row, column, K) let the shuffle move whole pixels.
        taps = filter.weight.transpose(2, 3, 0, 1).copy().reshape(-1, filter.weight.shape[1], 1, 1)
        self._taps = Convolution(Filter(taps, None if filter.bias is None else np.tile(filter.bias, 4)))

    def forward(
        self, inputs: Sequence[np.ndarray], dtype: np.dtype, plus: np.ndarray | None = None, relu: bool = False
    ) -> np.ndarray:
        y = shuffle(self._taps.forward(inputs, dtype, relu=relu and plus is None), 2, by_pixel=True)
        return y if plus is None else onednn.add(y, plus, relu=relu, out=y)

    def backward(
        self, inputs: Sequence[np.ndarray], slopes: np.ndarray, wanted: Sequence[bool]
    ) -> list[np.ndarray | None]:
        of_x, of_taps = self._taps.backward(inputs, unshuffle(slopes, 2, by_pixel=True), wanted)
        if of_taps is None:
            return [of_x, None]
        of_weight = of_taps.reshape(2, 2, slopes.shape[1], -1).transpose(3, 2, 0, 1)
        return [of_x, onednn.copy(of_weight, empty(of_weight.shape))]

    def unpack(self) -> None:
        self._taps.unpack()


def shuffle(x: np.ndarray, factor: int, *, by_pixel: bool = False) -> np.ndarray:
    """Spread channels over squares of pixels. They count as (C, row, column), or `by_pixel` as (row, column, C)."""
    batch, channels, height, width = x.shape
    if channels % factor**2:
        raise ValueError(f"Expected a multiple of {factor**2} channels, and found {channels}.")
    y = empty_map((batch, channels // factor**2, height * factor, width * factor), x.dtype)
    onednn.copy(*_squares(as_map(x, x.dtype), y, by_pixel))
    return y


def unshuffle(y: np.ndarray, factor: int, *, by_pixel: bool = False) -> np.ndarray:
    batch, channels, height, width = y.shape
    x = empty_map((batch, channels * factor**2, height // factor, width // factor), y.dtype)
    onednn.copy(*_squares(x, as_map(y, y.dtype), by_pixel)[::-1])
    return x


def _squares(coarse: np.ndarray, fine: np.ndarray, by_pixel: bool) -> tuple[np.ndarray, np.ndarray]:
    """Views of both maps as (N * h, row, w, column, C)."""
    channels, factor, width = fine.shape[1], fine.shape[3] // coarse.shape[3], coarse.shape[3]
    if by_pixel:
        cells = _pixels(coarse).reshape(-1, width, factor, factor, channels).transpose(0, 2, 1, 3, 4)
    else:
        cells = _pixels(coarse).reshape(-1, width, channels, factor, factor).transpose(0, 3, 1, 4, 2)
    return cells, _pixels(fine).reshape(cells.shape)


def bias_gradient(slopes: np.ndarray) -> np.ndarray:
    pixels = _pixels(as_map(slopes)).reshape(-1, slopes.shape[1])
    return onednn.matmul(np.ones((1, len(pixels)), FLOAT32), pixels, empty((1, slopes.shape[1])))[0]


def upsample(x: np.ndarray, height: int, width: int) -> np.ndarray:
    batch, channels, h, w = x.shape
    wide, result = empty((batch * h, width, channels)), empty_map((batch, channels, height, width))
    _resize(_bands(w, width), _pixels(as_map(x)).reshape(-1, w, channels), wide)
    _resize(_bands(h, height), wide.reshape(batch, h, -1), _rows(result))
    return as_map(result, x.dtype)


def upsample_backward(slopes: np.ndarray, h: int, w: int) -> np.ndarray:
    batch, channels, height, width = slopes.shape
    wide, result = empty((batch * h, width, channels)), empty_map((batch, channels, h, w))
    _resize(_bands(h, height, backward=True), _rows(as_map(slopes)), wide.reshape(batch, h, -1))
    _resize(_bands(w, width, backward=True), wide, _pixels(result).reshape(-1, w, channels))
    return result


def _pixels(x: np.ndarray) -> np.ndarray:
    """A map as it lies in memory: (N, H, W, C)."""
    return x.transpose(0, 2, 3, 1)


def _rows(x: np.ndarray) -> np.ndarray:
    return _pixels(x).reshape(len(x), x.shape[2], -1)


class _Band(NamedTuple):
    rows: slice
    columns: slice
    values: np.ndarray


@lru_cache(maxsize=128)
def _bands(source: int, target: int, *, shifted: bool = False, backward: bool = False) -> list[_Band]:
    """The (target, source) matrix that resizes an axis, or for `backward` its transpose.

    If `shifted`, each source pixel has three taps, which are added at -1, 0 and 1.
    """
    matrix = bilinear.matrix(source, target)
    if shifted:
        padded = np.pad(matrix, ((1, 1), (0, 0)))
        matrix = np.stack([padded[:-2], padded[1:-1], padded[2:]], axis=2).reshape(target, -1)
    matrix, bands = matrix.T if backward else matrix, []
    for top in range(0, len(matrix), _BAND_ROWS):
        rows = slice(top, top + _BAND_ROWS)
        used = np.flatnonzero(matrix[rows].any(axis=0)).tolist() or [0]
        columns = slice(used[0], used[-1] + 1)
        bands.append(_Band(rows, columns, matrix[rows, columns].copy()))
    return bands


def _resize(bands: Sequence[_Band], x: np.ndarray, out: np.ndarray, *, accumulate: bool = False) -> None:
    """Apply a matrix along the middle one of three axes."""
    for rows, columns, values in bands:
        onednn.matmul(values, x[:, columns], out[:, rows], accumulate=accumulate)
