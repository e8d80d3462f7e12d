"""Takes over the calls of a tuned model's layers.

A call whose whole `forward` can be traced becomes one graph. Any other runs in Paddle, and each layer and function that
it calls gets its own try. So what is not known runs as it always did, between fast neighbours.
"""

import contextlib
import functools
import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F

from psenet.models.ops.cpu import operations, profile, regions
from psenet.models.ops.cpu.graph import Graph, Node, Unsupported
from psenet.models.ops.cpu.library import FLOAT32
from psenet.models.ops.cpu.tracing import PLAIN, Trace

#: The type that products compute in. None takes that of the model.
precision: ContextVar[np.dtype | None] = ContextVar("precision", default=None)

#: The attribute of a tuned layer: how many weights it has, which is infinite with convolutions, and its type.
_MARK = "_fast_on_cpu"
#: The functions that may be worth a graph of their own, where layers and programs look them up. No activation is
#: among them, since programs keep those, and ask whether `self.activation is F.gelu`.
_FUNCTIONS = (
    (F, "conv2d conv2d_transpose batch_norm layer_norm linear softmax"),
    (F, "max_pool2d avg_pool2d adaptive_avg_pool2d interpolate upsample"),
    (F.conv, "_conv_nd"),
    (nn.layer.norm, "batch_norm layer_norm"),
    (paddle, "matmul bmm"),
    (sys.modules["paddle.tensor"], "matmul"),
)

_plain_call = nn.Layer.__call__
#: For layers without a mark, if all are tuned.
_default_mark: tuple[float, str] | None = None


class _State(threading.local):
    #: Within a tuned layer's call: its type, and the layers that have been refused. Else None.
    dtype: np.dtype | None = None
    refused: frozenset[int] = frozenset()
    #: Within a call that is too small to gain.
    is_off = False


_state = _State()


def tune(model: nn.Layer, dtype: np.dtype = FLOAT32) -> None:
    nn.Layer.__call__ = _call
    for layer in model.sublayers(include_self=True):
        weights = sum(math.inf if one.ndim == 4 else math.prod(one.shape) for one in layer.parameters())
        vars(layer)[_MARK] = weights, dtype.name


def untune(model: nn.Layer) -> None:
    for layer in model.sublayers(include_self=True):
        vars(layer).pop(_MARK, None)


def tune_all(dtype: np.dtype = FLOAT32) -> None:
    """Every layer of this process, whenever it is made."""
    global _default_mark
    nn.Layer.__call__ = _call
    _default_mark = math.inf, dtype.name


def call(function: Callable[..., Any], dtype: np.dtype, *arguments: Any) -> Any:
    """A function of tensors, as a layer's `forward` would run."""
    with _inside(dtype):
        return _try(function, arguments, {}, lambda: function(*arguments))


@functools.wraps(_plain_call)
def _call(layer: nn.Layer, *arguments: Any, **keywords: Any) -> Any:
    mark = vars(layer).get(_MARK, _default_mark)
    if not ((mark or _state.dtype) and paddle.in_dynamic_mode()) or _state.is_off:
        return _plain_call(layer, *arguments, **keywords)
    in_paddle = functools.partial(_plain_call, layer, *arguments, **keywords)
    if _state.dtype:
        return in_paddle() if id(layer) in _state.refused else _try(layer, arguments, keywords, in_paddle)
    assert mark
    if _is_small(mark[0], arguments):
        return _without_tuning(in_paddle)
    with _inside(precision.get() or np.dtype(mark[1])):
        return _try(layer, arguments, keywords, in_paddle)


def _is_small(weights: float, arguments: tuple[Any, ...]) -> bool:
    """So small that even a trace would show."""
    if weights >= operations.LEAST_PRODUCTS or len(arguments) != 1 or not isinstance(arguments[0], paddle.Tensor):
        return False
    shape = arguments[0].shape
    return math.prod(shape) < operations.LEAST_VALUES and math.prod(shape[:-1]) * weights < operations.LEAST_PRODUCTS


