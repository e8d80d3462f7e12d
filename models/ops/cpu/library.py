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
FLOAT32, BFLOAT16, BYTE = np.dtype(np.float32), np.dtype(np.uint16), np.dtype(np.uint8)
#: How many primitives are kept. A step of DenseNet-121 takes about 600.
CAPACITY = 2048
#: Instruction sets, as bit masks. The first can emulate bfloat16, and the second has it.
AVX512, AVX512_BFLOAT16 = 0x27, 0xE7

_TYPES = {BFLOAT16: 2, FLOAT32: 3}
_MOST_POST_OPS = 8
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
    **{f"post{number}": 32768 * (number + 1) | 2 for number in range(_MOST_POST_OPS)},
}
_CPU, _IN_ORDER, _ANY_LAYOUT, _OWN_SCRATCHPAD = 1, 1, 1, 1
_QUERY_ARGUMENT = 255
_OUT_OF_MEMORY = 1
#: In bytes. Sums may round by the address of their data, so a chance address would give a chance result.
_ALIGNMENT = 64


class Library:
    def __init__(self, path: Path) -> None:
        self.c = c = ctypes.CDLL(str(path))
        c.dnnl_version.restype = ctypes.POINTER(c_int)
        self.version = tuple(c.dnnl_version()[:3])
        if self.version[0] != 3:
            raise OSError(f"{path} is version {self.version[0]}")
        c.dnnl_primitive_desc_query_md.restype = c_void_p
        c.dnnl_memory_desc_get_size.restype = c_size_t
        matrix = c_void_p, c_int64
        c.dnnl_sgemm.argtypes = *[c_char] * 2, *[c_int64] * 3, c_float, *matrix * 2, c_float, *matrix
        #: It is over so soon that letting go of the GIL would cost more.
        self.point_at = ctypes.PyDLL(str(path)).dnnl_memory_set_data_handle
        self.point_at.argtypes = c_void_p, c_void_p
        self.engine = c_void_p()
        check(c.dnnl_engine_create(byref(self.engine), _CPU, c_size_t(0)), "engine")
        # The wheel brings two OpenMP runtimes. Asking Paddle's module finds the one that oneDNN was bound to.
        openmp = ctypes.PyDLL(paddle.base.libpaddle.__file__)
        self.threads = openmp.omp_get_max_threads
        self.set_threads = openmp.omp_set_num_threads


@cache
def _load() -> Library | None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError, AttributeError):
            return Library(Path(paddle.__file__).with_name("libs") / "libdnnl.so.3")
    return None


def loaded() -> Library:
    library = _load()
    assert library, "only a tuned layer gets here, and none is tuned without the library"
    return library


def version() -> str | None:
    """None where this Paddle has no oneDNN that can be called."""
    library = _load()
    return ".".join(map(str, library.version)) if library else None


@cache
def has(instructions: int) -> bool:
    return bool(loaded().c.dnnl_get_effective_cpu_isa() & instructions == instructions)


@contextlib.contextmanager
def on_threads(count: int) -> Iterator[None]:
    """For the primitives that this thread makes and runs meanwhile."""
    library = loaded()
    before = library.threads()
    library.set_threads(count)
    try:
        yield
    finally:
        library.set_threads(before)


# Memory


def empty(shape: Sequence[int], dtype: np.dtype = FLOAT32) -> np.ndarray:
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, BYTE)
    return np.ndarray(shape, dtype, memory, -ctypes.addressof(c_char.from_buffer(memory.data)) % _ALIGNMENT)


def is_from_empty(array: np.ndarray) -> bool:
    """Whether it fills memory that `empty` has given."""
    memory = array.base
    return isinstance(memory, np.ndarray) and memory.dtype == BYTE and memory.size == array.nbytes + _ALIGNMENT


def empty_map(shape: Sequence[int], dtype: np.dtype = FLOAT32) -> np.ndarray:
    batch, channels, height, width = shape
    return empty((batch, height, width, channels), dtype).transpose(0, 3, 1, 2)


