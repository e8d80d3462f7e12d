"""Convolutions, pixel shuffles and resizing, forward and backward, on the maps of `onednn`."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from psenet.models.bilinear import matrix as bilinear
from psenet.models.ops.cpu import onednn, winograd
from psenet.models.ops.cpu.library import FLOAT32, Eltwise, empty, empty_map
from psenet.models.ops.cpu.onednn import ADD, Filter, Norm, Window, as_map

#: A resizing matrix is zero away from its diagonal, so it is applied this many rows at a time.
_BAND_ROWS = 16
_POINTWISE = Window((1, 1))
_DEPTHWISE_COLUMNS = 3
_DOUBLING = Window((2, 2), (2, 2))

#: Takes the sizes of an axis before and after, and gives the float32 (after, before) matrix that resizes it.
Resampling = Callable[[int, int], np.ndarray]


class Convolution:
    """Of one map, by the faster method. It keeps its weight in the form that the method wants."""

    def __init__(self, filter: Filter) -> None:
        self.filter = filter

    def forward(
        self, inputs: Sequence[np.ndarray], dtype: np.dtype, plus: np.ndarray | None = None, then: Eltwise | None = None
    ) -> np.ndarray:
        (x,) = inputs
        if not self._takes_winograd(x):
            return onednn.convolve(x, self.filter, plus=plus, then=then, dtype=dtype)
        return _finish(winograd.convolve(x, self._points, self.filter.bias), plus, then)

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
            _weight_gradient(x, self.filter, slopes) if of_weight else None,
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


def _weight_gradient(x: np.ndarray, filter: Filter, slopes: np.ndarray) -> np.ndarray:
    """oneDNN's depthwise kernel takes up to three columns of taps, and its others are five times as slow."""
    window = filter.window
    (rows, columns), (down, across) = window.size, window.stride
    is_depthwise = filter.weight.shape[:2] == (filter.groups, 1)
    if not is_depthwise or columns <= _DEPTHWISE_COLUMNS or window.dilation != (1, 1):
        return onednn.weight_gradient(x, filter, slopes)
    gradient = empty(filter.weight.shape)
    height = (slopes.shape[2] - 1) * down + rows
    width = (slopes.shape[3] - 1) * across + _DEPTHWISE_COLUMNS
    part = Filter(
        filter.weight[..., :_DEPTHWISE_COLUMNS], None, Window((rows, _DEPTHWISE_COLUMNS), window.stride), filter.groups
    )
    for start in range(0, columns, _DEPTHWISE_COLUMNS):
        first = min(start, columns - _DEPTHWISE_COLUMNS)
        seen = _cropped(x, -window.before[0], first - window.before[1], height, width)
        gradient[..., first : first + _DEPTHWISE_COLUMNS] = onednn.weight_gradient(seen, part, slopes)
    return gradient


def _cropped(x: np.ndarray, top: int, left: int, height: int, width: int) -> np.ndarray:
    """Outside the map are zeros."""
    crop = empty_map((*x.shape[:2], height, width), x.dtype)
    crop[...] = 0
    inside = x[:, :, max(0, top) : max(0, top + height), max(0, left) : max(0, left + width)]
    down, across = max(0, -top), max(0, -left)
    crop[:, :, down : down + inside.shape[2], across : across + inside.shape[3]] = inside
    return crop


