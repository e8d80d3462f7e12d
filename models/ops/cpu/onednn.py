"""oneDNN's primitives, as functions of NumPy arrays."""

from collections.abc import Callable, Sequence
from ctypes import Array, c_float
from typing import Any, NamedTuple

import numpy as np

from psenet.models.ops.cpu import library
from psenet.models.ops.cpu.library import (
    AVX512,
    BFLOAT16,
    FLOAT32,
    Accumulate,
    Binary,
    Eltwise,
    Handle,
    Layout,
    PostOps,
    Primitive,
    describe,
    dims,
    empty,
    empty_like,
    empty_map,
    expect,
    primitive,
)

ADD, MULTIPLY = 0x1FFF0, 0x1FFF1
MAXIMUM, MEAN, MEAN_WITHOUT_PADDING = 0x1FF, 0x2FF, 0x3FF
TANH, ELU, LINEAR, HARDSIGMOID, SIGMOID, GELU_TANH, SWISH = 0x21, 0x22, 0x26, 0x28, 0x29, 0x2B, 0x2C
RECTIFY, CLIP, GELU, MISH, HARDSWISH = 0x20, 0x2F, 0x31, 0x33, 0x34
RELU = Eltwise(RECTIFY)

#: The forms of those functions whose gradient follows from their result.
_FROM_RESULT = {RECTIFY: 0x100, TANH: 0x101, SIGMOID: 0x104, CLIP: 0x106}
_TRAINING, _INFERENCE, _BACKWARD = 64, 96, 128
_DIRECT, _SOFTMAX = 1, 0x30000
_STORED_STATISTICS, _SCALE_AND_SHIFT, _NORM_RELU = 1, 2 | 4, 8
#: A stack of up to this many products is worked through by a loop.
_FEW = 8
_FEW_THREADS = 4
_CACHED_BYTES = 2**15
#: In bfloat16.
_INFINITY, _MINUS_INFINITY = 0x7F80, 0xFF80

Pair = tuple[int, int]


class _Operands(dict[str, np.ndarray]):
    """Those arrays that are given. Where oneDNN has no bfloat16 kernels, float32 copies stand in for them."""

    def __init__(self, result: str, **arrays: np.ndarray | None) -> None:
        self._result = result
        self._narrow: np.ndarray | None = None
        for name, array in arrays.items():
            if array is None:
                continue
            if array.dtype != BFLOAT16 or library.has(AVX512):
                self[name] = array
            elif name == result:
                self._narrow = array
                self[name] = empty_like(array, FLOAT32)
            else:
                self[name] = copy(array, empty_like(array, FLOAT32))

    def finish(self) -> None:
        if self._narrow is not None:
            copy(self[self._result], self._narrow)

    def run(self, describe: Callable[..., Handle], *settings: Any) -> None:
        primitive(describe, *settings, **self)(**self)
        self.finish()


# Copies and layouts


