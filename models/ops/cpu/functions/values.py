"""Activations, arithmetic and dropout."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from paddle.nn import functional as F

from psenet.models.ops.cpu import onednn, operations
from psenet.models.ops.cpu.functions.meanings import DRAWING, apply, means, require, wholes
from psenet.models.ops.cpu.functions.shapes import reshape
from psenet.models.ops.cpu.graph import Graph, Node
from psenet.models.ops.cpu.library import Eltwise, empty
from psenet.models.ops.cpu.onednn import LINEAR
from psenet.system.tensors import sharing

_CHANCES = 2**30


def _activate(graph: Graph, x: Node, algorithm: int, alpha: float = 0, beta: float = 0) -> Node:
    return graph.add(operations.Activation(Eltwise(algorithm, float(alpha), float(beta))), x.shape, [x])


def _plain_activation(*function: Any) -> Callable[..., Node]:
    return lambda graph, x, name=None: _activate(graph, x, *function)


means(F.relu)(_plain_activation(onednn.RECTIFY))
means(F.relu6)(_plain_activation(onednn.CLIP, 0, 6))
means(F.hardswish)(_plain_activation(onednn.HARDSWISH, 1 / 6, 0.5))
means(F.sigmoid, paddle.Tensor.sigmoid)(_plain_activation(onednn.SIGMOID))
means(F.tanh, paddle.tanh)(_plain_activation(onednn.TANH))
means(F.swish)(_plain_activation(onednn.SWISH, 1))
means(F.mish)(_plain_activation(onednn.MISH))


@means(F.silu)
def _silu(graph: Graph, x: Node, inplace: bool = False, name: str | None = None) -> Node:
    require(not inplace)
    return _activate(graph, x, onednn.SWISH, 1)


@means(F.leaky_relu)
def _leaky_relu(graph: Graph, x: Node, negative_slope: float = 0.01, name: str | None = None) -> Node:
    require(0 < negative_slope <= 1)
    return _activate(graph, x, onednn.RECTIFY, negative_slope)


@means(F.prelu)
def _prelu(graph: Graph, x: Node, weight: Node, data_format: str = "NCHW", name: str | None = None) -> Node:
    require(data_format == "NCHW" and weight.shape in ((1,), x.shape[1:2]))
    slopes = reshape(graph, weight, [-1, *[1] * (len(x.shape) - 2)])
    above = _activate(graph, x, onednn.RECTIFY)
    return _add(graph, _multiply(graph, _add(graph, _negative(graph, above), x), slopes), above)


@means(F.elu)
def _elu(graph: Graph, x: Node, alpha: float = 1.0, name: str | None = None) -> Node:
    require(alpha > 0)
    return _activate(graph, x, onednn.ELU, alpha)


@means(F.hardsigmoid)
def _hardsigmoid(graph: Graph, x: Node, slope: float = 0.1666667, offset: float = 0.5, name: str | None = None) -> Node:
    return _activate(graph, x, onednn.HARDSIGMOID, slope, offset)


@means(F.gelu)
def _gelu(graph: Graph, x: Node, approximate: bool | str = False, name: str | None = None) -> Node:
    by_tanh = {True: True, "tanh": True, False: False, "none": False}[approximate]
    return _activate(graph, x, onednn.GELU_TANH if by_tanh else onednn.GELU)


def _broadcast(graph: Graph, operation: operations.Operation, x: Node, y: Node) -> Node:
    shape = x.shape if x.shape == y.shape else np.broadcast_shapes(x.shape, y.shape)
    require(shape in (x.shape, y.shape))
    return graph.add(operation, shape, [x, y] if x.shape == shape else [y, x])


@means(operator.add)
def _plus(graph: Graph, x: Node | float, y: Node | float) -> Node:
    if isinstance(x, Node):
        return _add(graph, x, y) if isinstance(y, Node) else _activate(graph, x, LINEAR, 1, y)
    require(isinstance(y, Node))
    return _plus(graph, y, x)


@means(operator.mul)
def _times(graph: Graph, x: Node | float, y: Node | float) -> Node:
    if isinstance(x, Node):
        return _multiply(graph, x, y) if isinstance(y, Node) else _activate(graph, x, LINEAR, y)
    require(isinstance(y, Node))
    return _times(graph, y, x)


@means(operator.neg)
def _negative(graph: Graph, x: Node) -> Node:
    return _activate(graph, x, LINEAR, -1)


@means(operator.sub)
def _minus(graph: Graph, x: Node | float, y: Node | float) -> Node:
    return _plus(graph, x, _negative(graph, y) if isinstance(y, Node) else -y)


@means(operator.truediv)
def _divided(graph: Graph, x: Node, y: float) -> Node:
    return _activate(graph, x, LINEAR, 1 / y)


@means(paddle.add)
def _add(graph: Graph, x: Node, y: Node, name: str | None = None) -> Node:
    return _broadcast(graph, operations.Sum(), x, y)


@means(paddle.multiply)
def _multiply(graph: Graph, x: Node, y: Node, name: str | None = None) -> Node:
    return _broadcast(graph, operations.Multiplication(), x, y)


@means(paddle.scale)
def _scale(graph: Graph, x: Node, scale: float = 1.0, bias: float = 0.0) -> Node:
    return _activate(graph, x, LINEAR, scale, bias)


@means(F.dropout)
def _dropout(
    graph: Graph,
    x: Node,
    p: float = 0.5,
    axis: Any = None,
    training: bool = True,
    *,
    inplace: bool = False,
    mode: str = "upscale_in_train",
    name: str | None = None,
) -> Node:
    """It draws the very numbers that Paddle's would."""
    require(not inplace and mode in ("upscale_in_train", "downscale_in_infer") and 0 <= p < 1)
    upscales = mode == "upscale_in_train"
    if p == 0:
        return x
    if not training:
        return apply(graph, paddle.reshape, x, x.shape) if upscales else apply(graph, operator.mul, x, 1 - p)
    kept_axes = range(len(x.shape)) if axis is None else [axis] if isinstance(axis, int) else wholes(axis)
    require(set(kept_axes) <= set(range(len(x.shape))) and kept_axes)
    shape = [length if number in kept_axes else 1 for number, length in enumerate(x.shape)]

    def draw() -> paddle.Tensor:
        # Whole numbers take the same bits from the generator as fractions do, in half the time.
        is_kept = paddle.randint(0, _CHANCES, shape, "int32").numpy() >= round(p * _CHANCES)
        return sharing(np.multiply(is_kept, np.float32(1 / (1 - p) if upscales else 1), out=empty(shape)))

    return apply(graph, paddle.multiply, x, graph.drawn(shape, draw))


@means(F.dropout2d)
def _dropout2d(
    graph: Graph, x: Node, p: float = 0.5, training: bool = True, data_format: str = "NCHW", name: str | None = None
) -> Node:
    require(data_format == "NCHW" and len(x.shape) == 4)
    return _dropout(graph, x, p, [0, 1], training)


DRAWING.update((_dropout, _dropout2d))
