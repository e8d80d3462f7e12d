"""Norms, softmax and products of matrices."""

import math
import operator
from typing import Any

import numpy as np
import paddle
from paddle.nn import functional as F

from psenet.models.ops.cpu import operations
from psenet.models.ops.cpu.functions.meanings import (
    axis_of,
    filled,
    means,
    require,
    wholes,
)
from psenet.models.ops.cpu.functions.shapes import transpose
from psenet.models.ops.cpu.graph import Graph, Node


@means(F.batch_norm)
def _batch_norm(
    graph: Graph,
    x: Node,
    running_mean: Node,
    running_var: Node,
    weight: Node | None = None,
    bias: Node | None = None,
    training: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_format: str = "NCHW",
    use_global_stats: bool | None = None,
    name: str | None = None,
) -> Node:
    require(data_format == "NCHW" and len(x.shape) == 4 and (training or use_global_stats is not False))
    uses_batch = training and not use_global_stats
    require(not uses_batch or math.prod(x.shape) > x.shape[1])  # Paddle hands a lone value on as it is
    vectors = [
        filled(graph, weight, x.shape[1:2], 1),
        filled(graph, bias, x.shape[1:2], 0),
        running_mean,
        running_var,
    ]
    require(all(vector.shape == x.shape[1:2] for vector in vectors))
    require(all(stored.tensor is not None and not stored.wants for stored in vectors[2:]))
    return graph.add(operations.BatchNorm(epsilon, float(momentum) if uses_batch else None), x.shape, [x, *vectors])


@means(F.layer_norm)
def _layer_norm(
    graph: Graph,
    x: Node,
    normalized_shape: Any,
    weight: Node | None = None,
    bias: Node | None = None,
    epsilon: float = 1e-5,
    name: str | None = None,
) -> Node:
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(wholes(normalized_shape))
    require(len(shape) < len(x.shape) and x.shape[-len(shape) :] == shape)
    inputs = [x, filled(graph, weight, shape, 1), filled(graph, bias, shape, 0)]
    return graph.add(operations.LayerNorm(epsilon), x.shape, inputs)


@means(F.softmax)
def _softmax(graph: Graph, x: Node, axis: int = -1, dtype: Any = None, name: str | None = None) -> Node:
    require(dtype is None)
    axis = axis_of(x, axis)
    if axis == len(x.shape) - 1:
        return graph.add(operations.Softmax(), x.shape, [x])
    order = [*range(axis), *range(axis + 1, len(x.shape)), axis]
    return transpose(graph, _softmax(graph, transpose(graph, x, order)), np.argsort(order))


@means(F.linear)
def _linear(graph: Graph, x: Node, weight: Node, bias: Node | None = None, name: str | None = None) -> Node:
    inputs, outputs = weight.shape
    require(len(x.shape) > 1 and x.shape[-1] == inputs and (bias is None or bias.shape == (outputs,)))
    return graph.add(operations.Product(), (*x.shape[:-1], outputs), [x, weight, bias] if bias else [x, weight])


@means(paddle.matmul, operator.matmul)
def _matmul(
    graph: Graph, x: Node, y: Node, transpose_x: bool = False, transpose_y: bool = False, name: str | None = None
) -> Node:
    def turned(node: Node) -> Node:
        return transpose(graph, node, [*range(len(node.shape) - 2), -1, -2])

    require(min(len(x.shape), len(y.shape)) > 1)
    x = turned(x) if transpose_x else x
    y = turned(y) if transpose_y else y
    require(x.shape[-1] == y.shape[-2] and y.shape[:-2] in ((), x.shape[:-2]))
    return graph.add(operations.Product(), (*x.shape[:-1], y.shape[-1]), [x, y])


@means(paddle.bmm)
def _bmm(graph: Graph, x: Node, y: Node, name: str | None = None) -> Node:
    require(len(x.shape) == len(y.shape) == 3)
    return _matmul(graph, x, y)
