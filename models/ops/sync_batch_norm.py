"""BatchNorm on the statistics of all ranks' samples, in few kernel calls, since a device waits for each to be made.

Paddle's kernel for given statistics does most of the work. It computes (x - mean) / sqrt(variance) * scale + shift in
one pass, and in float32 even for 16-bit maps. Its gradient takes the statistics for constants, and
`_ThroughStatistics` adds what that leaves out.
"""

import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F

from psenet.system.tensors import constant


class Peers(Protocol):
    def all_reduce(self, *tensors: paddle.Tensor) -> None: ...


def forward(layer: nn.Layer, peers: Peers, x: paddle.Tensor) -> paddle.Tensor:
    """What any of Paddle's BatchNorm layers would give in training, if it had the samples of all ranks."""
    weight = _filled(layer, 1) if layer.weight is None else layer.weight
    bias = _filled(layer, 0) if layer.bias is None else layer.bias
    with paddle.amp.auto_cast(enable=False):
        statistics = _measure(layer, peers, x.detach())
        _update_running_statistics(layer, statistics)
        if not x.stop_gradient:
            weight, bias = _ThroughStatistics.apply(x, weight, bias, layer, peers, statistics)
        y = _normalise(x, statistics.mean, statistics.variance, weight, bias, layer._epsilon, _layout(layer))
    activation = getattr(layer, "_act", None)  # the legacy layer's
    return getattr(F, activation)(y) if activation else y


@dataclass(frozen=True)
class _Statistics:
    """Over all ranks. Each has the shape (channels,)."""

    mean: paddle.Tensor
    variance: paddle.Tensor
    #: Of the values in a channel. Sending it along with this sign spares the backward pass a kernel.
    minus_count: paddle.Tensor


def _measure(layer: nn.Layer, peers: Peers, x: paddle.Tensor) -> _Statistics:
    """The mean comes first, since plain sums of squares would lose a small variance beside a large mean."""
    layout = _layout(layer)
    axis = 1 if layout == "NCHW" else x.ndim - 1
    others = [dimension for dimension in range(x.ndim) if dimension != axis]
    if x.dtype != layer._mean.dtype:
        x = x.astype(layer._mean.dtype)
    own_count = math.prod(x.shape) // x.shape[axis]
    totals = paddle.stack([x.sum(others), _filled(layer, own_count), _filled(layer, -own_count)])
    peers.all_reduce(totals)
    total, count, minus_count = totals.unbind()
    mean = total / count
    deviations = _normalise(x, mean, count, _filled(layer, 1), _filled(layer, 0), 0.0, layout)  # over sqrt(count)
    variance = deviations.square().sum(others)
    peers.all_reduce(variance)
    return _Statistics(mean, variance, minus_count)


@paddle.no_grad()
def _update_running_statistics(layer: nn.Layer, statistics: _Statistics) -> None:
    share = _filled(layer, 1 - layer._momentum)
    layer._mean.lerp_(statistics.mean, share)
    layer._variance.lerp_(statistics.variance, share)


class _ThroughStatistics(paddle.autograd.PyLayer):
    """Hands the weight and the bias on, and gives `x` the gradient that reaches it through the mean and the variance.

    With z for the standardised x, that is -(z * mean(dy * z) + mean(dy)) * weight / sqrt(variance). This rank's sums
    of dy * z and of dy are the gradients of the weight and of the bias, so they need no pass of their own.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: paddle.Tensor,
        weight: paddle.Tensor,
        bias: paddle.Tensor,
        layer: nn.Layer,
        peers: Peers,
        statistics: _Statistics,
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        ctx.save_for_backward(x, weight, bias)
        ctx.layer = layer
        ctx.peers = peers
        ctx.statistics = statistics
        # Views that take no kernel. Paddle would take what `detach` gives for an input that was changed in place.
        return weight._slice(0, len(weight)), bias._slice(0, len(bias))

    @staticmethod
    def backward(ctx: Any, of_weight: paddle.Tensor, of_bias: paddle.Tensor) -> tuple[paddle.Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensor()
        layer = ctx.layer
        statistics = ctx.statistics
        sums = paddle.stack([of_weight, of_bias])
        ctx.peers.all_reduce(sums)
        zeros = _filled(layer, 0)
        factor = weight / statistics.minus_count
        scale, shift = _normalise(sums, zeros, statistics.variance, factor, zeros, layer._epsilon, "NCHW").unbind()
        of_x = _normalise(x, statistics.mean, statistics.variance, scale, shift, layer._epsilon, _layout(layer))
        return of_x, None if weight.stop_gradient else of_weight, None if bias.stop_gradient else of_bias


def _normalise(
    x: paddle.Tensor,
    mean: paddle.Tensor,
    variance: paddle.Tensor,
    scale: paddle.Tensor,
    shift: paddle.Tensor,
    epsilon: float,
    layout: str,
) -> paddle.Tensor:
    return F.batch_norm(
        x, mean, variance, scale, shift, training=True, epsilon=epsilon, data_format=layout, use_global_stats=True
    )


def _layout(layer: nn.Layer) -> str:
    """Paddle's kernel knows channels first and channels last by these names, for any number of axes."""
    given = getattr(layer, "_data_format", None) or layer._data_layout
    return "NCHW" if given.startswith("NC") else "NHWC"


def _filled(layer: nn.Layer, value: float) -> paddle.Tensor:
    """The same value for each channel."""
    dtype = np.float64 if layer._mean.dtype == paddle.float64 else np.float32
    return constant(np.full(layer._mean.shape, value, dtype))