class UnfoldedConvolution:
    """A plain product of the weight and the map's patches. With few pixels, that is quicker than packing the weight."""

    def __init__(self, filter: Filter) -> None:
        self._filter = filter
        self._weight = filter.weight.reshape(len(filter.weight), -1)
        self._bias = None if filter.bias is None else filter.bias.reshape(1, -1)

    def forward(
        self, inputs: Sequence[np.ndarray], dtype: np.dtype, plus: np.ndarray | None = None, then: Eltwise | None = None
    ) -> np.ndarray:
        (x,) = inputs
        y = empty_map(self._filter.shape_after(x.shape))
        onednn.matmul(self._patches(x, y.shape), self._weight.T, _pixel_rows(y), bias=self._bias)
        return as_map(_finish(y, plus, then), dtype)

    def backward(
        self, inputs: Sequence[np.ndarray], slopes: np.ndarray, wanted: Sequence[bool]
    ) -> list[np.ndarray | None]:
        (x,) = inputs
        rows = _pixel_rows(as_map(slopes))
        of_x = of_weight = None
        if wanted[0]:
            of_patches = onednn.matmul(rows, self._weight, empty((len(rows), self._weight.shape[1])))
            of_x = self._added_up(of_patches, x.shape, slopes.shape)
        if wanted[1]:
            of_weight = empty(self._filter.weight.shape)
            onednn.matmul(rows.T, self._patches(x, slopes.shape), of_weight.reshape(self._weight.shape))
        return [of_x, of_weight]

    def unpack(self) -> None:
        pass

    def _patches(self, x: np.ndarray, result: Sequence[int]) -> np.ndarray:
        """(pixels of the result, C * taps)."""
        window = self._filter.window
        if window == _POINTWISE:
            return _pixel_rows(x)
        padded = _pixels(_cropped(x, -window.before[0], -window.before[1], *self._padded_size(x.shape)))
        by_tap = np.stack([padded[tap] for tap in self._taps(result)], axis=3).reshape(
            -1, math.prod(window.size), x.shape[1]
        )
        return onednn.as_rows(by_tap.swapaxes(1, 2)).reshape(len(by_tap), -1)

    def _added_up(self, patches: np.ndarray, shape: Sequence[int], result: Sequence[int]) -> np.ndarray:
        """Each patch is added where it came from."""
        window = self._filter.window
        if window == _POINTWISE:
            return patches.reshape(shape[0], *shape[2:], -1).transpose(0, 3, 1, 2)
        by_tap = onednn.as_rows(patches.reshape(len(patches), shape[1], -1).transpose(2, 0, 1))
        padded = np.zeros((shape[0], *self._padded_size(shape), shape[1]), FLOAT32)
        with np.errstate(all="ignore"):
            for tap, values in zip(self._taps(result), by_tap, strict=True):
                padded[tap] += values.reshape(shape[0], *result[2:], -1)
        return _cropped(padded.transpose(0, 3, 1, 2), *window.before, *shape[2:])

    def _padded_size(self, shape: Sequence[int]) -> list[int]:
        window = self._filter.window
        return [sum(parts) for parts in zip(shape[2:], window.before, window.after, strict=True)]

    def _taps(self, result: Sequence[int]) -> list[tuple[slice, ...]]:
        """The padded pixels (N, H, W, C) that each tap meets."""
        window = self._filter.window
        axes = zip(result[2:], window.size, window.stride, window.dilation, strict=True)
        slices = [
            [slice(tap * gap, tap * gap + (count - 1) * step + 1, step) for tap in range(side)]
            for count, side, step, gap in axes
        ]
        return list(itertools.product([slice(None)], *slices))


class SkippingConvolution:
    """1x1 with a stride. oneDNN's own has wrong weight gradients for under 8 channels, so we pick the pixels."""

    def __init__(self, filter: Filter, method: type[Convolution | UnfoldedConvolution]) -> None:
        rows, columns = filter.window.stride
        self._pixels = np.s_[:, :, ::rows, ::columns]
        self._dense = method(Filter(filter.weight, filter.bias, _POINTWISE, filter.groups))

    def forward(
        self, inputs: Sequence[np.ndarray], dtype: np.dtype, plus: np.ndarray | None = None, then: Eltwise | None = None
    ) -> np.ndarray:
        return self._dense.forward([self._picked(inputs[0])], dtype, plus, then)

    def backward(
        self, inputs: Sequence[np.ndarray], slopes: np.ndarray, wanted: Sequence[bool]
    ) -> list[np.ndarray | None]:
        (x,) = inputs
        of_picked, of_weight = self._dense.backward([self._picked(x)], slopes, wanted)
        if of_picked is None:
            return [None, of_weight]
        of_x = empty_map(x.shape, of_picked.dtype)
        of_x[...] = 0
        of_x[self._pixels] = of_picked
        return [of_x, of_weight]

    def unpack(self) -> None:
        self._dense.unpack()

    def _picked(self, x: np.ndarray) -> np.ndarray:
        picked = empty_map(x[self._pixels].shape, x.dtype)
        picked[...] = x[self._pixels]
        return picked


