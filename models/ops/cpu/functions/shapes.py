"""Means, and the joining, cutting and reordering of tensors."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from psenet.models.ops.cpu import operations
from psenet.models.ops.cpu.functions.meanings import (
    axis_of,
    means,
    require,
    whole,
    wholes,
)
from psenet.models.ops.cpu.graph import Graph, Node


def _same(graph: Graph, x: Node) -> Node:
    """Another tensor with the same values."""
    return graph.add(operations.Transposition(tuple(range(len(x.shape)))), x.shape, [x])


@means(paddle.mean)
def mean_over(graph: Graph, x: Node, axis: Any = None, keepdim: bool = False, name: str | None = None) -> Node:
    axes = tuple(sorted({axis_of(x, one) for one in ([axis] if isinstance(axis, int) else axis)}))
    require(axes)
    shape = [1 if number in axes else length for number, length in enumerate(x.shape)]
    mean = graph.add(operations.Mean(axes), shape, [x])
    return mean if keepdim else reshape(graph, mean, [n for number, n in enumerate(shape) if number not in axes])


@means(paddle.concat)
def _concat(graph: Graph, x: Sequence[Node], axis: int = 0, name: str | None = None) -> Node:
    axis = axis_of(x[0], axis)
    before, after = x[0].shape[:axis], x[0].shape[axis + 1 :]
    require(all(part.shape == (*before, part.shape[axis], *after) for part in x))
    return graph.add(operations.Concatenation(axis), (*before, sum(part.shape[axis] for part in x), *after), x)


@means(paddle.reshape)
def reshape(graph: Graph, x: Node, shape: Any, name: str | None = None) -> Node:
    lengths = [length or x.shape[number] for number, length in enumerate(wholes(shape))]
    if -1 in lengths:
        lengths[lengths.index(-1)] = math.prod(x.shape) // -math.prod(lengths)
    require(math.prod(lengths) == math.prod(x.shape))
    return _same(graph, x) if tuple(lengths) == x.shape else graph.add(operations.Reshape(tuple(lengths)), lengths, [x])


@means(paddle.flatten)
def _flatten(graph: Graph, x: Node, start_axis: int = 0, stop_axis: int = -1, name: str | None = None) -> Node:
    first, last = axis_of(x, start_axis), axis_of(x, stop_axis)
    require(first <= last)
    return reshape(graph, x, [*x.shape[:first], -1, *x.shape[last + 1 :]])


@means(paddle.unsqueeze)
def _unsqueeze(graph: Graph, x: Node, axis: Any, name: str | None = None) -> Node:
    for one in [axis] if isinstance(axis, int) else axis:
        place = axis_of(x, one, extra=1)
        x = reshape(graph, x, [*x.shape[:place], 1, *x.shape[place:]])
    return x


@means(paddle.squeeze)
def _squeeze(graph: Graph, x: Node, axis: Any, name: str | None = None) -> Node:
    axes = {axis_of(x, one) for one in ([axis] if isinstance(axis, int) else axis)}
    require(axes)
    return reshape(graph, x, [length for number, length in enumerate(x.shape) if length > 1 or number not in axes])


@means(paddle.transpose)
def transpose(graph: Graph, x: Node, perm: Any, name: str | None = None) -> Node:
    order = tuple(axis_of(x, axis) for axis in perm)
    require(sorted(order) == list(range(len(x.shape))))
    return graph.add(operations.Transposition(order), [x.shape[axis] for axis in order], [x])


@means(operator.getitem)
def _index(graph: Graph, x: Node, index: Any) -> Node:
    parts = list(index) if isinstance(index, tuple) else [index]
    require(not any(isinstance(part, Node) and part.shape for part in parts))  # those would keep their axis
    place = parts.index(...) if ... in parts else len(parts)
    parts[place : place + 1] = [slice(None)] * (len(x.shape) - len(parts) + (... in parts))
    chosen = [
        range(length)[part if isinstance(part, slice) else whole(part)]
        for length, part in zip(x.shape, parts, strict=True)
    ]
    ranges = [one if isinstance(one, range) else range(one, one + 1) for one in chosen]
    require(all(one.step > 0 for one in ranges))
    operation = operations.Slice(tuple(slice(one.start, one.stop, one.step) for one in ranges))
    part = graph.add(operation, [len(one) for one in ranges], [x])
    shape = [len(one) for one in chosen if isinstance(one, range)]
    return part if len(shape) == len(ranges) else reshape(graph, part, shape)


@means(paddle.split)
def _split(graph: Graph, x: Node, num_or_sections: Any, axis: int = 0, name: str | None = None) -> list[Node]:
    axis = axis_of(x, axis)
    total = x.shape[axis]
    if isinstance(num_or_sections, int):
        lengths = [total // num_or_sections] * num_or_sections
    else:
        lengths = wholes(num_or_sections)
        lengths = [total - sum(lengths) - 1 if length == -1 else length for length in lengths]
    require(sum(lengths) == total and min(lengths) > 0)
    ends = np.cumsum(lengths).tolist()
    before = (slice(None),) * axis
    return [_index(graph, x, (*before, slice(end - length, end))) for length, end in zip(lengths, ends, strict=True)]


@means(paddle.chunk)
def _chunk(graph: Graph, x: Node, chunks: int, axis: int = 0, name: str | None = None) -> list[Node]:
    return _split(graph, x, whole(chunks), axis)
