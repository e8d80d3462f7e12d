"""Each operation that has a fast form, and its gradient, on arrays in any order of memory.

`run` returns the result, and a function from the result's gradient to those of the inputs. That holds only the arrays
which it needs, and changes none that it is given.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from psenet.models.ops.cpu import kernels, library, onednn
from psenet.models.ops.cpu.library import AVX512, FLOAT32, Eltwise, empty, empty_like, empty_map
from psenet.models.ops.cpu.onednn import ADD, LINEAR, MULTIPLY, RELU, Window, as_dense, as_map, as_rows

Backward = Callable[[np.ndarray], Sequence[np.ndarray | None]]
Outcome = tuple[np.ndarray, Backward]

#: With less work than this, an operation by itself is as quick in Paddle.
LEAST_VALUES = 2**14
LEAST_PRODUCTS = 2**21
_LEAST_SIDE = 16
#: Paddle's softmax lets no value fall below this share of its row's largest, so that a logarithm stays finite.
_LEAST_SHARE = np.exp(np.float32(-64))


class Context(NamedTuple):
    #: Of each input: whether its gradient is needed.
    wanted: Sequence[bool]
    #: The type in which products read their operands, and the one that they give.
    dtype: np.dtype = FLOAT32
    result_dtype: np.dtype = FLOAT32
    #: Whether the first input's memory is free for the result.
    may_overwrite: bool = False


class Operation:
    #: Whether its result is new memory that its gradient does not need.
    gives_its_result_away: ClassVar[bool] = False
    #: Whether Paddle's own is much slower.
    is_heavy: ClassVar[bool] = False

    def pays(self, shape: Sequence[int], first_input: Sequence[int]) -> bool:
        return self.is_heavy and max(math.prod(shape), math.prod(first_input)) >= LEAST_VALUES

    def run(self, context: Context, *arrays: np.ndarray) -> Outcome:
        raise NotImplementedError


# Convolutions and products


@dataclass(frozen=True)
class Convolution(Operation):
    """Of a map, a weight and perhaps a bias. `program` runs it, along with what follows."""

    window: Window
    groups: int
    #: For a transposed one: the height and width of its result.
    transposed_to: tuple[int, int] | None = None
    gives_its_result_away = True

    def pays(self, shape: Sequence[int], first_input: Sequence[int]) -> bool:
        return True


def convolve(
    context: Context,
    kernel: kernels.Kernel,
    maps: Sequence[np.ndarray],
    plus: np.ndarray | None,
    then: Eltwise | None,
) -> Outcome:
    """The gradients are those of the maps, the weight, the bias and `plus`, as in `context.wanted`."""
    y = kernel.forward(maps, context.result_dtype, None if plus is None else as_map(plus, plus.dtype), then)
    *wanted, of_bias, _ = context.wanted
    dtype = y.dtype
    kept = y if then else None
    if wanted[-1]:
        kernel.unpack()

    def backward(slopes: np.ndarray) -> list[np.ndarray | None]:
        slopes = as_map(slopes, dtype) if kept is None else onednn.activate_backward(then or RELU, kept, slopes)
        return [*kernel.backward(maps, slopes, wanted), kernels.bias_gradient(slopes) if of_bias else None, slopes]

    return y, backward


class Product(Operation):
    """Of two stacks of matrices, or of a stack, one matrix and perhaps a bias."""

    gives_its_result_away = True

    def pays(self, shape: Sequence[int], first_input: Sequence[int]) -> bool:
        is_tiny = max(*shape[-2:], first_input[-1]) < _LEAST_SIDE
        return math.prod(shape) * first_input[-1] >= LEAST_PRODUCTS and not is_tiny

    def run(self, context: Context, *arrays: np.ndarray) -> Outcome:
        x, y, *bias = arrays
        shape = x.shape
        a = as_rows(x, context.dtype).reshape(-1, shape[-1]) if y.ndim == 2 else _as_matrices(x, context.dtype)
        b = _as_matrices(y, context.dtype)
        result = empty((*a.shape[:-1], b.shape[-1]), context.result_dtype)
        onednn.matmul(a, b, result, bias=bias[0].reshape(1, -1) if bias else None)
        rows = result.shape
        of_x, of_y, *of_bias = context.wanted
        dtype = x.dtype

        def backward(slopes: np.ndarray) -> list[np.ndarray | None]:
            slopes = as_rows(slopes, a.dtype).reshape(rows)
            return [
                onednn.matmul(slopes, _turned(b, len(a)), empty(a.shape, dtype)).reshape(shape) if of_x else None,
                onednn.matmul(_turned(a, b.shape[-1]), slopes, empty(b.shape)) if of_y else None,
                *(kernels.sum_of_rows(as_rows(slopes)) if wanted else None for wanted in of_bias),
            ]

        return result.reshape(*shape[:-1], -1), backward


def _turned(x: np.ndarray, uses: int) -> np.ndarray:
    """Without AVX-512, a large transposed operand costs more than a copy does, if each value has many `uses`."""
    turned = x.swapaxes(-1, -2)
    return (
        as_rows(turned, x.dtype) if x.ndim == 2 and min(*x.shape, uses) >= 128 and not library.has(AVX512) else turned
    )


def _as_matrices(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Dense, and perhaps transposed."""
    is_transposed = x.strides[-2] < x.strides[-1]
    return as_rows(x.swapaxes(-1, -2), dtype).swapaxes(-1, -2) if is_transposed else as_rows(x, dtype)


