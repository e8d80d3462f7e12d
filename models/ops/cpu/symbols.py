"""What traced code holds in the place of tensors and layers. Any use of them that a graph cannot express is refused."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import paddle

from psenet.models.ops.cpu.graph import Graph, Node

_NAMES = "add bmm chunk flatten matmul mean multiply reshape scale split squeeze tanh transpose unsqueeze"
_METHODS = {name: getattr(paddle, name) for name in _NAMES.split()} | {"sigmoid": paddle.Tensor.sigmoid}
_OPERATORS = ("add", "sub", "mul", "truediv", "matmul")
#: Python would otherwise answer these itself, or raise an error that the code might catch.
_REFUSED = "abs array bool contains eq float format ge gt index int invert le lt ne setitem"
_REFUSED_OPERATORS = "and floordiv mod or pow xor"


class Trace(Protocol):
    graph: Graph

    def apply(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any: ...
    def call_layer(self, stand_in: "LayerStandIn", arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any: ...
    def translate(self, value: Any, name: str) -> Any: ...


class StandIn:
    """`real` is a node, a layer, a module or a class."""

    __slots__ = "_real", "_trace"
    _real: Any
    _trace: Trace

    def __init__(self, trace: Trace, real: Any) -> None:
        object.__setattr__(self, "_trace", trace)
        object.__setattr__(self, "_real", real)

    def __setattr__(self, name: str, value: Any) -> None:
        raise self._trace.graph.refuse(f"setting {name}")

    def __repr__(self) -> str:
        raise self._trace.graph.refuse("making text of a layer or a tensor")

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return _UnknownClass(self)


class _UnknownClass:
    """`isinstance` asks for it too, so only its use is refused."""

    def __init__(self, owner: StandIn) -> None:
        self._owner = owner

    def _refuse(self, *_: Any) -> Any:
        raise self._owner._trace.graph.refuse("__class__")

    __getattr__ = __call__ = __eq__ = __hash__ = __repr__ = _refuse


class Symbol(StandIn):
    __slots__ = ()
    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> Any:
        node: Node = self._real
        match name:
            case "shape":
                return list(node.shape)
            case "ndim":
                return len(node.shape)
            case "dim":
                return lambda: len(node.shape)
            case "dtype":
                return paddle.float32 if node.tensor is None else node.tensor.dtype
            case "contiguous":
                return lambda: self
        if name not in _METHODS:
            raise self._trace.graph.refuse(f"Tensor.{name}")
        return lambda *arguments, **keywords: self._trace.apply(_METHODS[name], self, *arguments, **keywords)

    def __len__(self) -> int:
        return self._real.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return self._trace.apply(operator.getitem, self, index)

    def __neg__(self) -> Any:
        return self._trace.apply(operator.neg, self)


def _forward_and_reflected(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return (
        lambda symbol, other: symbol._trace.apply(function, symbol, other),
        lambda symbol, other: symbol._trace.apply(function, other, symbol),
    )


def _refusing(name: str) -> Callable[..., Any]:
    def refuse(symbol: StandIn, *_: Any, **__: Any) -> Any:
        raise symbol._trace.graph.refuse(f"Tensor.{name}")

    return refuse


for _name in _OPERATORS:
    for _prefix, _method in zip(("", "r"), _forward_and_reflected(getattr(operator, _name)), strict=True):
        setattr(Symbol, f"__{_prefix}{_name}__", _method)
for _name in (*_REFUSED.split(), *(prefix + name for name in _REFUSED_OPERATORS.split() for prefix in ("", "r"))):
    setattr(Symbol, f"__{_name}__", _refusing(f"__{_name}__"))


class Extent(StandIn):
    """What `paddle.shape` gives. It can be indexed, and be a size."""

    __slots__ = ()
    __eq__ = __ne__ = __bool__ = _refusing("shape")

    def __len__(self) -> int:
        return len(self._real)

    def __getitem__(self, index: int | slice) -> Any:
        part = self._real[index]
        return Extent(self._trace, part) if isinstance(index, slice) else part


class ModuleStandIn(StandIn):
    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        return self._trace.translate(getattr(self._real, name), name)


class ClassStandIn(StandIn):
    """It serves `isinstance`, and makes no instance."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        raise self._trace.graph.refuse(f"{self._real.__name__}.{name}")

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise self._trace.graph.refuse(f"{self._real.__name__}()")


class LayerStandIn(StandIn):
    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        layer = self._real
        if isinstance(found := getattr(type(layer), name, None), property):
            return self._trace.translate(found.fget, name)(self)
        return self._trace.translate(getattr(layer, name), name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._trace.call_layer(self, arguments, keywords)

    def __bool__(self) -> bool:
        return bool(self._real)

    def __len__(self) -> int:
        return len(self._real)

    def __getitem__(self, key: Any) -> Any:
        return self._trace.translate(self._as_container()[key], "an item")

    def __iter__(self) -> Iterator[Any]:
        return iter(self._trace.translate(list(self._as_container()), "an item"))

    def _as_container(self) -> Any:
        methods = (getattr(type(self._real), name, None) for name in ("__getitem__", "__iter__"))
        if not all(method.__module__.startswith("paddle.nn.") for method in methods if method):
            raise self._trace.graph.refuse(f"{type(self._real).__name__}[…]")
        return self._real