class ConvolutionByLevel:
    """A 3x3 convolution of levels that are upsampled and joined. Both steps are linear, so they can swap places.

    This mixes a coarse level's channels for each of the nine taps at its own resolution, then upsamples, shifts and
    adds. That takes the same weights and a fraction of the arithmetic, and the joined map is never built.
    """

    def __init__(self, filter: Filter, channels: Sequence[int]) -> None:
        filter.shape_after((1, sum(channels), 1, 1))
        finest, *coarser = np.split(filter.weight, np.cumsum(channels)[:-1], axis=1)
        self._finest = Convolution(Filter(finest.copy(), filter.bias, filter.window))
        # A 1x1 convolution each, whose outputs are (tap's column, tap's row, K).
        taps = (weight.transpose(3, 2, 0, 1).copy().reshape(-1, weight.shape[1], 1, 1) for weight in coarser)
        self._coarser = [Convolution(Filter(weight, None, _POINTWISE)) for weight in taps]

    def forward(
        self, inputs: Sequence[np.ndarray], dtype: np.dtype, plus: np.ndarray | None = None, then: Eltwise | None = None
    ) -> np.ndarray:
        total = self._finest.forward(inputs[:1], FLOAT32, plus)
        batch, outputs, height, width = total.shape
        for level, taps in zip(inputs[1:], self._coarser, strict=True):
            h, w = level.shape[2:]
            mixed = _pixels(taps.forward([level], FLOAT32)).reshape(len(level) * h, 3 * w, 3, outputs)
            wide = empty((batch * h, 3, width, outputs))
            for row in range(3):
                _apply(_bands(bilinear, w, width, shifted=True), mixed[:, :, row], wide[:, row])
            _apply(
                _bands(bilinear, h, height, shifted=True), wide.reshape(batch, 3 * h, -1), _rows(total), accumulate=True
            )
        return as_map(_finish(total, None, then), dtype)

    def backward(
        self, inputs: Sequence[np.ndarray], slopes: np.ndarray, wanted: Sequence[bool]
    ) -> list[np.ndarray | None]:
        (batch, outputs, height, width), of_weight = slopes.shape, wanted[-1]
        pairs = [self._finest.backward(inputs[:1], slopes, [wanted[0], of_weight])]
        rows = _rows(as_map(slopes))
        for level, taps, of_level in zip(inputs[1:], self._coarser, wanted[1:-1], strict=True):
            h, w = level.shape[2:]
            wide, of_taps = empty((batch * h, 3, width, outputs)), empty_map((batch, 9 * outputs, h, w))
            _apply(_bands(bilinear, h, height, shifted=True, backward=True), rows, wide.reshape(batch, 3 * h, -1))
            mixed = _pixels(of_taps).reshape(batch * h, 3 * w, 3, outputs)
            for row in range(3):
                _apply(_bands(bilinear, w, width, shifted=True, backward=True), wide[:, row], mixed[:, :, row])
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


class DoublingConvolution:
    """A transposed one, 2x2 with stride 2. No two taps meet, so it is a 1x1 one to each pixel's four, and a shuffle.

    The filter's weight is (K, C, 2, 2) like any other, and the weight's gradient is (C, K, 2, 2) like Paddle's.
    """

    def __init__(self, filter: Filter) -> None:
        # Outputs of (row, column, K) let the shuffle move whole pixels.
        taps = filter.weight.transpose(2, 3, 0, 1).copy().reshape(-1, filter.weight.shape[1], 1, 1)
        self._taps = Convolution(Filter(taps, None if filter.bias is None else np.tile(filter.bias, 4), _POINTWISE))

    def forward(
        self, inputs: Sequence[np.ndarray], dtype: np.dtype, plus: np.ndarray | None = None, then: Eltwise | None = None
    ) -> np.ndarray:
        y = shuffle(self._taps.forward(inputs, dtype, then=then if plus is None else None), 2, by_pixel=True)
        return y if plus is None else _finish(y, plus, then)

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


class TransposedConvolution:
    """The gradient of a convolution's input, taken as a function of that of its result."""

    def __init__(self, filter: Filter, bias: np.ndarray | None, size: tuple[int, int]) -> None:
        self._filter = filter
        self._bias = bias
        self._size = size

    def forward(
        self, inputs: Sequence[np.ndarray], dtype: np.dtype, plus: np.ndarray | None = None, then: Eltwise | None = None
    ) -> np.ndarray:
        (x,) = inputs
        shape = len(x), self._filter.weight.shape[1] * self._filter.groups, *self._size
        y = as_map(onednn.convolve_backward(shape, self._filter, x))
        if self._bias is not None:
            _pixels(y)[...] += self._bias
        return as_map(_finish(y, plus, then), dtype)

    def backward(
        self, inputs: Sequence[np.ndarray], slopes: np.ndarray, wanted: Sequence[bool]
    ) -> list[np.ndarray | None]:
        (x,), (of_x, of_weight) = inputs, wanted
        slopes = as_map(slopes, x.dtype)
        return [
            onednn.convolve(slopes, self._filter) if of_x else None,
            onednn.weight_gradient(slopes, self._filter, x) if of_weight else None,
        ]

    def unpack(self) -> None:
        self._filter.unpack()


Kernel = (
    Convolution
    | UnfoldedConvolution
    | SkippingConvolution
    | ConvolutionByLevel
    | DoublingConvolution
    | TransposedConvolution
)


def convolution(filter: Filter, maps: Sequence[np.ndarray], is_packed_once: bool) -> Kernel:
    """Of one map, or of the levels of a pyramid."""
    if len(maps) > 1:
        return ConvolutionByLevel(filter, [x.shape[1] for x in maps])
    (x,) = maps
    pixels = math.prod(filter.shape_after(x.shape)) // len(filter.weight)
    # The patches are then no larger than the weight.
    has_few_pixels = pixels <= len(filter.weight) and not winograd.pays(x, filter)
    unfolds = has_few_pixels and (filter.groups, x.dtype, is_packed_once) == (1, FLOAT32, False)
    method = UnfoldedConvolution if unfolds else Convolution
    return SkippingConvolution(filter, method) if filter.window.skips else method(filter)