def _try(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], in_paddle: Callable[[], Any]) -> Any:
    trace = Trace(_call)
    try:
        with profile.timed():
            results = trace.run(function, arguments, keywords)
            _require_no_views(trace.graph, _nodes(results))
    except (Unsupported, Exception) as error:  # Paddle raises it again if it is the program's own
        _note_refusal(trace, function, trace.graph.obstacle or repr(error))
    else:
        serves = trace.graph.pays and not regions.would_spread_infinities(trace.graph)
        return _compute(trace, results) if serves else _without_tuning(in_paddle)
    with _functions_taken_over:
        return in_paddle()


def _require_no_views(graph: Graph, results: list[Node]) -> None:
    """Our results have their own memory, so a change to one would not show in a tensor that it is a view of."""
    for node in results:
        while isinstance(node.operation, operations.VIEWS):
            node = node.inputs[0]
            if (node.operation is None or node in results) and graph.pays:
                raise graph.refuse("a result that is a view of an input or of another result")


def _note_refusal(trace: Trace, function: Any, reason: str) -> None:
    _state.refused |= set(map(id, trace.stack))
    if profile.current:
        concerned = trace.stack[-1] if trace.stack else function
        profile.current.obstacles[getattr(concerned, "__name__", type(concerned).__name__), reason] += 1


def _compute(trace: Trace, results: Any) -> Any:
    tensors = {node: node.tensor for node in _nodes(results)}
    nodes = [node for node in tensors if node.operation]
    if profile.current:
        profile.current.fast.update(type(node.operation).__name__ for node in trace.graph.nodes)
    tensors |= zip(nodes, regions.compute(trace.graph, nodes, _state.dtype or FLOAT32), strict=True)
    return _with_tensors(results, tensors)


def _nodes(value: Any) -> list[Node]:
    if isinstance(value, Node):
        return [value]
    return [node for item in (value.values() if isinstance(value, dict) else value or ()) for node in _nodes(item)]


def _with_tensors(value: Any, tensors: dict[Node, paddle.Tensor]) -> Any:
    if isinstance(value, Node):
        return tensors[value]
    if isinstance(value, dict):
        return type(value)({key: _with_tensors(item, tensors) for key, item in value.items()})
    return value and type(value)([_with_tensors(item, tensors) for item in value])


def _without_tuning(in_paddle: Callable[[], Any]) -> Any:
    _state.is_off = True
    try:
        return in_paddle()
    finally:
        _state.is_off = False


@contextlib.contextmanager
def _inside(dtype: np.dtype) -> Iterator[None]:
    _state.dtype = dtype
    try:
        yield
    finally:
        _state.dtype = None
        _state.refused = frozenset()


def _taken_over(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if _state.dtype is None or _state.is_off or not paddle.in_dynamic_mode():
            return function(*arguments, **keywords)
        return _try(function, arguments, keywords, lambda: _without_tuning(lambda: function(*arguments, **keywords)))

    setattr(wrapper, PLAIN, function)
    return wrapper


class _FunctionsTakenOver:
    """Paddle's modules have our wrappers only while some thread is inside a call that needs them."""

    def __init__(self) -> None:
        self._places = [(module, name) for module, names in _FUNCTIONS for name in names.split()]
        self._wrappers = [_taken_over(getattr(module, name)) for module, name in self._places]
        self._users = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._swap(lambda wrapper: (getattr(wrapper, PLAIN), wrapper))

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._swap(lambda wrapper: (wrapper, getattr(wrapper, PLAIN)))

    def _swap(self, old_and_new: Callable[[Any], tuple[Any, Any]]) -> None:
        """One that the program has replaced itself stays as it is."""
        for (module, name), wrapper in zip(self._places, self._wrappers, strict=True):
            old, new = old_and_new(wrapper)
            if getattr(module, name) is old:
                setattr(module, name, new)


_functions_taken_over = _FunctionsTakenOver()