def empty_like(array: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
    """Dense, with its axes in the order that those of `array` have in memory."""
    dtype = dtype or array.dtype
    if array.ndim == 4 and array.transpose(0, 2, 3, 1).flags.c_contiguous:
        return empty_map(array.shape, dtype)
    if array.flags.c_contiguous:
        return empty(array.shape, dtype)
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    return empty([array.shape[axis] for axis in order], dtype).transpose(np.argsort(order))


def array_at(address: int, shape: Sequence[int], owner: object) -> np.ndarray:
    """A view of contiguous float32 memory, which keeps its `owner` alive."""
    interface = {"version": 3, "data": (address, False), "shape": tuple(shape), "typestr": FLOAT32.str}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def expect(shape: Sequence[int], **arrays: np.ndarray | None) -> None:
    for name, array in arrays.items():
        if array is not None and array.shape != tuple(shape):
            raise ValueError(f"Expected {name} of shape {list(shape)}, and found {list(array.shape)}.")


# Descriptors


def check(status: int, what: str) -> None:
    if status:
        raise (MemoryError if status == _OUT_OF_MEMORY else RuntimeError)(f"oneDNN: {what} gave status {status}")


class Handle(c_void_p):
    """An object of the library's, which lives as long as this does."""


def create(kind: str, function: str, *arguments: Any) -> Handle:
    c = loaded().c
    handle = Handle()
    check(getattr(c, f"dnnl_{function}")(byref(handle), *arguments), function)
    weakref.finalize(handle, getattr(c, f"dnnl_{kind}_destroy"), c_void_p(handle.value)).atexit = False
    return handle


def dims(*values: int) -> ctypes.Array:
    return (c_int64 * 12)(*values)


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    #: In bytes. None lets the primitive choose.
    strides: tuple[int, ...] | None

    def describe(self) -> Handle:
        if self.dtype not in _TYPES or min(self.shape) < 1 or min(self.strides or [0]) < 0:
            raise ValueError(f"Expected float32 or bfloat16 values in rising order, and found {self}.")
        start = len(self.shape), dims(*self.shape), _TYPES[self.dtype]
        if self.strides is None:
            return create("memory_desc", "memory_desc_create_with_tag", *start, _ANY_LAYOUT)
        strides = dims(*(stride // self.dtype.itemsize for stride in self.strides))
        return create("memory_desc", "memory_desc_create_with_strides", *start, strides)


class Eltwise(NamedTuple):
    """A function of each value. As a post-op, a primitive applies it to each result before storing that."""

    algorithm: int
    alpha: float = 0
    beta: float = 0


class Binary(NamedTuple):
    """As a post-op, it takes its second operand from the argument `postN`, where N is its place among the post-ops."""

    algorithm: int


class Accumulate(NamedTuple):
    """The post-op that adds so much of what the destination held."""

    share: float = 1


PostOps = tuple[Eltwise | Binary | Accumulate, ...]


def attributes(post_ops: PostOps = (), **operands: Handle) -> Handle:
    c = loaded().c
    result = create("primitive_attr", "primitive_attr_create")
    steps = create("post_ops", "post_ops_create")
    for number, step in enumerate(post_ops):
        match step:
            case Eltwise(algorithm, alpha, beta):
                check(c.dnnl_post_ops_append_eltwise(steps, algorithm, c_float(alpha), c_float(beta)), "a post-op")
            case Binary(algorithm):
                check(c.dnnl_post_ops_append_binary(steps, algorithm, operands[f"post{number}"]), "a post-op")
            case Accumulate(share):
                check(c.dnnl_post_ops_append_sum(steps, c_float(share), 0, 0), "a post-op")
    check(c.dnnl_primitive_attr_set_post_ops(result, steps), "post-ops")
    check(c.dnnl_primitive_attr_set_scratchpad_mode(result, _OWN_SCRATCHPAD), "scratchpad")
    return result


def describe(kind: str, *arguments: Any, post_ops: PostOps = (), **operands: Handle) -> Handle:
    """A primitive's descriptor. `operands` are those of the post-ops."""
    function = f"{kind}_primitive_desc_create"
    return create("primitive_desc", function, loaded().engine, *arguments, attributes(post_ops, **operands))


def describe_reorder(src: c_void_p, dst: c_void_p) -> Handle:
    engine = loaded().engine
    return create("primitive_desc", "reorder_primitive_desc_create", src, engine, dst, engine, attributes())


# Primitives


class _Argument(ctypes.Structure):
    _fields_ = (("name", c_int), ("memory", c_void_p))


class _Slots:
    """What one thread needs in order to run a primitive on arrays by these names."""

    def __init__(self, layouts: dict[str, c_void_p]) -> None:
        engine = loaded().engine
        self.stream = create("stream", "stream_create", engine, _IN_ORDER)
        self.memories = [create("memory", "memory_create", layout, engine, None) for layout in layouts.values()]
        pairs = zip(layouts, self.memories, strict=True)
        self.arguments = (_Argument * len(layouts))(*(_Argument(_ARGUMENTS[name], memory) for name, memory in pairs))


class Primitive:
    """Holds no data between calls, so threads may share it."""

    def __init__(self, descriptor: Handle) -> None:
        self._descriptor = descriptor
        self._handle = create("primitive", "primitive_create", descriptor)
        self._sizes: dict[str, int] = {}
        self._reorders: dict[tuple[str, Layout], Primitive] = {}
        self._idle: dict[tuple[str, ...], list[_Slots]] = {}

    def layout(self, name: str) -> c_void_p:
        """It lives as long as this does."""
        return c_void_p(loaded().c.dnnl_primitive_desc_query_md(self._descriptor, _QUERY_ARGUMENT, _ARGUMENTS[name]))

    def size(self, name: str) -> int:
        if name not in self._sizes:
            self._sizes[name] = loaded().c.dnnl_memory_desc_get_size(self.layout(name))
        return self._sizes[name]

    def allocate(self, name: str) -> np.ndarray:
        """Room for an argument whose layout the primitive chose."""
        return empty([self.size(name)], BYTE)

    def reorder(self, name: str, plain: np.ndarray) -> "Primitive":
        """The one that packs `weights` from an array like `plain`, or unpacks `diff_weights` into it."""
        key = name, Layout(plain.shape, plain.dtype, plain.strides)
        if key not in self._reorders:
            ends = key[1].describe(), self.layout(name)
            self._reorders[key] = Primitive(describe_reorder(*(ends if name == "weights" else ends[::-1])))
        return self._reorders[key]

    def __call__(self, **arrays: np.ndarray) -> None:
        library = loaded()
        if self.size("scratchpad"):
            arrays["scratchpad"] = self.allocate("scratchpad")
        idle = self._idle.setdefault(tuple(arrays), [])
        try:
            slots = idle.pop()
        except IndexError:
            slots = _Slots({name: self.layout(name) for name in arrays})
        for memory, (name, array) in zip(slots.memories, arrays.items(), strict=True):
            if array.dtype == BYTE and array.size != self.size(name):
                raise ValueError(f"Expected {self.size(name)} bytes of {name}, and found {array.size}.")
            library.point_at(memory, array.ctypes.data)
        # With OpenMP, the work is done when this returns.
        check(library.c.dnnl_primitive_execute(self._handle, slots.stream, len(arrays), slots.arguments), "a primitive")
        idle.append(slots)


def primitive(describe: Callable[..., Handle], *settings: Any, **arrays: np.ndarray | Layout) -> Primitive:
    """`describe` gets the settings, and a descriptor of each array by its name."""
    layouts = tuple([(name, array.shape, array.dtype, array.strides) for name, array in arrays.items()])
    return _cached(describe, settings, layouts, loaded().threads())


@lru_cache(maxsize=CAPACITY)
def _cached(describe: Callable[..., Handle], settings: tuple, layouts: tuple, threads: int) -> Primitive:
    """`threads` is part of the key, since a primitive shares out its work when it is made."""
    return Primitive(describe(*settings, **{name: Layout(*layout).describe() for name, *layout in layouts}))