def transposed(
    weight: np.ndarray,
    bias: np.ndarray | None,
    window: Window,
    groups: int,
    size: tuple[int, int],
    x: np.ndarray,
    norm: Norm | None,
) -> Kernel:
    """The weight is (C, K / groups, height, width), as Paddle has it. `norm` is folded in."""
    inputs, outputs, *taps = weight.shape
    by_output = weight.reshape(groups, -1, outputs, *taps).swapaxes(1, 2).reshape(groups * outputs, -1, *taps)
    filter = Filter(by_output, bias, window, groups)
    filter = filter.followed_by(norm) if norm else filter
    if (window, groups, size) == (_DOUBLING, 1, (2 * x.shape[2], 2 * x.shape[3])):
        return DoublingConvolution(filter)
    if norm:
        by_group = filter.weight.reshape(groups, outputs, -1, *taps)
        weight = np.ascontiguousarray(by_group.swapaxes(1, 2)).reshape(inputs, outputs, *taps)
    return TransposedConvolution(Filter(weight, None, window, groups), filter.bias, size)


def _finish(y: np.ndarray, plus: np.ndarray | None, then: Eltwise | None) -> np.ndarray:
    """In place."""
    if plus is not None:
        return onednn.combine(ADD, y, plus, then=then, out=y)
    return onednn.activate(then, y, y) if then else y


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
    return sum_of_rows(_pixel_rows(as_map(slopes)))


def sum_of_rows(matrix: np.ndarray) -> np.ndarray:
    return onednn.matmul(np.ones((1, len(matrix)), FLOAT32), matrix, empty((1, matrix.shape[1])))[0]


def sum_over(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """Of a dense float32 array. The axes stay, with one value each."""
    if x.ndim == 4 and not x.flags.c_contiguous and {2, 3} <= set(axes):
        pixels = _pixels(x).reshape(len(x), -1, x.shape[1])
        sums = onednn.matmul(np.ones((1, pixels.shape[1]), FLOAT32), pixels, empty((len(x), 1, x.shape[1])))
        x = sums.reshape(*x.shape[:2], 1, 1)
    with np.errstate(all="ignore"):
        return np.add.reduce(x, axes, keepdims=True)


def resize(method: Resampling, x: np.ndarray, height: int, width: int) -> np.ndarray:
    batch, channels, h, w = x.shape
    wide, result = empty((batch * h, width, channels)), empty_map((batch, channels, height, width))
    _apply(_bands(method, w, width), _pixels(as_map(x)).reshape(-1, w, channels), wide)
    _apply(_bands(method, h, height), wide.reshape(batch, h, -1), _rows(result))
    return as_map(result, x.dtype)


def resize_backward(method: Resampling, slopes: np.ndarray, h: int, w: int) -> np.ndarray:
    batch, channels, height, width = slopes.shape
    wide, result = empty((batch * h, width, channels)), empty_map((batch, channels, h, w))
    _apply(_bands(method, h, height, backward=True), _rows(as_map(slopes)), wide.reshape(batch, h, -1))
    _apply(_bands(method, w, width, backward=True), wide, _pixels(result).reshape(-1, w, channels))
    return result


def _pixels(x: np.ndarray) -> np.ndarray:
    """A map as it lies in memory: (N, H, W, C)."""
    return x.transpose(0, 2, 3, 1)


def _pixel_rows(x: np.ndarray) -> np.ndarray:
    """(N * H * W, C)."""
    return _pixels(x).reshape(-1, x.shape[1])


def _rows(x: np.ndarray) -> np.ndarray:
    return _pixels(x).reshape(len(x), x.shape[2], -1)


class _Band(NamedTuple):
    rows: slice
    columns: slice
    values: np.ndarray


@lru_cache(maxsize=256)
def _bands(
    method: Resampling, source: int, target: int, *, shifted: bool = False, backward: bool = False
) -> list[_Band]:
    """The (target, source) matrix that resizes an axis, or for `backward` its transpose.

    If `shifted`, each source pixel has three taps, which are added at -1, 0 and 1.
    """
    matrix = method(source, target)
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


def _apply(bands: Sequence[_Band], x: np.ndarray, out: np.ndarray, *, accumulate: bool = False) -> None:
    """Apply a matrix along the middle one of three axes."""
    for rows, columns, values in bands:
        onednn.matmul(values, x[:, columns], out[:, rows], accumulate=accumulate)
