"""Which of Paddle's functions a graph can hold, and the reading of their arguments."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import paddle

from psenet.models.ops.cpu.graph import Call, Graph, Node, Unsupported

#: By the id of Paddle's function.
MEANINGS: dict[int, Callable[..., Any]] = {}
#: Those that draw numbers. They note calls that would give the same result again, in the place of their own.
DRAWING: set[Callable[..., Any]] = set()


def apply(graph: Graph, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call one of Paddle's functions on nodes."""
    meaning = MEANINGS[id(function)]
    try:
        result = meaning(graph, *arguments, **keywords)
    except (Unsupported, Exception):
        raise graph.refuse(f"{function.__name__} with these arguments") from None
    if meaning not in DRAWING:
        graph.calls.append(Call(function, arguments, keywords, result))
    return result


def means(*functions: Callable[..., Any]) -> Callable[[Any], Any]:
    def register(meaning: Any) -> Any:
        MEANINGS.update(dict.fromkeys(map(id, functions), meaning))
        return meaning

    return register


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


def whole(value: Any) -> int:
    """Or a tensor of one."""
    if isinstance(value, Node):
        (value,) = wholes(value)
    require(not isinstance(value, bool))
    return operator.index(value)


def wholes(values: Any) -> list[int]:
    if isinstance(values, Node):
        require(values.tensor.dtype in (paddle.int32, paddle.int64) and math.prod(values.shape) < 10)
        values = values.tensor.numpy().reshape(-1)
    return [whole(value) for value in values]


def pair(value: Any) -> tuple[int, int]:
    first, second = [whole(value)] * 2 if isinstance(value, int) else wholes(value)
    return first, second


def axis_of(x: Node, axis: Any, extra: int = 0) -> int:
    count = len(x.shape) + extra
    require(-count <= whole(axis) < count)
    return whole(axis) % count


def filled(graph: Graph, given: Node | None, shape: Sequence[int], value: float) -> Node:
    node = given or graph.drawn(shape, partial(paddle.full, shape, value, "float32"))
    require(math.prod(node.shape) == math.prod(shape))
    return node
