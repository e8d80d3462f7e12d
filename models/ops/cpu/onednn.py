"""The oneDNN library in Paddle's wheel, called through its C API on NumPy arrays.

A primitive is described by the shapes, types and strides of the very arrays that it then runs on, so it cannot reach
outside them. Maps are (N, C, H, W) views of channels-last memory. The constants are those of `dnnl_types.h`, which
hold for every version 3.
"""

import contextlib
import ctypes
import math
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_char, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache, lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import paddle

#: NumPy has no bfloat16, so its bits lie in uint16, as they do in Paddle's arrays.
FLOAT32, BFLOAT16, _BYTE = np.dtype(np.float32), np.dtype(np.uint16), np.dtype(np.uint8)
#: How many primitives are kept. A step of ResNet-50 takes under 400.
CAPACITY = 1024

_TYPES = {BFLOAT16: 2, FLOAT32: 3}
_ARGUMENTS = {
    "src": 1,
    "other": 2,
    "dst": 17,
    "weights": 33,
    "bias": 41,
    "mean": 49,
    "variance": 50,
    "scale": 51,
    "shift": 52,
    "workspace": 64,
    "scratchpad": 80,
    "diff_src": 129,
    "diff_dst": 145,
    "diff_weights": 161,
    "diff_bias": 169,
    "diff_scale": 255,
    "diff_shift": 256,
    "plus": 32768 | 2,  # the second operand of the first post-op
}
_TRAINING, _INFERENCE, _BACKWARD = 64, 96, 128
_DIRECT, _RELU, _RELU_FROM_RESULT, _MAX, _ADD = 1, 0x20, 0x100, 0x1FF, 0x1FFF0
_STORED_STATISTICS, _SCALE_AND_SHIFT, _NORM_RELU = 1, 2 | 4, 8
_CPU, _IN_ORDER, _ANY_LAYOUT, _OWN_SCRATCHPAD, _QUERY_ARGUMENT, _OUT_OF_MEMORY = 1, 1, 1, 1, 255, 1
#: Instruction sets, as bit masks. The first can emulate bfloat16, and the second has it.
_AVX512, _AVX512_BFLOAT16 = 0x27, 0xE7
#: In bytes. Sums may round by the address of their data, so a chance address would give a chance result.
_ALIGNMENT = 64
#: A stack of up to this many products is worked through by a loop.
_FEW = 8


class _Library:
    def __init__(self, path: Path) -> None:
        self.c = ctypes.CDLL(str(path))
        self.c.dnnl_version.restype = ctypes.POINTER(c_int)
        self.version = tuple(self.c.dnnl_version()[:3])
        if self.version[0] != 3:
            raise OSError(f"{path} is version {self.version[0]}")
        self.c.dnnl_primitive_desc_query_md.restype = c_void_p
        self.c.dnnl_memory_desc_get_size.restype = c_size_t
        matrix = c_void_p, c_int64
        self.c.dnnl_sgemm.argtypes = *[c_char] * 2, *[c_int64] * 3, c_float, *matrix * 2, c_float, *matrix
        self.engine = c_void_p()
        _check(self.c.dnnl_engine_create(byref(self.engine), _CPU, c_size_t(0)), "engine")
        # The wheel brings two OpenMP runtimes. Asking Paddle's module finds the one that oneDNN was bound to.
        self.threads = ctypes.CDLL(paddle.base.libpaddle.__file__).omp_get_max_threads


@cache
def _load() -> _Library | None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            return _Library(Path(paddle.__file__).with_name("libs") / "libdnnl.so.3")
    return None


def _library() -> _Library:
    library = _load()
    assert library, "only a tuned layer gets here, and none is tuned without the library"
    return library


def version() -> str | None:
    """None where this Paddle has no oneDNN that can be called."""
    library = _load()
    return ".".join(map(str, library.version)) if library else None


def has_bfloat16_instructions() -> bool:
    return _has(_AVX512_BFLOAT16)


@cache
def _has(instructions: int) -> bool:
    return bool(_library().c.dnnl_get_effective_cpu_isa() & instructions == instructions)


def empty(shape: Sequence[int], dtype: np.dtype = FLOAT32) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, _BYTE)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def empty_map(shape: Sequence[int], dtype: np.dtype = FLOAT32) -> np.ndarray:
    batch, channels, height, width = shape
    return empty((batch, height, width, channels), dtype).transpose(0, 3, 1, 2)


