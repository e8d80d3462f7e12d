"""Runs a `forward` on symbols, to get its graph.

The code runs with a stand-in for all that it can reach: its layer, its arguments, its globals and its builtins. So it
can read sizes and settings, and call layers and the functions that have a meaning. Anything else refuses the trace,
and since nothing has happened yet, the call can start again in Paddle. Each call is traced anew.
"""

import builtins
import dis
import itertools
import math
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F

from psenet.models.ops.cpu import functions
from psenet.models.ops.cpu.graph import Graph
from psenet.models.ops.cpu.symbols import ClassStandIn, Extent, LayerStandIn, ModuleStandIn, StandIn, Symbol

_CONSTANTS = (type(None), bool, int, float, str, slice, range, type(...), np.number, type(paddle.float32))
_CONTAINERS = (list, tuple, dict, OrderedDict)
_BUILTINS = "abs all any bool dict divmod enumerate float int len list max min range reversed round set"
#: They do nothing but compute with their arguments.
_HARMLESS = {
    id(function)
    for function in (
        *(getattr(builtins, name) for name in (*_BUILTINS.split(), "slice", "str", "sum", "tuple", "zip", "map")),
        *filter(callable, vars(math).values()),
        paddle.in_dynamic_mode,
        paddle.base.framework.in_dygraph_mode,
        paddle.is_grad_enabled,
    )
}
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_SUBSCR", "DELETE_GLOBAL")
#: Calls that store. The second kind counts only on an attribute or a global, since it is common on a local list.
_SETTERS = {"setattr", "register_buffer", "add_parameter", "add_sublayer"}
_FILLERS = {"append", "extend", "insert", "setdefault", "update"}
#: A list or a dict is copied at each call, so a longer one would cost more than the trace gains.
_MOST_ITEMS = 1000