# Normalisation


@dataclass(frozen=True)
class BatchNorm(Operation):
    """Of a map, the scale, the shift, the mean and the variance."""

    epsilon: float
    #: None uses the stored statistics.
    momentum: float | None
    relu: bool = False
    gives_its_result_away = True
    is_heavy = True

    def stored(self, *vectors: np.ndarray) -> onednn.Norm:
        scale, shift, mean, variance = map(as_rows, vectors)
        return onednn.Norm(scale, shift, mean, variance, self.epsilon, stored=True, relu=self.relu)

    def run(self, context: Context, *arrays: np.ndarray) -> Outcome:
        x = as_map(arrays[0], arrays[0].dtype)
        norm = running = self.stored(*arrays[1:])
        if self.momentum is not None:
            norm = norm._replace(mean=empty(norm.mean.shape), variance=empty(norm.mean.shape), stored=False)
        y, passed = onednn.normalise(x, norm)
        if self.momentum is not None:
            for average, latest in ((running.mean, norm.mean), (running.variance, norm.variance)):
                average *= self.momentum
                average += (1 - self.momentum) * latest
        return y, lambda slopes: [*onednn.normalise_backward(x, norm, passed, as_map(slopes, x.dtype)), None, None]


@dataclass(frozen=True)
class LayerNorm(Operation):
    """Of the last axes, with a scale and a shift. It computes in float32."""

    epsilon: float
    gives_its_result_away = True
    is_heavy = True

    def run(self, context: Context, *arrays: np.ndarray) -> Outcome:
        shapes = [array.shape for array in arrays]
        scale, shift = (as_rows(vector).reshape(-1) for vector in arrays[1:])
        rows = as_rows(arrays[0]).reshape(-1, scale.size)
        y, statistics = onednn.normalise_rows(rows, scale, shift, self.epsilon)

        def backward(slopes: np.ndarray) -> list[np.ndarray]:
            slopes = as_rows(slopes).reshape(rows.shape)
            parts = onednn.normalise_rows_backward(rows, scale, statistics, self.epsilon, slopes)
            return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

        return y.reshape(shapes[0]), backward


class Softmax(Operation):
    """Along the last axis, in float32."""

    is_heavy = True

    def run(self, context: Context, *arrays: np.ndarray) -> Outcome:
        shape = arrays[0].shape
        x = as_rows(arrays[0]).reshape(-1, shape[-1])
        y = onednn.softmax(x)
        least = y.min()
        if np.isnan(least):
            y[np.isneginf(x).all(axis=1)] = 1 / shape[-1]  # as in Paddle, for a row that is masked whole
        if not least >= _LEAST_SHARE:
            np.maximum(y, y.max(axis=1, keepdims=True) * _LEAST_SHARE, out=y)

        def backward(slopes: np.ndarray) -> list[np.ndarray]:  # oneDNN's own goes value by value on AVX2
            weighted = onednn.combine(MULTIPLY, y, as_rows(slopes).reshape(y.shape))
            totals = onednn.matmul(weighted, np.full((y.shape[1], 1), -1, FLOAT32), empty((len(y), 1)))
            return [onednn.combine(ADD, weighted, _combine(MULTIPLY, y, totals), out=weighted).reshape(shape)]

        return y.reshape(shape), backward


