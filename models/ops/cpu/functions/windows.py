"""Convolutions, pooling and resizing."""

import math
from typing import Any

import numpy as np
from paddle.nn import functional as F

from psenet.models.ops.cpu import kernels, onednn, operations, resampling
from psenet.models.ops.cpu.functions.meanings import (
    means,
    pair,
    require,
    whole,
    wholes,
)
from psenet.models.ops.cpu.functions.shapes import mean_over
from psenet.models.ops.cpu.graph import Graph, Node
from psenet.models.ops.cpu.onednn import Window


def _window(x: Node, size: Any, stride: Any, padding: Any, dilation: Any = 1) -> Window:
    require(len(x.shape) == 4)
    window = Window(pair(size), pair(stride), dilation=pair(dilation))
    require(min(*window.size, *window.stride, *window.dilation) > 0)
    if isinstance(padding, str) and padding.upper() == "VALID":
        return window
    if isinstance(padding, str):
        require(padding.upper() == "SAME")
        window = window._replace(dilation=(1, 1))  # as Paddle does
        axes = zip(x.shape[2:], window.size, window.stride, strict=True)
        totals = [max(0, (-(-length // step) - 1) * step + side - length) for length, side, step in axes]
        padding = [part for total in totals for part in (total // 2, total - total // 2)]
    sides = [whole(padding)] * 2 if isinstance(padding, int) else wholes(padding)
    top, bottom, left, right = sides if len(sides) == 4 else np.repeat(sides, 2).tolist()
    require(min(sides) >= 0)
    window = window._replace(before=(top, left), after=(bottom, right))
    require(not window.can_miss_the_map)
    return window


@means(F.conv2d)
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
    require(data_format == "NCHW" and x.shape[1] == weight.shape[1] * groups and outputs % groups == 0)
    require(bias is None or bias.shape == (outputs,))
    inputs = [x, weight, bias] if bias else [x, weight]
    return graph.add(operations.Convolution(window, groups), window.shape_after(x.shape, outputs), inputs)


@means(F.conv._conv_nd)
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


@means(F.conv2d_transpose)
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
    require(data_format == "NCHW" and output_size is None and not isinstance(padding, str))
    window = _window(x, weight.shape[2:], stride, padding, dilation)
    require(not window.skips)
    outputs = weight.shape[1] * groups
    require(x.shape[1] == weight.shape[0] and x.shape[1] % groups == 0 and (bias is None or bias.shape == (outputs,)))
    size = []
    for length, extra, side, step, before, after, gap in zip(x.shape[2:], pair(output_padding), *window, strict=True):
        require(0 <= extra < step)
        size.append((length - 1) * step + (side - 1) * gap + 1 - before - after + extra)
    operation = operations.Convolution(window, groups, (size[0], size[1]))
    return graph.add(operation, (x.shape[0], outputs, *size), [x, weight, bias] if bias else [x, weight])


def _pool(graph: Graph, algorithm: int, x: Node, size: Any, stride: Any, padding: Any, ceil_mode: bool) -> Node:
    window = _window(x, size, stride or size, padding)
    require(not (ceil_mode and (isinstance(padding, str) or algorithm == onednn.MEAN)))
    afters = []
    for length, side, step, before, after, _ in zip(x.shape[2:], *window, strict=True):
        require(length + before + after >= side)
        afters.append(after + (-(length + before + after - side) % step if ceil_mode else 0))
    window = window._replace(after=(afters[0], afters[1]))
    require(not window.can_miss_the_map)
    require(algorithm != onednn.MEAN or window.before == window.after)
    return graph.add(operations.Pooling(algorithm, window), window.shape_after(x.shape, x.shape[1]), [x])


@means(F.max_pool2d)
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
    require(data_format == "NCHW" and not return_mask)
    return _pool(graph, onednn.MAXIMUM, x, kernel_size, stride, padding, ceil_mode)


@means(F.avg_pool2d)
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
    require(data_format == "NCHW" and divisor_override is None)
    algorithm = onednn.MEAN_WITHOUT_PADDING if exclusive else onednn.MEAN
    return _pool(graph, algorithm, x, kernel_size, stride, padding, ceil_mode)


@means(F.adaptive_avg_pool2d)
def _adaptive_avg_pool2d(
    graph: Graph, x: Node, output_size: Any, data_format: str = "NCHW", name: str | None = None
) -> Node:
    size = pair(output_size)
    require(data_format == "NCHW" and len(x.shape) == 4)
    if size == (1, 1):
        return mean_over(graph, x, (2, 3), keepdim=True)
    return graph.add(operations.Resizing(resampling.averages, size), (*x.shape[:2], *size), [x])


@means(F.interpolate, F.upsample)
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
    require(len(x.shape) == 4 and data_format in (None, "NCHW") and (size is None) != (scale_factor is None))
    if size is None:
        factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * 2
        size = [length * factor for length, factor in zip(x.shape[2:], factors, strict=True)]
        # Else Paddle goes by the factor, and not by the sizes.
        require(all(float(factor).is_integer() or math.log2(factor).is_integer() for factor in factors))
        require(all(float(length).is_integer() for length in size))
        size = [int(length) for length in size]
    require(not isinstance(size, int) and isinstance(align_corners, bool) and align_mode in (0, 1))
    size = pair(size)
    require(all(after > 1 or before == 1 for before, after in zip(x.shape[2:], size, strict=True)))
    by_mode = {
        ("nearest", False): resampling.nearest,
        ("bilinear", False): resampling.from_the_corner if align_mode else kernels.bilinear,
        ("bilinear", True): resampling.corner_to_corner,
    }
    method = by_mode[mode.lower(), align_corners]
    return graph.add(operations.Resizing(method, size), (*x.shape[:2], *size), [x])


@means(F.pixel_shuffle)
def _pixel_shuffle(
    graph: Graph, x: Node, upscale_factor: int, data_format: str = "NCHW", name: str | None = None
) -> Node:
    batch, channels, height, width = x.shape
    factor = whole(upscale_factor)
    require(data_format == "NCHW" and channels % factor**2 == 0)
    return graph.add(
        operations.PixelShuffle(factor), (batch, channels // factor**2, height * factor, width * factor), [x]
    )