def copy(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Write `source` into `target`, which may have another type and layout."""
    expect(source.shape, target=target)
    if source.dtype == target.dtype or library.has(AVX512):
        primitive(library.describe_reorder, src=source, dst=target)(src=source, dst=target)
    elif (source.dtype, target.dtype) == (BFLOAT16, FLOAT32):  # here oneDNN would convert one value at a time
        np.left_shift(source, 16, out=target.view(np.uint32), dtype=np.uint32)
    else:
        bits = source.astype(FLOAT32, copy=False).view(np.uint32)
        target[...] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to the nearest, and ties to even
    return target


def as_map(x: np.ndarray, dtype: np.dtype = FLOAT32) -> np.ndarray:
    """(N, C, H, W) with channels last and in `dtype`. It is `x`'s own memory if that is so already."""
    pixels = x.transpose(0, 2, 3, 1)
    if x.dtype != dtype or not pixels.flags.c_contiguous:
        return copy(x, empty_map(x.shape, dtype))
    # An axis of one value may have any stride, and oneDNN tells layouts by their strides.
    return pixels.reshape(-1).reshape(pixels.shape).transpose(0, 3, 1, 2) if 1 in x.shape else x


def as_rows(x: np.ndarray, dtype: np.dtype = FLOAT32) -> np.ndarray:
    """In Paddle's own order."""
    return x if x.dtype == dtype and x.flags.c_contiguous else copy(x, empty(x.shape, dtype))


def as_dense(x: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
    """In either of those two orders."""
    dtype = dtype or x.dtype
    if x.ndim == 4 and x.strides[1] == x.itemsize and not x.flags.c_contiguous:
        return as_map(x, dtype)
    return as_rows(x, dtype)


def arranged_like(x: np.ndarray, dense: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
    dtype = dtype or dense.dtype
    return as_rows(x, dtype) if dense.flags.c_contiguous else as_map(x, dtype)


def _flat(x: np.ndarray) -> np.ndarray:
    """Of a dense array. Any other raises, since the result must be its very memory."""
    ordered = x if x.flags.c_contiguous or x.ndim != 4 else x.transpose(0, 2, 3, 1)
    if not ordered.flags.c_contiguous:
        raise ValueError(f"Expected a dense array, and found the strides {x.strides} for the shape {x.shape}.")
    return ordered.reshape(-1)


# Functions of each value. Their arrays are dense, and all in one order.


def _combine(algorithm: int, post_ops: PostOps, src: Handle, other: Handle, dst: Handle) -> Handle:
    return describe("binary", algorithm, src, other, dst, post_ops=post_ops)


def combine(
    algorithm: int, x: np.ndarray, y: np.ndarray, *, then: Eltwise | None = None, out: np.ndarray | None = None
) -> np.ndarray:
    """`ADD` or `MULTIPLY`. `y` may be in any order, and `out` may be `x`."""
    expect(x.shape, y=y, out=out)
    out = empty_like(x) if out is None else out
    operands = _Operands("dst", src=_flat(x), other=_flat(arranged_like(y, x, y.dtype)), dst=_flat(out))
    operands.run(_combine, algorithm, (then,) if then else ())
    return out


def _activate(function: Eltwise, src: Handle, dst: Handle) -> Handle:
    algorithm, alpha, beta = function
    return describe("eltwise_forward", _TRAINING, algorithm, src, dst, c_float(alpha), c_float(beta))


def activate(function: Eltwise, x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """`out` may be `x`."""
    expect(x.shape, out=out)
    out = empty_like(x) if out is None else out
    if hides_nan(function) and _has_nan(x):
        exact = as_dense(x, FLOAT32)
        return copy(np.where(np.isnan(exact), exact, activate(function, np.nan_to_num(exact))), out)
    _Operands("dst", src=_flat(x), dst=_flat(out)).run(_activate, function)
    return out


def hides_nan(function: Eltwise) -> bool:
    """Whether oneDNN makes a number of it, and Paddle does not. Such a function cannot be a post-op."""
    return function.algorithm in (CLIP, HARDSIGMOID)


def _has_nan(x: np.ndarray) -> bool:
    if x.dtype == FLOAT32:
        return bool(np.isnan(x.max()))
    return bool(x.max() > _MINUS_INFINITY or x.view(np.int16).max() > _INFINITY)


def needs_only_result(function: Eltwise) -> bool:
    """For its gradient. Any other needs its input."""
    return function.algorithm in _FROM_RESULT and function.alpha >= 0


def _activate_backward(function: Eltwise, diff_dst: Handle, diff_src: Handle, **kept: Handle) -> Handle:
    algorithm, alpha, beta = function
    (values,) = kept.values()
    forward = _activate(function, values, values)
    return describe("eltwise_backward", algorithm, diff_src, diff_dst, values, c_float(alpha), c_float(beta), forward)


def activate_backward(function: Eltwise, kept: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """`kept` is the function's result or its input, as `needs_only_result` says. `slopes` may be in any order."""
    expect(kept.shape, slopes=slopes)
    out = empty_like(kept)
    is_leaky = function.algorithm == RECTIFY and function.alpha > 0
    name = "src"
    if needs_only_result(function):
        name = "dst"
        function = function._replace(algorithm=_FROM_RESULT[function.algorithm])
    arrays = {name: _flat(kept), "diff_dst": _flat(arranged_like(slopes, kept)), "diff_src": _flat(out)}
    _Operands("diff_src", **arrays).run(_activate_backward, function)
    if is_leaky and (is_zero := arrays[name] == 0).any():  # Paddle's slope is 1 there
        np.copyto(arrays["diff_src"], arrays["diff_dst"], where=is_zero)
    return out


# Products


def _matmul(post_ops: PostOps, src: Handle, weights: Handle, dst: Handle, bias: Any = None) -> Handle:
    return describe("matmul", src, weights, bias, dst, post_ops=post_ops)


def matmul(
    a: np.ndarray, b: np.ndarray, out: np.ndarray, *, accumulate: bool = False, bias: np.ndarray | None = None
) -> np.ndarray:
    """Write or add `a @ b` to `out`. Each may be a strided view, of a matrix or of a stack of them."""
    if b.shape[-2] != a.shape[-1] or a.shape[:-2] not in ((), b.shape[:-2]):
        raise ValueError(f"Cannot multiply {list(a.shape)} by {list(b.shape)}.")
    expect((*b.shape[:-2], a.shape[-2], b.shape[-1]), out=out)
    expect((1, b.shape[-1]), bias=bias)
    if a.ndim == 2 and out.ndim == 3 and len(out) <= _FEW and _has_rows(a) and _has_rows(b) and _has_rows(out):
        _sgemm(a, b, out, accumulate)
    else:
        a = a if a.ndim == b.ndim else a[np.newaxis]
        operands = _Operands("dst", src=_with_usual_strides(a), weights=_with_usual_strides(b), dst=out, bias=bias)
        operands.run(_matmul, (Accumulate(),) if accumulate else ())
    return out


def _with_usual_strides(x: np.ndarray) -> np.ndarray:
    """An axis of one value may have any stride, and with some of them oneDNN's product silently writes nothing."""
    if 1 not in x.shape:
        return x
    if x.flags.c_contiguous:
        return x.reshape(-1).reshape(x.shape)
    turned = x.swapaxes(-1, -2)
    return _with_usual_strides(turned).swapaxes(-1, -2) if turned.flags.c_contiguous else x


def _has_rows(x: np.ndarray) -> bool:
    return x.dtype == FLOAT32 and x.strides[-1] == 4 and x.strides[-2] >= 4 * x.shape[-1]


def _sgemm(a: np.ndarray, stack: np.ndarray, out: np.ndarray, accumulate: bool) -> None:
    """For a small matrix times long rows this is twice as fast as the primitive, and needs none to be made."""
    sgemm, sizes = library.loaded().c.dnnl_sgemm, (*out.shape[1:], a.shape[1])
    (left, lda), (right, ldb), (result, ldc) = ((x.ctypes.data, x.strides[-2] // 4) for x in (a, stack, out))
    for index in range(len(out)):
        source, target = right + index * stack.strides[0], result + index * out.strides[0]
        library.check(sgemm(b"N", b"N", *sizes, 1, left, lda, source, ldb, accumulate, target, ldc), "sgemm")


# Convolution and pooling


class Window(NamedTuple):
    """A rectangle that slides over a padded map. Each pair is for the height and the width."""

    size: Pair
    stride: Pair = (1, 1)
    before: Pair = (0, 0)
    after: Pair = (0, 0)
    dilation: Pair = (1, 1)

    @staticmethod
    def centred(side: int, stride: int = 1) -> "Window":
        padding = side // 2, side // 2
        return Window((side, side), (stride, stride), padding, padding)

    @property
    def skips(self) -> bool:
        return self.size == (1, 1) and self.stride != (1, 1)

    @property
    def can_miss_the_map(self) -> bool:
        """Whether it may hold padding alone. oneDNN then reads outside the map."""
        axes = zip(self.size, self.dilation, self.before, self.after, strict=True)
        return any(max(before, after) > (side - 1) * gap for side, gap, before, after in axes)

    def shape_after(self, x: Sequence[int], channels: int) -> tuple[int, ...]:
        axes = zip(x[2:], *self, strict=True)
        sides = [(n + before + after - (size - 1) * gap - 1) // step + 1 for n, size, step, before, after, gap in axes]
        return x[0], channels, *sides

    def geometry(self, *, with_size: bool = False) -> list[Array]:
        gaps = [dilation - 1 for dilation in self.dilation]
        pairs = [self.stride, *([self.size] if with_size else []), gaps, self.before, self.after]
        return [dims(*pair) for pair in pairs]


class Filter:
    """A float32 weight (K, C / groups, height, width) and bias (K,). It keeps the weight as last packed."""

    def __init__(self, weight: np.ndarray, bias: np.ndarray | None, window: Window, groups: int = 1) -> None:
        expect(weight.shape[:1], bias=bias)
        expect([*weight.shape[:2], *window.size], weight=weight)
        self.weight = weight
        self.bias = bias
        self.window = window
        self.groups = groups
        self._packed: tuple[Primitive, np.ndarray] | None = None

    def shape_after(self, x: Sequence[int]) -> tuple[int, ...]:
        channels = self.weight.shape[1] * self.groups
        if len(x) != 4 or x[1] != channels:
            raise ValueError(f"Expected maps of shape [N, {channels}, H, W], and found {list(x)}.")
        return self.window.shape_after(x, len(self.weight))

    def followed_by(self, norm: "Norm") -> "Filter":
        """The one filter that does the work of this and of a BatchNorm's stored statistics."""
        norm.vectors(len(self.weight))
        scale = norm.scale / np.sqrt(norm.variance + norm.epsilon)
        shift = -norm.mean if self.bias is None else self.bias - norm.mean
        return Filter(self.weight * scale.reshape(-1, 1, 1, 1), norm.shift + shift * scale, self.window, self.groups)

    def unpack(self) -> None:
        self._packed = None

    def by_group(self, weight: np.ndarray) -> np.ndarray:
        return weight if self.groups == 1 else weight.reshape(self.groups, -1, *weight.shape[1:])

    def layout(self, dtype: np.dtype) -> Layout:
        return Layout(self.by_group(self.weight).shape, dtype, None)

    def packed_for(self, user: Primitive) -> np.ndarray:
        packed = self._packed
        equal = library.loaded().c.dnnl_memory_desc_equal
        if not (packed and (packed[0] is user or equal(packed[0].layout("weights"), user.layout("weights")))):
            packed = user, user.allocate("weights")
            weight = self.by_group(self.weight)
            user.reorder("weights", weight)(src=weight, dst=packed[1])
            self._packed = packed
        return packed[1]


def _convolve(
    window: Window, post_ops: PostOps, src: Handle, weights: Handle, dst: Handle, bias: Any = None, **plus: Handle
) -> Handle:
    operands = src, weights, bias, dst
    return describe(
        "convolution_forward", _INFERENCE, _DIRECT, *operands, *window.geometry(), post_ops=post_ops, **plus
    )


def convolve(
    x: np.ndarray,
    filter: Filter,
    *,
    plus: np.ndarray | None = None,
    then: Eltwise | None = None,
    dtype: np.dtype | None = None,
) -> np.ndarray:
    """The convolution of `x`, the sum with `plus`, and `then` a function. It has the type of `x`, or `dtype`."""
    out = empty_map(filter.shape_after(x.shape), dtype or x.dtype)
    expect(out.shape, plus=plus)
    post_ops = (*(() if plus is None else [Binary(ADD)]), *([then] if then else ()))
    arrays = _Operands("dst", src=x, dst=out, bias=filter.bias, post0=plus)
    forward = primitive(_convolve, filter.window, post_ops, weights=filter.layout(arrays["src"].dtype), **arrays)
    forward(weights=filter.packed_for(forward), **arrays)
    arrays.finish()
    return out


def _convolve_backward(window: Window, diff_src: Handle, weights: Handle, diff_dst: Handle) -> Handle:
    return describe("convolution_backward_data", _DIRECT, diff_src, weights, diff_dst, *window.geometry(), None)


def convolve_backward(shape: Sequence[int], filter: Filter, slopes: np.ndarray) -> np.ndarray:
    """The gradient of an input of `shape`."""
    expect(filter.shape_after(shape), slopes=slopes)
    out = empty_map(shape, slopes.dtype)
    arrays = _Operands("diff_src", diff_src=out, diff_dst=slopes)
    backward = primitive(_convolve_backward, filter.window, weights=filter.layout(arrays["diff_dst"].dtype), **arrays)
    backward(weights=filter.packed_for(backward), **arrays)
    arrays.finish()
    return out


def _weight_gradient(window: Window, src: Handle, diff_weights: Handle, diff_dst: Handle) -> Handle:
    operands = src, diff_weights, None, diff_dst
    return describe("convolution_backward_weights", _DIRECT, *operands, *window.geometry(), None)


def weight_gradient(x: np.ndarray, filter: Filter, slopes: np.ndarray) -> np.ndarray:
    """In float32, whatever the type of the maps."""
    expect(filter.shape_after(x.shape), slopes=slopes)
    out = empty(filter.weight.shape)
    arrays = _Operands("", src=x, diff_dst=slopes)
    backward = primitive(_weight_gradient, filter.window, diff_weights=filter.layout(FLOAT32), **arrays)
    packed = backward.allocate("diff_weights")
    backward(diff_weights=packed, **arrays)
    grouped = filter.by_group(out)
    backward.reorder("diff_weights", grouped)(src=packed, dst=grouped)
    return out


def _pool(algorithm: int, window: Window, training: bool, src: Handle, dst: Handle) -> Handle:
    mode = _TRAINING if training else _INFERENCE
    return describe("pooling_forward", mode, algorithm, src, dst, *window.geometry(with_size=True))


def pool(algorithm: int, x: np.ndarray, window: Window, training: bool) -> tuple[np.ndarray, np.ndarray]:
    """The result, and in training where each maximum came from."""
    out = empty_map(window.shape_after(x.shape, x.shape[1]), x.dtype)
    arrays = _Operands("dst", src=x, dst=out)
    forward = primitive(_pool, algorithm, window, training, **arrays)
    places = forward.allocate("workspace")
    forward(**arrays, **({"workspace": places} if places.size else {}))
    arrays.finish()
    return out, places


def _pool_backward(algorithm: int, window: Window, diff_src: Handle, diff_dst: Handle) -> Handle:
    forward = _pool(algorithm, window, True, diff_src, diff_dst)
    return describe("pooling_backward", algorithm, diff_src, diff_dst, *window.geometry(with_size=True), forward)


def pool_backward(
    algorithm: int, shape: Sequence[int], window: Window, places: np.ndarray, slopes: np.ndarray
) -> np.ndarray:
    expect(window.shape_after(shape, shape[1]), slopes=slopes)
    out = empty_map(shape, slopes.dtype)
    arrays = _Operands("diff_src", diff_src=out, diff_dst=slopes)
    workspace = {"workspace": places} if algorithm == MAXIMUM else {}
    primitive(_pool_backward, algorithm, window, **arrays)(**workspace, **arrays)
    arrays.finish()
    return out


# Normalisation


class Norm(NamedTuple):
    """The arrays are float32 (C,). Unless the statistics are `stored` ones, `normalise` writes the batch's there."""

    scale: np.ndarray
    shift: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    epsilon: float
    stored: bool
    relu: bool

    def settings(self) -> tuple[float, int]:
        return self.epsilon, _SCALE_AND_SHIFT | _STORED_STATISTICS * self.stored | _NORM_RELU * self.relu

    def vectors(self, channels: int) -> dict[str, np.ndarray]:
        return _vectors(channels, scale=self.scale, shift=self.shift, mean=self.mean, variance=self.variance)


def _vectors(length: int, **vectors: np.ndarray) -> dict[str, np.ndarray]:
    for name, vector in vectors.items():
        if (vector.shape, vector.dtype) != ((length,), FLOAT32) or not vector.flags.c_contiguous:
            raise ValueError(f"Expected a float32 {name} of shape [{length}], and found {list(vector.shape)}.")
    return vectors


def _by_rows(x: np.ndarray) -> np.ndarray:
    """Each row as an image of its own. BatchNorm goes through an image once for every 8 channels."""
    pixels = x.transpose(0, 2, 3, 1)
    if x[0].nbytes <= _CACHED_BYTES or not pixels.flags.c_contiguous:
        return x
    return pixels.reshape(-1, 1, *pixels.shape[2:]).transpose(0, 3, 1, 2)


def _normalise(epsilon: float, flags: int, src: Handle, dst: Handle) -> Handle:
    return describe("batch_normalization_forward", _TRAINING, src, dst, c_float(epsilon), flags)


def normalise(x: np.ndarray, norm: Norm) -> tuple[np.ndarray, np.ndarray]:
    """BatchNorm's result, and which of its values a ReLU let pass."""
    out = empty_map(x.shape, x.dtype)
    vectors = norm.vectors(x.shape[1])
    arrays = _Operands("dst", src=_by_rows(x), dst=_by_rows(out))
    threads = library.loaded().threads()
    # Threads that take statistics together spin while they wait, which is ruinous once another program has a core.
    with library.on_threads(threads if norm.stored or threads > _FEW_THREADS else 1):
        forward = primitive(_normalise, *norm.settings(), **arrays)
        passed = forward.allocate("workspace")
        forward(**arrays, **vectors, **({"workspace": passed} if norm.relu else {}))
    arrays.finish()
    return out, passed


def _normalise_backward(epsilon: float, flags: int, src: Handle, diff_dst: Handle, diff_src: Handle) -> Handle:
    forward = _normalise(epsilon, flags, src, src)
    operands = diff_src, diff_dst, src
    return describe("batch_normalization_backward", _BACKWARD, *operands, c_float(epsilon), flags, forward)


def normalise_backward(
    x: np.ndarray, norm: Norm, passed: np.ndarray, slopes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The gradients of `x`, of the scale and of the shift."""
    expect(x.shape, slopes=slopes)
    out = empty_map(x.shape, x.dtype)
    of_scale = empty(x.shape[1:2])
    of_shift = empty(x.shape[1:2])
    others = norm.vectors(x.shape[1]) | ({"workspace": passed} if norm.relu else {})
    del others["shift"]
    arrays = _Operands("diff_src", src=_by_rows(x), diff_dst=_by_rows(slopes), diff_src=_by_rows(out))
    primitive(_normalise_backward, *norm.settings(), **arrays)(
        **arrays, **others, diff_scale=of_scale, diff_shift=of_shift
    )
    arrays.finish()
    return out, of_scale, of_shift


def _normalise_rows(epsilon: float, src: Handle, dst: Handle, mean: Handle) -> Handle:
    return describe("layer_normalization_forward", _TRAINING, src, dst, mean, c_float(epsilon), _SCALE_AND_SHIFT)


def normalise_rows(
    x: np.ndarray, scale: np.ndarray, shift: np.ndarray, epsilon: float
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """LayerNorm of a float32 matrix, and the statistics of its rows."""
    out = empty(x.shape)
    statistics = {"mean": empty(x.shape[:1]), "variance": empty(x.shape[:1])}
    forward = primitive(_normalise_rows, epsilon, src=x, dst=out, mean=statistics["mean"])
    forward(src=x, dst=out, **statistics, **_vectors(x.shape[1], scale=scale, shift=shift))
    return out, statistics


def _normalise_rows_backward(epsilon: float, src: Handle, diff_dst: Handle, diff_src: Handle, mean: Handle) -> Handle:
    forward = _normalise_rows(epsilon, src, src, mean)
    operands = diff_src, diff_dst, src, mean
    return describe("layer_normalization_backward", _BACKWARD, *operands, c_float(epsilon), _SCALE_AND_SHIFT, forward)


def normalise_rows_backward(
    x: np.ndarray, scale: np.ndarray, statistics: dict[str, np.ndarray], epsilon: float, slopes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The gradients of `x`, of the scale and of the shift."""
    expect(x.shape, slopes=slopes)
    arrays = {"src": x, "diff_dst": slopes, "diff_src": empty(x.shape), "mean": statistics["mean"]}
    gradients = {"diff_scale": empty(x.shape[1:]), "diff_shift": empty(x.shape[1:])}
    others = _vectors(len(x), **statistics) | _vectors(x.shape[1], scale=scale, shift=scale)  # it never reads the shift
    primitive(_normalise_rows_backward, epsilon, **arrays)(**arrays | others, **gradients)
    return arrays["diff_src"], gradients["diff_scale"], gradients["diff_shift"]


def _softmax(src: Handle, dst: Handle) -> Handle:
    return describe("softmax_forward", _TRAINING, _SOFTMAX, src, dst, 1)


def softmax(x: np.ndarray) -> np.ndarray:
    """Of the rows of a float32 matrix."""
    out = empty(x.shape)
    _Operands("dst", src=x, dst=out).run(_softmax)
    return out