# Functions of each value


@dataclass(frozen=True)
class Activation(Operation):
    function: Eltwise

    def pays(self, shape: Sequence[int], first_input: Sequence[int]) -> bool:
        is_dear = self.function.algorithm in (onednn.GELU, onednn.GELU_TANH, onednn.MISH, onednn.SWISH)
        return is_dear and math.prod(shape) >= LEAST_VALUES

    def run(self, context: Context, *arrays: np.ndarray) -> Outcome:
        function = self.function
        x = as_dense(arrays[0])
        if function.algorithm == LINEAR:
            y = onednn.activate(function, x, x if context.may_overwrite else None)
            return y, lambda slopes: [onednn.activate(function._replace(beta=0), as_dense(slopes))]
        needs_input = context.wanted[0] and not onednn.needs_only_result(function)
        y = onednn.activate(function, x, x if context.may_overwrite and not needs_input else None)
        kept = x if needs_input else y
        return y, lambda slopes: [onednn.activate_backward(function, kept, slopes)]


@dataclass(frozen=True)
class Sum(Operation):
    """The second input is broadcast to the first."""

    relu: bool = False
    gives_its_result_away = True

    def run(self, context: Context, *arrays: np.ndarray) -> Outcome:
        x, y = arrays
        total = _combine(ADD, x, y, context.may_overwrite, RELU if self.relu else None)
        kept = total if self.relu else None
        shape = y.shape
        of_y = context.wanted[1]

        def backward(slopes: np.ndarray) -> list[np.ndarray | None]:
            slopes = slopes if kept is None else onednn.activate_backward(RELU, kept, slopes)
            return [slopes, _sum_to(shape, slopes) if of_y else None]

        return total, backward


class Multiplication(Operation):
    """The second input is broadcast to the first."""

    gives_its_result_away = True

    def run(self, context: Context, *arrays: np.ndarray) -> Outcome:
        x, y = arrays
        of_x, of_y = context.wanted
        kept = x if of_y else None

        def backward(slopes: np.ndarray) -> list[np.ndarray | None]:
            return [
                _combine(MULTIPLY, slopes, y) if of_x else None,
                None if kept is None else _sum_to(y.shape, _combine(MULTIPLY, kept, slopes)),
            ]

        return _combine(MULTIPLY, x, y, context.may_overwrite and not of_y), backward


