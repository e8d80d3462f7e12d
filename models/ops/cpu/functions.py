"""What Paddle's functions add to a graph. Each has Paddle's signature, and refuses any option that it does not know.

Whatever they refuse or raise, the call runs in Paddle instead, so wrong arguments get Paddle's own error.
"""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.nn import functional as F

from psenet.models.ops.cpu import kernels, onednn, operations, resampling
from psenet.models.ops.cpu.graph import Call, Graph, Node, Unsupported
from psenet.models.ops.cpu.library import Eltwise, empty
from psenet.models.ops.cpu.onednn import LINEAR, Window
from psenet.system.tensors import sharing

#: By the id of Paddle's function.
MEANINGS: dict[int, Callable[..., Any]] = {}
_CHANCES = 2**30
#: Those that draw numbers. They note calls that would give the same result again, in the place of their own.
_DRAWING: set[Callable[..., Any]] = set()


def apply(graph: Graph, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call one of Paddle's functions on nodes."""
    meaning = MEANINGS[id(function)]
    try:
        result = meaning(graph, *arguments, **keywords)
    except (Unsupported, Exception):
        raise graph.refuse(f"{function.__name__} with these arguments") from None
    if meaning not in _DRAWING:
        graph.calls.append(Call(function, arguments, keywords, result))
    return result


def _means(*functions: Callable[..., Any]) -> Callable[[Any], Any]:
    def register(meaning: Any) -> Any:
        MEANINGS.update(dict.fromkeys(map(id, functions), meaning))
        return meaning

    return register


def _require(condition: object) -> None:
    if not condition:
        raise Unsupported


def _whole(value: Any) -> int:
    """Or a tensor of one."""
    if isinstance(value, Node):
        (value,) = _wholes(value)
    _require(not isinstance(value, bool))
    return operator.index(value)


def _wholes(values: Any) -> list[int]:
    if isinstance(values, Node):
        _require(values.tensor.dtype in (paddle.int32, paddle.int64) and math.prod(values.shape) < 10)
        values = values.tensor.numpy().reshape(-1)
    return [_whole(value) for value in values]


def _pair(value: Any) -> tuple[int, int]:
    first, second = [_whole(value)] * 2 if isinstance(value, int) else _wholes(value)
    return first, second


def _axis(x: Node, axis: Any, extra: int = 0) -> int:
    count = len(x.shape) + extra
    _require(-count <= _whole(axis) < count)
    return _whole(axis) % count


def _filled(graph: Graph, given: Node | None, shape: Sequence[int], value: float) -> Node:
    node = given or graph.drawn(shape, partial(paddle.full, shape, value, "float32"))
    _require(math.prod(node.shape) == math.prod(shape))
    return node


def _same(graph: Graph, x: Node) -> Node:
    """Another tensor with the same values."""
    return graph.add(operations.Transposition(tuple(range(len(x.shape)))), x.shape, [x])


# Convolutions and pooling


def _window(x: Node, size: Any, stride: Any, padding: Any, dilation: Any = 1) -> Window:
    _require(len(x.shape) == 4)
    window = Window(_pair(size), _pair(stride), dilation=_pair(dilation))
    _require(min(*window.size, *window.stride, *window.dilation) > 0)
    if isinstance(padding, str) and padding.upper() == "VALID":
        return window
    if isinstance(padding, str):
        _require(padding.upper() == "SAME")
        window = window._replace(dilation=(1, 1))  # as Paddle does
        axes = zip(x.shape[2:], window.size, window.stride, strict=True)
        totals = [max(0, (-(-length // step) - 1) * step + side - length) for length, side, step in axes]
        padding = [part for total in totals for part in (total // 2, total - total // 2)]
    sides = [_whole(padding)] * 2 if isinstance(padding, int) else _wholes(padding)
    top, bottom, left, right = sides if len(sides) == 4 else np.repeat(sides, 2).tolist()
    _require(min(sides) >= 0)
    window = window._replace(before=(top, left), after=(bottom, right))
    _require(not window.can_miss_the_map)
    return window


@_means(F.conv2d)
def _conv2d(
    graph: Graph,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Node:
    window = _window(x, weight.shape[2:], stride, padding, dilation)
    outputs = weight.shape[0]
    _require(data_format == "NCHW" and x.shape[1] == weight.shape[1] * groups and outputs % groups == 0)
    _require(bias is None or bias.shape == (outputs,))
    inputs = [x, weight, bias] if bias else [x, weight]
    return graph.add(operations.Convolution(window, groups), window.shape_after(x.shape, outputs), inputs)


@_means(F.conv._conv_nd)
def _conv_nd(
    graph: Graph,
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Any,
    padding: Any,
    padding_algorithm: str,
    dilation: Any,
    groups: int,
    data_format: str,
    channel_dim: int = 1,
    op_type: str = "conv2d",
    use_cudnn: bool = True,
) -> Node:
    padding = padding if padding_algorithm == "EXPLICIT" else padding_algorithm
    return _conv2d(graph, x, weight, bias, stride, padding, dilation, groups, data_format)


@_means(F.conv2d_transpose)
def _conv2d_transpose(
    graph: Graph,
    x: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    output_size: Any = None,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Node:
    _require(data_format == "NCHW" and output_size is None and not isinstance(padding, str))
    window = _window(x, weight.shape[2:], stride, padding, dilation)
    _require(not window.skips)
    outputs = weight.shape[1] * groups
    _require(x.shape[1] == weight.shape[0] and x.shape[1] % groups == 0 and (bias is None or bias.shape == (outputs,)))
    size = []
    for length, extra, side, step, before, after, gap in zip(x.shape[2:], _pair(output_padding), *window, strict=True):
        _require(0 <= extra < step)
        size.append((length - 1) * step + (side - 1) * gap + 1 - before - after + extra)
    operation = operations.Convolution(window, groups, (size[0], size[1]))
    return graph.add(operation, (x.shape[0], outputs, *size), [x, weight, bias] if bias else [x, weight])


def _pool(graph: Graph, algorithm: int, x: Node, size: Any, stride: Any, padding: Any, ceil_mode: bool) -> Node:
    window = _window(x, size, stride or size, padding)
    _require(not (ceil_mode and (isinstance(padding, str) or algorithm == onednn.MEAN)))
    afters = []
    for length, side, step, before, after, _ in zip(x.shape[2:], *window, strict=True):
        _require(length + before + after >= side)
        afters.append(after + (-(length + before + after - side) % step if ceil_mode else 0))
    window = window._replace(after=(afters[0], afters[1]))
    _require(not window.can_miss_the_map)
    _require(algorithm != onednn.MEAN or window.before == window.after)
    return graph.add(operations.Pooling(algorithm, window), window.shape_after(x.shape, x.shape[1]), [x])


@_means(F.max_pool2d)
def _max_pool2d(
    graph: Graph,
    x: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    return_mask: bool = False,
    ceil_mode: bool = False,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Node:
    _require(data_format == "NCHW" and not return_mask)
    return _pool(graph, onednn.MAXIMUM, x, kernel_size, stride, padding, ceil_mode)


@_means(F.avg_pool2d)
def _avg_pool2d(
    graph: Graph,
    x: Node,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    exclusive: bool = True,
    divisor_override: Any = None,
    data_format: str = "NCHW",
    name: str | None = None,
) -> Node:
    _require(data_format == "NCHW" and divisor_override is None)
    algorithm = onednn.MEAN_WITHOUT_PADDING if exclusive else onednn.MEAN
    return _pool(graph, algorithm, x, kernel_size, stride, padding, ceil_mode)


@_means(F.adaptive_avg_pool2d)
def _adaptive_avg_pool2d(
    graph: Graph, x: Node, output_size: Any, data_format: str = "NCHW", name: str | None = None
) -> Node:
    size = _pair(output_size)
    _require(data_format == "NCHW" and len(x.shape) == 4)
    if size == (1, 1):
        return _mean(graph, x, (2, 3), keepdim=True)
    return graph.add(operations.Resizing(resampling.averages, size), (*x.shape[:2], *size), [x])


@_means(F.interpolate, F.upsample)
def _interpolate(
    graph: Graph,
    x: Node,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
    align_mode: int = 0,
    data_format: str | None = None,
    *,
    name: str | None = None,
) -> Node:
    _require(len(x.shape) == 4 and data_format in (None, "NCHW") and (size is None) != (scale_factor is None))
    if size is None:
        factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * 2
        size = [length * factor for length, factor in zip(x.shape[2:], factors, strict=True)]
        # Else Paddle goes by the factor, and not by the sizes.
        _require(all(float(factor).is_integer() or math.log2(factor).is_integer() for factor in factors))
        _require(all(float(length).is_integer() for length in size))
        size = [int(length) for length in size]
    _require(not isinstance(size, int) and isinstance(align_corners, bool) and align_mode in (0, 1))
    size = _pair(size)
    _require(all(after > 1 or before == 1 for before, after in zip(x.shape[2:], size, strict=True)))
    by_mode = {
        ("nearest", False): resampling.nearest,
        ("bilinear", False): resampling.from_the_corner if align_mode else kernels.bilinear,
        ("bilinear", True): resampling.corner_to_corner,
    }
    method = by_mode[mode.lower(), align_corners]
    return graph.add(operations.Resizing(method, size), (*x.shape[:2], *size), [x])


@_means(F.pixel_shuffle)
def _pixel_shuffle(
    graph: Graph, x: Node, upscale_factor: int, data_format: str = "NCHW", name: str | None = None
) -> Node:
    batch, channels, height, width = x.shape
    factor = _whole(upscale_factor)
    _require(data_format == "NCHW" and channels % factor**2 == 0)
    return graph.add(
        operations.PixelShuffle(factor), (batch, channels // factor**2, height * factor, width * factor), [x]
    )


# Normalisation and products


@_means(F.batch_norm)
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
    _require(data_format == "NCHW" and len(x.shape) == 4 and (training or use_global_stats is not False))
    uses_batch = training and not use_global_stats
    _require(not uses_batch or math.prod(x.shape) > x.shape[1])  # Paddle hands a lone value on as it is
    vectors = [
        _filled(graph, weight, x.shape[1:2], 1),
        _filled(graph, bias, x.shape[1:2], 0),
        running_mean,
        running_var,
    ]
    _require(all(vector.shape == x.shape[1:2] for vector in vectors))
    _require(all(stored.tensor is not None and not stored.wants for stored in vectors[2:]))
    return graph.add(operations.BatchNorm(epsilon, float(momentum) if uses_batch else None), x.shape, [x, *vectors])


@_means(F.layer_norm)
def _layer_norm(
    graph: Graph,
    x: Node,
    normalized_shape: Any,
    weight: Node | None = None,
    bias: Node | None = None,
    epsilon: float = 1e-5,
    name: str | None = None,
) -> Node:
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(_wholes(normalized_shape))
    _require(len(shape) < len(x.shape) and x.shape[-len(shape) :] == shape)
    inputs = [x, _filled(graph, weight, shape, 1), _filled(graph, bias, shape, 0)]
    return graph.add(operations.LayerNorm(epsilon), x.shape, inputs)


@_means(F.softmax)
def _softmax(graph: Graph, x: Node, axis: int = -1, dtype: Any = None, name: str | None = None) -> Node:
    _require(dtype is None)
    axis = _axis(x, axis)
    if axis == len(x.shape) - 1:
        return graph.add(operations.Softmax(), x.shape, [x])
    order = [*range(axis), *range(axis + 1, len(x.shape)), axis]
    return _transpose(graph, _softmax(graph, _transpose(graph, x, order)), np.argsort(order))


@_means(F.linear)
def _linear(graph: Graph, x: Node, weight: Node, bias: Node | None = None, name: str | None = None) -> Node:
    inputs, outputs = weight.shape
    _require(len(x.shape) > 1 and x.shape[-1] == inputs and (bias is None or bias.shape == (outputs,)))
    return graph.add(operations.Product(), (*x.shape[:-1], outputs), [x, weight, bias] if bias else [x, weight])


@_means(paddle.matmul, operator.matmul)
def _matmul(
    graph: Graph, x: Node, y: Node, transpose_x: bool = False, transpose_y: bool = False, name: str | None = None
) -> Node:
    def turned(node: Node) -> Node:
        return _transpose(graph, node, [*range(len(node.shape) - 2), -1, -2])

    _require(min(len(x.shape), len(y.shape)) > 1)
    x = turned(x) if transpose_x else x
    y = turned(y) if transpose_y else y
    _require(x.shape[-1] == y.shape[-2] and y.shape[:-2] in ((), x.shape[:-2]))
    return graph.add(operations.Product(), (*x.shape[:-1], y.shape[-1]), [x, y])


@_means(paddle.bmm)
def _bmm(graph: Graph, x: Node, y: Node, name: str | None = None) -> Node:
    _require(len(x.shape) == len(y.shape) == 3)
    return _matmul(graph, x, y)


# Functions of each value


def _activate(graph: Graph, x: Node, algorithm: int, alpha: float = 0, beta: float = 0) -> Node:
    return graph.add(operations.Activation(Eltwise(algorithm, float(alpha), float(beta))), x.shape, [x])


def _plain_activation(*function: Any) -> Callable[..., Node]:
    return lambda graph, x, name=None: _activate(graph, x, *function)


_means(F.relu)(_plain_activation(onednn.RECTIFY))
_means(F.relu6)(_plain_activation(onednn.CLIP, 0, 6))
_means(F.hardswish)(_plain_activation(onednn.HARDSWISH, 1 / 6, 0.5))
_means(F.sigmoid, paddle.Tensor.sigmoid)(_plain_activation(onednn.SIGMOID))
_means(F.tanh, paddle.tanh)(_plain_activation(onednn.TANH))
_means(F.swish)(_plain_activation(onednn.SWISH, 1))
_means(F.mish)(_plain_activation(onednn.MISH))


@_means(F.silu)
def _silu(graph: Graph, x: Node, inplace: bool = False, name: str | None = None) -> Node:
    _require(not inplace)
    return _activate(graph, x, onednn.SWISH, 1)


@_means(F.leaky_relu)
def _leaky_relu(graph: Graph, x: Node, negative_slope: float = 0.01, name: str | None = None) -> Node:
    _require(0 < negative_slope <= 1)
    return _activate(graph, x, onednn.RECTIFY, negative_slope)


@_means(F.prelu)
def _prelu(graph: Graph, x: Node, weight: Node, data_format: str = "NCHW", name: str | None = None) -> Node:
    _require(data_format == "NCHW" and weight.shape in ((1,), x.shape[1:2]))
    slopes = _reshape(graph, weight, [-1, *[1] * (len(x.shape) - 2)])
    above = _activate(graph, x, onednn.RECTIFY)
    return _add(graph, _multiply(graph, _add(graph, _negative(graph, above), x), slopes), above)


@_means(F.elu)
def _elu(graph: Graph, x: Node, alpha: float = 1.0, name: str | None = None) -> Node:
    _require(alpha > 0)
    return _activate(graph, x, onednn.ELU, alpha)


@_means(F.hardsigmoid)
def _hardsigmoid(graph: Graph, x: Node, slope: float = 0.1666667, offset: float = 0.5, name: str | None = None) -> Node:
    return _activate(graph, x, onednn.HARDSIGMOID, slope, offset)


@_means(F.gelu)
def _gelu(graph: Graph, x: Node, approximate: bool | str = False, name: str | None = None) -> Node:
    by_tanh = {True: True, "tanh": True, False: False, "none": False}[approximate]
    return _activate(graph, x, onednn.GELU_TANH if by_tanh else onednn.GELU)


def _broadcast(graph: Graph, operation: operations.Operation, x: Node, y: Node) -> Node:
    shape = x.shape if x.shape == y.shape else np.broadcast_shapes(x.shape, y.shape)
    _require(shape in (x.shape, y.shape))
    return graph.add(operation, shape, [x, y] if x.shape == shape else [y, x])


@_means(operator.add)
def _plus(graph: Graph, x: Node | float, y: Node | float) -> Node:
    if isinstance(x, Node):
        return _add(graph, x, y) if isinstance(y, Node) else _activate(graph, x, LINEAR, 1, y)
    _require(isinstance(y, Node))
    return _plus(graph, y, x)


@_means(operator.mul)
def _times(graph: Graph, x: Node | float, y: Node | float) -> Node:
    if isinstance(x, Node):
        return _multiply(graph, x, y) if isinstance(y, Node) else _activate(graph, x, LINEAR, y)
    _require(isinstance(y, Node))
    return _times(graph, y, x)


@_means(operator.neg)
def _negative(graph: Graph, x: Node) -> Node:
    return _activate(graph, x, LINEAR, -1)


@_means(operator.sub)
def _minus(graph: Graph, x: Node | float, y: Node | float) -> Node:
    return _plus(graph, x, _negative(graph, y) if isinstance(y, Node) else -y)


@_means(operator.truediv)
def _divided(graph: Graph, x: Node, y: float) -> Node:
    return _activate(graph, x, LINEAR, 1 / y)


@_means(paddle.add)
def _add(graph: Graph, x: Node, y: Node, name: str | None = None) -> Node:
    return _broadcast(graph, operations.Sum(), x, y)


@_means(paddle.multiply)
def _multiply(graph: Graph, x: Node, y: Node, name: str | None = None) -> Node:
    return _broadcast(graph, operations.Multiplication(), x, y)


@_means(paddle.scale)
def _scale(graph: Graph, x: Node, scale: float = 1.0, bias: float = 0.0) -> Node:
    return _activate(graph, x, LINEAR, scale, bias)


@_means(F.dropout)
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
    _require(not inplace and mode in ("upscale_in_train", "downscale_in_infer") and 0 <= p < 1)
    upscales = mode == "upscale_in_train"
    if p == 0:
        return x
    if not training:
        return apply(graph, paddle.reshape, x, x.shape) if upscales else apply(graph, operator.mul, x, 1 - p)
    kept_axes = range(len(x.shape)) if axis is None else [axis] if isinstance(axis, int) else _wholes(axis)
    _require(set(kept_axes) <= set(range(len(x.shape))) and kept_axes)
    shape = [length if number in kept_axes else 1 for number, length in enumerate(x.shape)]

    def draw() -> paddle.Tensor:
        # Whole numbers take the same bits from the generator as fractions do, in half the time.
        is_kept = paddle.randint(0, _CHANCES, shape, "int32").numpy() >= round(p * _CHANCES)
        return sharing(np.multiply(is_kept, np.float32(1 / (1 - p) if upscales else 1), out=empty(shape)))

    return apply(graph, paddle.multiply, x, graph.drawn(shape, draw))


@_means(F.dropout2d)
def _dropout2d(
    graph: Graph, x: Node, p: float = 0.5, training: bool = True, data_format: str = "NCHW", name: str | None = None
) -> Node:
    _require(data_format == "NCHW" and len(x.shape) == 4)
    return _dropout(graph, x, p, [0, 1], training)


_DRAWING.update((_dropout, _dropout2d))


# Shapes


@_means(paddle.mean)
def _mean(graph: Graph, x: Node, axis: Any = None, keepdim: bool = False, name: str | None = None) -> Node:
    axes = tuple(sorted({_axis(x, one) for one in ([axis] if isinstance(axis, int) else axis)}))
    _require(axes)
    shape = [1 if number in axes else length for number, length in enumerate(x.shape)]
    mean = graph.add(operations.Mean(axes), shape, [x])
    return mean if keepdim else _reshape(graph, mean, [n for number, n in enumerate(shape) if number not in axes])


@_means(paddle.concat)
def _concat(graph: Graph, x: Sequence[Node], axis: int = 0, name: str | None = None) -> Node:
    axis = _axis(x[0], axis)
    before, after = x[0].shape[:axis], x[0].shape[axis + 1 :]
    _require(all(part.shape == (*before, part.shape[axis], *after) for part in x))
    return graph.add(operations.Concatenation(axis), (*before, sum(part.shape[axis] for part in x), *after), x)


@_means(paddle.reshape)
def _reshape(graph: Graph, x: Node, shape: Any, name: str | None = None) -> Node:
    lengths = [length or x.shape[number] for number, length in enumerate(_wholes(shape))]
    if -1 in lengths:
        lengths[lengths.index(-1)] = math.prod(x.shape) // -math.prod(lengths)
    _require(math.prod(lengths) == math.prod(x.shape))
    return _same(graph, x) if tuple(lengths) == x.shape else graph.add(operations.Reshape(tuple(lengths)), lengths, [x])


@_means(paddle.flatten)
def _flatten(graph: Graph, x: Node, start_axis: int = 0, stop_axis: int = -1, name: str | None = None) -> Node:
    first, last = _axis(x, start_axis), _axis(x, stop_axis)
    _require(first <= last)
    return _reshape(graph, x, [*x.shape[:first], -1, *x.shape[last + 1 :]])


@_means(paddle.unsqueeze)
def _unsqueeze(graph: Graph, x: Node, axis: Any, name: str | None = None) -> Node:
    for one in [axis] if isinstance(axis, int) else axis:
        place = _axis(x, one, extra=1)
        x = _reshape(graph, x, [*x.shape[:place], 1, *x.shape[place:]])
    return x


@_means(paddle.squeeze)
def _squeeze(graph: Graph, x: Node, axis: Any, name: str | None = None) -> Node:
    axes = {_axis(x, one) for one in ([axis] if isinstance(axis, int) else axis)}
    _require(axes)
    return _reshape(graph, x, [length for number, length in enumerate(x.shape) if length > 1 or number not in axes])


@_means(paddle.transpose)
def _transpose(graph: Graph, x: Node, perm: Any, name: str | None = None) -> Node:
    order = tuple(_axis(x, axis) for axis in perm)
    _require(sorted(order) == list(range(len(x.shape))))
    return graph.add(operations.Transposition(order), [x.shape[axis] for axis in order], [x])


@_means(operator.getitem)
def _index(graph: Graph, x: Node, index: Any) -> Node:
    parts = list(index) if isinstance(index, tuple) else [index]
    _require(not any(isinstance(part, Node) and part.shape for part in parts))  # those would keep their axis
    place = parts.index(...) if ... in parts else len(parts)
    parts[place : place + 1] = [slice(None)] * (len(x.shape) - len(parts) + (... in parts))
    chosen = [
        range(length)[part if isinstance(part, slice) else _whole(part)]
        for length, part in zip(x.shape, parts, strict=True)
    ]
    ranges = [one if isinstance(one, range) else range(one, one + 1) for one in chosen]
    _require(all(one.step > 0 for one in ranges))
    operation = operations.Slice(tuple(slice(one.start, one.stop, one.step) for one in ranges))
    part = graph.add(operation, [len(one) for one in ranges], [x])
    shape = [len(one) for one in chosen if isinstance(one, range)]
    return part if len(shape) == len(ranges) else _reshape(graph, part, shape)


@_means(paddle.split)
def _split(graph: Graph, x: Node, num_or_sections: Any, axis: int = 0, name: str | None = None) -> list[Node]:
    axis = _axis(x, axis)
    total = x.shape[axis]
    if isinstance(num_or_sections, int):
        lengths = [total // num_or_sections] * num_or_sections
    else:
        lengths = _wholes(num_or_sections)
        lengths = [total - sum(lengths) - 1 if length == -1 else length for length in lengths]
    _require(sum(lengths) == total and min(lengths) > 0)
    ends = np.cumsum(lengths).tolist()
    whole = (slice(None),) * axis
    return [_index(graph, x, (*whole, slice(end - length, end))) for length, end in zip(lengths, ends, strict=True)]


@_means(paddle.chunk)
def _chunk(graph: Graph, x: Node, chunks: int, axis: int = 0, name: str | None = None) -> list[Node]:
    return _split(graph, x, _whole(chunks), axis)


# Paddle's own layers find some functions in this module, which may have other objects by the same names.
for _name, _twin in vars(sys.modules["paddle.tensor"]).items():
    if _meaning := MEANINGS.get(id(vars(paddle).get(_name))):
        MEANINGS[id(_twin)] = _meaning