def array_at(address: int, shape: Sequence[int], owner: object) -> np.ndarray:
    """A view of contiguous float32 memory, which keeps its `owner` alive."""
    interface = {"version": 3, "data": (address, False), "shape": tuple(shape), "typestr": FLOAT32.str}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def _empty_like(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return empty(array.shape, dtype) if array.flags.c_contiguous else empty_map(array.shape, dtype)


# Descriptors and primitives


def _check(status: int, what: str) -> None:
    if status:
        raise (MemoryError if status == _OUT_OF_MEMORY else RuntimeError)(f"oneDNN: {what} gave status {status}")


class _Handle(c_void_p):
    """An object of the library's, which lives as long as this does."""


def _create(kind: str, function: str, *arguments: Any) -> _Handle:
    c, handle = _library().c, _Handle()
    _check(getattr(c, f"dnnl_{function}")(byref(handle), *arguments), function)
    weakref.finalize(handle, getattr(c, f"dnnl_{kind}_destroy"), c_void_p(handle.value)).atexit = False
    return handle


def _dims(*values: int) -> ctypes.Array:
    return (c_int64 * 12)(*values)


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    #: In bytes. None lets the primitive choose.
    strides: tuple[int, ...] | None

    def describe(self) -> _Handle:
        if self.dtype not in _TYPES or min(self.shape) < 1 or min(self.strides or [0]) < 0:
            raise ValueError(f"Expected float32 or bfloat16 values in rising order, and found {self}.")
        start = len(self.shape), _dims(*self.shape), _TYPES[self.dtype]
        if self.strides is None:
            return _create("memory_desc", "memory_desc_create_with_tag", *start, _ANY_LAYOUT)
        strides = _dims(*(stride // self.dtype.itemsize for stride in self.strides))
        return _create("memory_desc", "memory_desc_create_with_strides", *start, strides)


class _Argument(ctypes.Structure):
    _fields_ = (("name", c_int), ("memory", c_void_p))


class _Primitive:
    """Holds no data, so threads may share it."""

    def __init__(self, descriptor: _Handle) -> None:
        self.descriptor, self._handle = descriptor, _create("primitive", "primitive_create", descriptor)
        c = _library().c
        self.layouts = {
            name: c_void_p(c.dnnl_primitive_desc_query_md(descriptor, _QUERY_ARGUMENT, number))
            for name, number in _ARGUMENTS.items()
        }
        self.sizes = {name: c.dnnl_memory_desc_get_size(layout) for name, layout in self.layouts.items()}
        self._reorders: dict[tuple[str, _Layout], _Primitive] = {}

    def allocate(self, name: str) -> np.ndarray:
        """Room for an argument whose layout the primitive chose."""
        return empty([self.sizes[name]], _BYTE)

    def reorder(self, name: str, plain: np.ndarray) -> "_Primitive":
        """The one that packs `weights` from an array like `plain`, or unpacks `diff_weights` into it."""
        key = name, _Layout(plain.shape, plain.dtype, plain.strides)
        if key not in self._reorders:
            ends = key[1].describe(), self.layouts[name]
            self._reorders[key] = _Primitive(_reorder(*(ends if name == "weights" else ends[::-1])))
        return self._reorders[key]

    def __call__(self, **arrays: np.ndarray) -> None:
        c, engine = _library().c, _library().engine
        if self.sizes["scratchpad"]:
            arrays["scratchpad"] = self.allocate("scratchpad")
        arguments, memory, stream = (_Argument * len(arrays))(), c_void_p(), c_void_p()
        try:
            for argument, (name, array) in zip(arguments, arrays.items(), strict=True):
                if array.dtype == _BYTE and array.size != self.sizes[name]:
                    raise ValueError(f"Expected {self.sizes[name]} bytes of {name}, and found {array.size}.")
                _check(
                    c.dnnl_memory_create(byref(memory), self.layouts[name], engine, c_void_p(array.ctypes.data)), name
                )
                argument.name, argument.memory = _ARGUMENTS[name], memory
            _check(c.dnnl_stream_create(byref(stream), engine, _IN_ORDER), "stream")
            _check(c.dnnl_primitive_execute(self._handle, stream, len(arrays), arguments), "a primitive")
            _check(c.dnnl_stream_wait(stream), "stream")
        finally:
            c.dnnl_stream_destroy(stream)
            for argument in arguments:
                c.dnnl_memory_destroy(c_void_p(argument.memory))


def _describe(
    kind: str, *arguments: Any, plus: _Handle | None = None, accumulate: bool = False, relu: bool = False
) -> _Handle:
    """A primitive's descriptor. The keywords are post-ops, which it applies to each result before storing it."""
    attributes = _attributes(plus, accumulate, relu)
    return _create("primitive_desc", f"{kind}_primitive_desc_create", _library().engine, *arguments, attributes)


def _attributes(plus: _Handle | None = None, accumulate: bool = False, relu: bool = False) -> _Handle:
    c = _library().c
    attributes, steps = _create("primitive_attr", "primitive_attr_create"), _create("post_ops", "post_ops_create")
    if plus:
        _check(c.dnnl_post_ops_append_binary(steps, _ADD, plus), "plus")
    if accumulate:
        _check(c.dnnl_post_ops_append_sum(steps, c_float(1), 0, 0), "sum")
    if relu:
        _check(c.dnnl_post_ops_append_eltwise(steps, _RELU, c_float(0), c_float(0)), "relu")
    _check(c.dnnl_primitive_attr_set_post_ops(attributes, steps), "post-ops")
    _check(c.dnnl_primitive_attr_set_scratchpad_mode(attributes, _OWN_SCRATCHPAD), "scratchpad")
    return attributes


def _primitive(describe: Callable[..., _Handle], *settings: Any, **arrays: np.ndarray | _Layout) -> _Primitive:
    layouts = tuple((name, array.shape, array.dtype, array.strides) for name, array in arrays.items())
    return _cached(describe, settings, layouts, _library().threads())


@lru_cache(maxsize=CAPACITY)
def _cached(describe: Callable[..., _Handle], settings: tuple, layouts: tuple, threads: int) -> _Primitive:
    """`threads` is part of the key, since a primitive shares out its work when it is made."""
    return _Primitive(describe(*settings, **{name: _Layout(*layout).describe() for name, *layout in layouts}))


@contextlib.contextmanager
def _operands(results: Sequence[str], **arrays: np.ndarray | None) -> Iterator[dict[str, np.ndarray]]:
    """Those arrays that are given. Where oneDNN has no bfloat16 kernels, float32 copies stand in for them."""
    given = {name: array for name, array in arrays.items() if array is not None}
    narrow = [name for name, array in given.items() if array.dtype == BFLOAT16 and not _has(_AVX512)]
    wide = {name: _empty_like(given[name], FLOAT32) if name in results else as_map(given[name]) for name in narrow}
    yield given | wide
    for name in wide.keys() & results:
        copy(wide[name], given[name])


def _expect(shape: Sequence[int], **arrays: np.ndarray | None) -> None:
    for name, array in arrays.items():
        if array is not None and array.shape != tuple(shape):
            raise ValueError(f"Expected {name} of shape {list(shape)}, and found {list(array.shape)}.")


# Copies, sums and products


def _reorder(src: c_void_p, dst: c_void_p) -> _Handle:
    engine = _library().engine
    return _create("primitive_desc", "reorder_primitive_desc_create", src, engine, dst, engine, _attributes())


def copy(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Write `source` into `target`, which may have another type and layout."""
    _expect(source.shape, target=target)
    if source.dtype == target.dtype or _has(_AVX512):
        _primitive(_reorder, src=source, dst=target)(src=source, dst=target)
    elif (source.dtype, target.dtype) == (BFLOAT16, FLOAT32):  # here oneDNN would convert one value at a time
        np.left_shift(source, 16, out=target.view(np.uint32), dtype=np.uint32)
    else:
        bits = source.astype(FLOAT32, copy=False).view(np.uint32)
        target[...] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16  # to the nearest, and ties to even
    return target


def as_map(x: np.ndarray, dtype: np.dtype = FLOAT32) -> np.ndarray:
    """(N, C, H, W) with channels last and in `dtype`. It is `x` itself if that is so already."""
    ready = x.dtype == dtype and x.transpose(0, 2, 3, 1).flags.c_contiguous
    return x if ready else copy(x, empty_map(x.shape, dtype))


def _add(relu: bool, src: _Handle, other: _Handle, dst: _Handle) -> _Handle:
    return _describe("binary", _ADD, src, other, dst, relu=relu)


def add(x: np.ndarray, y: np.ndarray, *, relu: bool = False, out: np.ndarray | None = None) -> np.ndarray:
    """`out` may be `x`."""
    _expect(x.shape, y=y, out=out)
    out = _empty_like(x, x.dtype) if out is None else out
    with _operands(["dst"], src=x, other=y, dst=out) as arrays:
        _primitive(_add, relu, **arrays)(**arrays)
    return out


def _relu(src: _Handle, dst: _Handle) -> _Handle:
    return _describe("eltwise_forward", _TRAINING, _RELU_FROM_RESULT, src, dst, c_float(0), c_float(0))


def relu(x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """`out` may be `x`."""
    _expect(x.shape, out=out)
    out = _empty_like(x, x.dtype) if out is None else out
    with _operands(["dst"], src=x, dst=out) as arrays:
        _primitive(_relu, **arrays)(**arrays)
    return out


def _relu_backward(dst: _Handle, diff_dst: _Handle, diff_src: _Handle) -> _Handle:
    zero = c_float(0)
    return _describe("eltwise_backward", _RELU_FROM_RESULT, diff_src, diff_dst, dst, zero, zero, _relu(dst, dst))


def relu_backward(result: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    _expect(result.shape, slopes=slopes)
    out = _empty_like(slopes, slopes.dtype)
    with _operands(["diff_src"], dst=result, diff_dst=slopes, diff_src=out) as arrays:
        _primitive(_relu_backward, **arrays)(**arrays)
    return out


def _matmul(accumulate: bool, src: _Handle, weights: _Handle, dst: _Handle) -> _Handle:
    return _describe("matmul", src, weights, None, dst, accumulate=accumulate)


def matmul(a: np.ndarray, b: np.ndarray, out: np.ndarray, *, accumulate: bool = False) -> np.ndarray:
    """Write or add float32 `a @ b` to `out`. Each may be a strided view, of a matrix or of a stack of them."""
    if b.shape[-2] != a.shape[-1] or a.shape[:-2] not in ((), b.shape[:-2]):
        raise ValueError(f"Cannot multiply {list(a.shape)} by {list(b.shape)}.")
    _expect((*b.shape[:-2], a.shape[-2], b.shape[-1]), out=out)
    if a.ndim == 2 and out.ndim == 3 and len(out) <= _FEW and _has_rows(a) and _has_rows(b) and _has_rows(out):
        _sgemm(a, b, out, accumulate)
    else:
        a = a if a.ndim == b.ndim else a[np.newaxis]
        _primitive(_matmul, accumulate, src=a, weights=b, dst=out)(src=a, weights=b, dst=out)
    return out


def _has_rows(x: np.ndarray) -> bool:
    return x.dtype == FLOAT32 and x.strides[-1] == 4 and x.strides[-2] >= 4 * x.shape[-1]


def _sgemm(a: np.ndarray, stack: np.ndarray, out: np.ndarray, accumulate: bool) -> None:
    """For a small matrix times long rows this is twice as fast as the primitive, and needs none to be made."""
    sgemm, sizes = _library().c.dnnl_sgemm, (*out.shape[1:], a.shape[1])
    (left, lda), (right, ldb), (result, ldc) = ((x.ctypes.data, x.strides[-2] // 4) for x in (a, stack, out))
    for index in range(len(out)):
        source, target = right + index * stack.strides[0], result + index * out.strides[0]
        _check(sgemm(b"N", b"N", *sizes, 1, left, lda, source, ldb, accumulate, target, ldc), "sgemm")


# Convolution and pooling


class Window(NamedTuple):
    """A square that slides over a map, which is padded by half its side."""

    side: int
    stride: int

    def shape_after(self, x: Sequence[int], channels: int) -> tuple[int, ...]:
        return x[0], channels, *((size + self.side // 2 * 2 - self.side) // self.stride + 1 for size in x[2:])

    def geometry(self, *, with_side: bool = False) -> list[ctypes.Array]:
        values = self.stride, *[self.side] * with_side, 0, self.side // 2, self.side // 2  # 0 is the dilation
        return [_dims(value, value) for value in values]


class Filter:
    """A convolution's float32 weight (K, C, side, side) and bias (K,). It keeps the weight as last packed."""

    def __init__(self, weight: np.ndarray, bias: np.ndarray | None = None, stride: int = 1) -> None:
        _expect(weight.shape[:1], bias=bias)
        _expect([*weight.shape[:3], weight.shape[2]], weight=weight)
        self.weight, self.bias, self.window = weight, bias, Window(weight.shape[2], stride)
        self._packed: tuple[_Primitive, np.ndarray] | None = None

    def shape_after(self, x: Sequence[int]) -> tuple[int, ...]:
        if len(x) != 4 or x[1] != self.weight.shape[1]:
            raise ValueError(f"Expected maps of shape [N, {self.weight.shape[1]}, H, W], and found {list(x)}.")
        return self.window.shape_after(x, len(self.weight))

    def followed_by(self, norm: "Norm") -> "Filter":
        """The one filter that does the work of this and of a BatchNorm's stored statistics."""
        norm.vectors(len(self.weight))
        scale = norm.scale / np.sqrt(norm.variance + norm.epsilon)
        shift = -norm.mean if self.bias is None else self.bias - norm.mean
        return Filter(self.weight * scale.reshape(-1, 1, 1, 1), norm.shift + shift * scale, self.window.stride)

    def unpack(self) -> None:
        self._packed = None

    def layout(self, dtype: np.dtype) -> _Layout:
        return _Layout(self.weight.shape, dtype, None)

    def packed_for(self, primitive: _Primitive) -> np.ndarray:
        packed, equal = self._packed, _library().c.dnnl_memory_desc_equal
        if not (packed and equal(packed[0].layouts["weights"], primitive.layouts["weights"])):
            packed = primitive, primitive.allocate("weights")
            primitive.reorder("weights", self.weight)(src=self.weight, dst=packed[1])
            self._packed = packed
        return packed[1]


def _convolve(
    window: Window, relu: bool, src: _Handle, weights: _Handle, dst: _Handle, bias: Any = None, plus: Any = None
) -> _Handle:
    operands = src, weights, bias, dst
    return _describe("convolution_forward", _INFERENCE, _DIRECT, *operands, *window.geometry(), plus=plus, relu=relu)


def convolve(
    x: np.ndarray, filter: Filter, *, plus: np.ndarray | None = None, relu: bool = False, dtype: np.dtype | None = None
) -> np.ndarray:
    """The convolution of `x`, then the sum with `plus`, then ReLU. The result has the type of `x`, or `dtype`."""
    out = empty_map(filter.shape_after(x.shape), dtype or x.dtype)
    _expect(out.shape, plus=plus)
    with _operands(["dst"], src=x, dst=out, bias=filter.bias, plus=plus) as arrays:
        primitive = _primitive(_convolve, filter.window, relu, weights=filter.layout(arrays["src"].dtype), **arrays)
        primitive(weights=filter.packed_for(primitive), **arrays)
    return out


def _convolve_backward(window: Window, diff_src: _Handle, weights: _Handle, diff_dst: _Handle) -> _Handle:
    return _describe("convolution_backward_data", _DIRECT, diff_src, weights, diff_dst, *window.geometry(), None)


def convolve_backward(shape: Sequence[int], filter: Filter, slopes: np.ndarray) -> np.ndarray:
    """The gradient of an input of `shape`."""
    _expect(filter.shape_after(shape), slopes=slopes)
    out = empty_map(shape, slopes.dtype)
    with _operands(["diff_src"], diff_src=out, diff_dst=slopes) as arrays:
        weights = filter.layout(arrays["diff_dst"].dtype)
        primitive = _primitive(_convolve_backward, filter.window, weights=weights, **arrays)
        primitive(weights=filter.packed_for(primitive), **arrays)
    return out


def _weight_gradient(window: Window, src: _Handle, diff_weights: _Handle, diff_dst: _Handle) -> _Handle:
    operands = src, diff_weights, None, diff_dst
    return _describe("convolution_backward_weights", _DIRECT, *operands, *window.geometry(), None)


def weight_gradient(x: np.ndarray, filter: Filter, slopes: np.ndarray) -> np.ndarray:
    """In float32, whatever the type of the maps."""
    _expect(filter.shape_after(x.shape), slopes=slopes)
    out = empty(filter.weight.shape)
    with _operands([], src=x, diff_dst=slopes) as arrays:
        primitive = _primitive(_weight_gradient, filter.window, diff_weights=filter.layout(FLOAT32), **arrays)
        primitive(diff_weights=(packed := primitive.allocate("diff_weights")), **arrays)
    primitive.reorder("diff_weights", out)(src=packed, dst=out)
    return out


def _max_pool(window: Window, training: bool, src: _Handle, dst: _Handle) -> _Handle:
    mode = _TRAINING if training else _INFERENCE
    return _describe("pooling_forward", mode, _MAX, src, dst, *window.geometry(with_side=True))


def max_pool(x: np.ndarray, window: Window, training: bool) -> tuple[np.ndarray, np.ndarray]:
    """The maxima, and in training where each came from."""
    out = empty_map(window.shape_after(x.shape, x.shape[1]), x.dtype)
    with _operands(["dst"], src=x, dst=out) as arrays:
        primitive = _primitive(_max_pool, window, training, **arrays)
        places = primitive.allocate("workspace")
        primitive(**arrays, **({"workspace": places} if training else {}))
    return out, places


def _max_pool_backward(window: Window, diff_src: _Handle, diff_dst: _Handle) -> _Handle:
    forward = _max_pool(window, True, diff_src, diff_dst)
    return _describe("pooling_backward", _MAX, diff_src, diff_dst, *window.geometry(with_side=True), forward)


def max_pool_backward(shape: Sequence[int], window: Window, places: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    _expect(window.shape_after(shape, shape[1]), slopes=slopes)
    out = empty_map(shape, slopes.dtype)
    with _operands(["diff_src"], diff_src=out, diff_dst=slopes) as arrays:
        _primitive(_max_pool_backward, window, **arrays)(workspace=places, **arrays)
    return out


# BatchNorm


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
        vectors = {"scale": self.scale, "shift": self.shift, "mean": self.mean, "variance": self.variance}
        for name, vector in vectors.items():
            if (vector.shape, vector.dtype) != ((channels,), FLOAT32) or not vector.flags.c_contiguous:
                raise ValueError(f"Expected a float32 {name} of shape [{channels}], and found {list(vector.shape)}.")
        return vectors


def _normalise(epsilon: float, flags: int, src: _Handle, dst: _Handle) -> _Handle:
    return _describe("batch_normalization_forward", _TRAINING, src, dst, c_float(epsilon), flags)


def normalise(x: np.ndarray, norm: Norm) -> tuple[np.ndarray, np.ndarray]:
    """The result, and which of its values a ReLU let pass."""
    out, vectors = empty_map(x.shape, x.dtype), norm.vectors(x.shape[1])
    with _operands(["dst"], src=x, dst=out) as arrays:
        primitive = _primitive(_normalise, *norm.settings(), **arrays)
        passed = primitive.allocate("workspace")
        primitive(**arrays, **vectors, **({"workspace": passed} if norm.relu else {}))
    return out, passed


def _normalise_backward(epsilon: float, flags: int, src: _Handle, diff_dst: _Handle, diff_src: _Handle) -> _Handle:
    forward = _normalise(epsilon, flags, src, src)
    operands = diff_src, diff_dst, src
    return _describe("batch_normalization_backward", _BACKWARD, *operands, c_float(epsilon), flags, forward)


def normalise_backward(
    x: np.ndarray, norm: Norm, passed: np.ndarray, slopes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The gradients of `x`, of the scale and of the shift."""
    _expect(x.shape, slopes=slopes)
    out, of_scale, of_shift = empty_map(x.shape, x.dtype), empty(x.shape[1:2]), empty(x.shape[1:2])
    others = norm.vectors(x.shape[1]) | ({"workspace": passed} if norm.relu else {})
    del others["shift"]
    with _operands(["diff_src"], src=x, diff_dst=slopes, diff_src=out) as arrays:
        primitive = _primitive(_normalise_backward, *norm.settings(), **arrays)
        primitive(**arrays, **others, diff_scale=of_scale, diff_shift=of_shift)
    return out, of_scale, of_shift