def add_up(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return _combine(ADD, x, y)


def _combine(
    algorithm: int, x: np.ndarray, y: np.ndarray, may_overwrite: bool = False, then: Eltwise | None = None
) -> np.ndarray:
    """Two maps that differ in type give float32. NumPy broadcasts, which oneDNN has few quick kernels for."""
    if x.shape == y.shape:
        dense = as_dense(x, x.dtype if x.dtype == y.dtype else FLOAT32)
        other = onednn.arranged_like(y, dense)
        return onednn.combine(algorithm, dense, other, then=then, out=dense if may_overwrite else None)
    dense = as_dense(x, FLOAT32)
    out = dense if may_overwrite else empty_like(dense)
    with np.errstate(all="ignore"):
        (np.add if algorithm == ADD else np.multiply)(dense, y if y.dtype == FLOAT32 else as_dense(y, FLOAT32), out=out)
    return as_dense(onednn.activate(then, out, out) if then else out, x.dtype)


def _sum_to(shape: tuple[int, ...], x: np.ndarray) -> np.ndarray:
    """Over the axes along which an array of `shape` was broadcast."""
    if x.shape == shape:
        return x
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return kernels.sum_over(as_dense(x, FLOAT32), axes).reshape(shape)


# Pooling and resizing


@dataclass(frozen=True)
class Pooling(Operation):
    algorithm: int
    window: Window
    gives_its_result_away = True
    is_heavy = True

    def run(self, context: Context, *arrays: np.ndarray) -> Outcome:
        shape = arrays[0].shape
        dtype = arrays[0].dtype
        y, places = onednn.pool(self.algorithm, as_map(arrays[0], dtype), self.window, training=context.wanted[0])
        return y, lambda slopes: [
            onednn.pool_backward(self.algorithm, shape, self.window, places, as_map(slopes, dtype))
        ]


@dataclass(frozen=True)
class Mean(Operation):
    """It keeps those axes."""

    axes: tuple[int, ...]

    def run(self, context: Context, *arrays: np.ndarray) -> Outcome:
        x = as_dense(arrays[0], FLOAT32)
        shape = x.shape
        share = np.float32(1 / math.prod(shape[axis] for axis in self.axes))
        make = empty if x.flags.c_contiguous else empty_map

        def backward(slopes: np.ndarray) -> list[np.ndarray]:
            spread = make(shape)
            spread[...] = as_rows(slopes) * share
            return [spread]

        return kernels.sum_over(x, self.axes) * share, backward


@dataclass(frozen=True)
class Resizing(Operation):
    method: kernels.Resampling
    size: tuple[int, int]
    gives_its_result_away = True
    is_heavy = True

    def run(self, context: Context, *arrays: np.ndarray) -> Outcome:
        before = arrays[0].shape[2:]
        y = kernels.resize(self.method, arrays[0], *self.size)
        return y, lambda slopes: [kernels.resize_backward(self.method, slopes, *before)]


@dataclass(frozen=True)
class PixelShuffle(Operation):
    factor: int

    def run(self, context: Context, *arrays: np.ndarray) -> Outcome:
        return kernels.shuffle(arrays[0], self.factor), lambda slopes: [kernels.unshuffle(slopes, self.factor)]


# Shapes


@dataclass(frozen=True)
class Concatenation(Operation):
    axis: int
    gives_its_result_away = True

    def run(self, context: Context, *arrays: np.ndarray) -> Outcome:
        first = arrays[0]
        ends = np.cumsum([array.shape[self.axis] for array in arrays]).tolist()
        shape = (*first.shape[: self.axis], ends[-1], *first.shape[self.axis + 1 :])
        dtype = first.dtype if all(array.dtype == first.dtype for array in arrays) else FLOAT32
        joined = (empty_map if any(map(_has_channels_last, arrays)) else empty)(shape, dtype)
        for array, part in zip(arrays, np.split(joined, ends[:-1], self.axis), strict=True):
            onednn.copy(array, part)
        return joined, lambda slopes: np.split(slopes, ends[:-1], self.axis)


@dataclass(frozen=True)
class Slice(Operation):
    #: A slice with a positive step for each axis.
    index: tuple[Any, ...]

    def run(self, context: Context, *arrays: np.ndarray) -> Outcome:
        shape = arrays[0].shape
        make = empty_map if _has_channels_last(arrays[0]) else empty

        def backward(slopes: np.ndarray) -> list[np.ndarray]:
            whole = make(shape, slopes.dtype)
            whole[...] = 0
            whole[self.index] = slopes
            return [whole]

        part = arrays[0][self.index]
        copied = make(part.shape, part.dtype)
        copied[...] = part
        return copied, backward


@dataclass(frozen=True)
class Reshape(Operation):
    shape: tuple[int, ...]

    def run(self, context: Context, *arrays: np.ndarray) -> Outcome:
        before = arrays[0].shape
        y = as_rows(arrays[0], arrays[0].dtype).reshape(self.shape)
        return y, lambda slopes: [as_rows(slopes, slopes.dtype).reshape(before)]


@dataclass(frozen=True)
class Transposition(Operation):
    order: tuple[int, ...]

    def run(self, context: Context, *arrays: np.ndarray) -> Outcome:
        return arrays[0].transpose(self.order), lambda slopes: [slopes.transpose(np.argsort(self.order))]


#: Those that work on neighbouring pixels.
ON_WINDOWS = Convolution, Pooling, Resizing
#: Those whose result Paddle gives as a view of its input.
VIEWS = Reshape, Slice, Transposition


def _has_channels_last(x: np.ndarray) -> bool:
    return x.ndim == 4 and x.strides[1] < x.strides[3]