class Trace:
    def __init__(self, plain_call: Callable[..., Any]) -> None:
        """`plain_call` is that of a layer whose class has none of its own."""
        self.graph = Graph()
        #: The layers whose calls have begun and not ended. After a refusal, they are those that it concerns.
        self.stack: list[nn.Layer] = []
        self._plain_call = plain_call
        self._known: dict[int, tuple[Any, Any]] = {}
        #: Each list and dict that the code was given, and what it then held.
        self._lent: list[tuple[Any, list[Any]]] = []

    def run(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Call a layer or a function. Returns its result, with nodes in the place of tensors."""
        try:
            stand_in = self.translate(function, "the function")
            result = stand_in(*self.translate(arguments, "an argument"), **self.translate(keywords, "an argument"))
            if any(len(now) != len(then) or not all(map(operator.is_, _items(now), then)) for now, then in self._lent):
                raise self.graph.refuse("changing a list or a dict that outlasts the call")
        finally:  # they point back here, and would keep the tensors until the garbage collector comes
            self._known.clear()
            self._lent.clear()
        if self.graph.obstacle:
            raise self.graph.refuse(self.graph.obstacle)
        return self._results(result)

    def apply(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        result = functions.apply(self.graph, function, *_real(arguments), **_real(keywords))
        return [Symbol(self, node) for node in result] if isinstance(result, list) else Symbol(self, result)

    def call_layer(self, stand_in: LayerStandIn, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        layer = stand_in._real
        self.stack.append(layer)
        kind: Any = type(layer)
        if layer._forward_pre_hooks or layer._forward_post_hooks:
            raise self.graph.refuse("a hook")
        if kind.__call__ is not self._plain_call or kind._build_once is not nn.Layer._build_once:
            raise self.graph.refuse("its own way of being called")
        if "forward" in vars(layer):
            raise self.graph.refuse("a forward that was replaced")
        if not _only_reads(kind.forward, kind):
            raise self.graph.refuse("setting an attribute or an item")
        result = self.translate(kind.forward, "forward")(stand_in, *arguments, **keywords)
        self.stack.pop()
        return result

    def translate(self, value: Any, name: str) -> Any:
        """What the code gets in the place of a value from outside."""
        if isinstance(value, _CONSTANTS):
            return value
        if isinstance(value, MethodType) and isinstance(value.__self__, nn.Layer):
            return MethodType(self.translate(value.__func__, name), self.translate(value.__self__, name))
        if id(value) not in self._known:
            self._known[id(value)] = value, self._stand_in(value, name)
        return self._known[id(value)][1]

    def _stand_in(self, value: Any, name: str) -> Any:
        if isinstance(value, paddle.Tensor):
            return Symbol(self, self.graph.source(value))
        if isinstance(value, nn.Layer):
            return LayerStandIn(self, value)
        if type(value) in _CONTAINERS or isinstance(value, _SHAPE):
            return self._copy(value, name)
        value = getattr(value, PLAIN, value) if isinstance(value, FunctionType) else value
        if id(value) in functions.MEANINGS:
            return partial(self.apply, value)
        if id(value) in _OWN_WAYS:
            return partial(_OWN_WAYS[id(value)], self)
        if id(value) in _HARMLESS:
            return value
        if isinstance(value, ModuleType):
            return ModuleStandIn(self, value)
        if isinstance(value, type):
            return ClassStandIn(self, value)
        if isinstance(value, FunctionType) and not _is_paddles_api(value):
            return self._confined(_unwrapped(value), name)
        raise self.graph.refuse(name)

    def _copy(self, container: Any, name: str) -> Any:
        if len(container) > _MOST_ITEMS:
            raise self.graph.refuse(f"the {len(container):,} items of {name}")
        if isinstance(container, dict):
            if not all(isinstance(key, _CONSTANTS) for key in container):
                raise self.graph.refuse(f"the keys of {name}")
            copy: Any = type(container)({key: self.translate(item, name) for key, item in container.items()})
        else:
            copy = (list if isinstance(container, list) else tuple)([self.translate(item, name) for item in container])
        self._lent.append((copy, _items(copy)))
        return copy

    def _confined(self, function: FunctionType, name: str) -> FunctionType:
        if not _only_reads(function, None):
            raise self.graph.refuse(name)
        cells = tuple(CellType(self.translate(cell.cell_contents, name)) for cell in function.__closure__ or ())
        defaults = self.translate(function.__defaults__, name)
        confined = FunctionType(function.__code__, _Globals(self, function.__globals__), name, defaults, cells)
        confined.__kwdefaults__ = self.translate(function.__kwdefaults__, name)
        return confined

    def _results(self, value: Any) -> Any:
        """A number may have been a tensor in Paddle, as an entry of `paddle.shape` is."""
        if isinstance(value, Symbol):
            return value._real
        if type(value) not in _CONTAINERS and value is not None:
            raise self.graph.refuse(f"a result of the type {type(value).__name__}")
        if isinstance(value, dict):
            return type(value)({key: self._results(item) for key, item in value.items()})
        return value and type(value)(map(self._results, value))


#: The attribute by which a wrapper of ours gives Paddle's own function.
PLAIN = "paddles_own"
#: Paddle 3 gives shapes as a subclass of list.
_SHAPE = getattr(paddle, "Size", list)


class _Globals(dict[str, Any]):
    def __init__(self, trace: Trace, real: dict[str, Any]) -> None:
        super().__init__(__builtins__={})
        self._trace = trace
        self._real = real

    def __missing__(self, name: str) -> Any:
        return self._trace.translate(self._real[name] if name in self._real else getattr(builtins, name), name)


def _real(value: Any) -> Any:
    if isinstance(value, Symbol | Extent):
        return value._real
    if isinstance(value, list | tuple):
        return type(value)([_real(item) for item in value])
    return {key: _real(item) for key, item in value.items()} if isinstance(value, dict) else value


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _unwrapped(function: Any) -> Any:
    """Paddle's decorators only let arguments go by other names too."""
    while function.__globals__.get("__name__") == "paddle.utils.decorator_utils" and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function


def _is_paddles_api(function: FunctionType) -> bool:
    """Those come down to its kernels at once, and a refusal should name them."""
    module = function.__module__ or ""
    return module.startswith("paddle.") and not module.startswith(("paddle.nn.layer.", "paddle.vision."))


@lru_cache(maxsize=4096)
def _only_reads(function: Any, owner: type | None) -> bool:
    """Whether no store is written in it, or in the functions and the `owner`'s methods that it names.

    Going by what could run, and not by what does, treats the call that fills a cache like all later ones. Else the
    first step after a resume would round in another way than the unbroken run's.
    """
    seen = {function}
    waiting = [function]
    while waiting:
        function = waiting.pop()
        is_known = id(function) in functions.MEANINGS or id(function) in _OWN_WAYS or id(function) in _HARMLESS
        if is_known or not isinstance(function, FunctionType) or hasattr(function, PLAIN):
            continue
        function = _unwrapped(function)
        for code in _codes(function.__code__):
            if _stores(code, function.__code__.co_freevars):
                return False
            named = [
                one for name in code.co_names for one in (getattr(owner, name, None), function.__globals__.get(name))
            ]
            named = [one.fget if isinstance(one, property) else one for one in named]
            found = {one for one in named if isinstance(one, FunctionType) and not _is_paddles_api(one)} - seen
            seen |= found
            waiting += found
    return True


def _stores(code: CodeType, outer_names: tuple[str, ...]) -> bool:
    for before, instruction in itertools.pairwise(dis.get_instructions(code)):
        if instruction.opname in (*_STORES, "IMPORT_NAME"):
            return True
        if instruction.opname == "STORE_DEREF" and instruction.argval in outer_names:
            return True
        is_attribute = instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if is_attribute and instruction.argval in _FILLERS and before.opname in ("LOAD_ATTR", "LOAD_GLOBAL"):
            return True
    return not _SETTERS.isdisjoint(code.co_names)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


# Builtins that must see through a stand-in, and those of Paddle's layers whose own code would be refused


def _isinstance(trace: Trace, value: Any, kinds: Any) -> bool:
    def real(kind: Any) -> Any:
        return tuple(map(real, kind)) if isinstance(kind, tuple) else kind._real if isinstance(kind, StandIn) else kind

    if isinstance(value, Symbol):
        tensor = value._real.tensor
        return issubclass(paddle.Tensor if tensor is None else type(tensor), real(kinds))
    if isinstance(value, Extent) or callable(value) != isinstance(value, LayerStandIn):
        raise trace.graph.refuse("isinstance")
    return isinstance(value._real if isinstance(value, StandIn) else value, real(kinds))


def _asking(builtin: Callable[..., Any], trace: Trace, value: Any, name: str, *default: Any) -> Any:
    """A stand-in has special methods of its own."""
    if name.startswith("__"):
        raise trace.graph.refuse(f"{builtin.__name__} of {name}")
    return builtin(value, name, *default)


class _Super(StandIn):
    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        return self._trace.translate(getattr(self._real, name), name)


def _super(trace: Trace, *arguments: StandIn) -> _Super:
    if not arguments:
        frame = sys._getframe(1)
        arguments = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    return _Super(trace, super(*(argument._real for argument in arguments)))


def _shape(trace: Trace, x: Symbol) -> Extent:
    return Extent(trace, x._real.shape)


def _conv2d(trace: Trace, stand_in: LayerStandIn, x: Symbol) -> Symbol:
    layer = stand_in._real
    if layer._padding_mode != "zeros":
        raise trace.graph.refuse(f"padding_mode={layer._padding_mode!r}")
    padding = layer._updated_padding if layer._padding_algorithm == "EXPLICIT" else layer._padding_algorithm
    settings = layer._stride, padding, layer._dilation, layer._groups, layer._data_format
    return trace.apply(_CONV2D, x, stand_in.weight, stand_in.bias, *settings)


def _batch_norm(trace: Trace, stand_in: LayerStandIn, x: Symbol) -> Symbol:
    layer = stand_in._real
    if not isinstance(layer, nn.BatchNorm2D):
        raise trace.graph.refuse(type(layer).__name__)
    vectors = stand_in._mean, stand_in._variance, stand_in.weight, stand_in.bias
    settings = layer.training, layer._momentum, layer._epsilon, layer._data_format, layer._use_global_stats
    return trace.apply(_BATCH_NORM, x, *vectors, *settings)


def _old_batch_norm(trace: Trace, stand_in: LayerStandIn, x: Symbol) -> Symbol:
    layer = stand_in._real
    if layer._trainable_statistics:
        raise trace.graph.refuse("trainable_statistics")
    vectors = stand_in._mean, stand_in._variance, stand_in.weight, stand_in.bias
    settings = layer.training, layer._momentum, layer._epsilon, layer._data_layout, layer._use_global_stats or None
    y = trace.apply(_BATCH_NORM, x, *vectors, *settings)
    if layer._act not in (None, "relu", "relu6", "sigmoid", "tanh", "swish", "hardswish"):
        raise trace.graph.refuse(f"act={layer._act!r}")
    return y if layer._act is None else trace.translate(getattr(F, layer._act), layer._act)(y)


def _upsample(trace: Trace, stand_in: LayerStandIn, x: Symbol) -> Symbol:
    layer = stand_in._real
    if getattr(layer, "recompute_scale_factor", None):
        raise trace.graph.refuse("recompute_scale_factor")
    settings = layer.mode, layer.align_corners, layer.align_mode, layer.data_format or "NCHW"
    return trace.apply(_INTERPOLATE, x, stand_in.size, stand_in.scale_factor, *settings)


_CONV2D, _BATCH_NORM, _INTERPOLATE = F.conv2d, F.batch_norm, F.interpolate
_OWN_WAYS: dict[int, Callable[..., Any]] = {
    id(isinstance): _isinstance,
    id(getattr): partial(_asking, getattr),
    id(hasattr): partial(_asking, hasattr),
    id(super): _super,
    id(paddle.shape): _shape,
    id(nn.Conv2D.forward): _conv2d,
    id(nn.BatchNorm2D.forward): _batch_norm,
    id(nn.BatchNorm.forward): _old_batch_norm,
    id(nn.Upsample.forward): _upsample,
}
