"""BatchNorm's modes. Set them before building the optimizer, which notes the parameters."""

import copy
import math
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import paddle
from paddle import nn

from psenet.models.ops.layers import FoldableNorm

_BATCH_NORMS = (nn.BatchNorm1D, nn.BatchNorm2D, nn.BatchNorm3D, nn.BatchNorm, nn.SyncBatchNorm)


class Peers(Protocol):
    rank: int
    size: int

    def all_reduce(self, *tensors: paddle.Tensor) -> None: ...


def freeze(layer: nn.Layer) -> None:
    """Keep all of a layer's weights and statistics as they are."""
    freeze_batch_norm(layer)
    for parameter in layer.parameters():
        parameter.stop_gradient = True


def freeze_batch_norm(model: nn.Layer) -> None:
    """Make every BatchNorm a fixed affine map of its stored statistics, in training mode too."""
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, _BATCH_NORMS):
            layer._use_global_stats = True  # Paddle offers this switch only in the constructor
            for parameter in layer.parameters():
                parameter.stop_gradient = True


def synchronise_batch_norm(model: nn.Layer, peers: Peers) -> None:
    """Have every BatchNorm that is not frozen train on the statistics of all ranks' samples together.

    Paddle's own SyncBatchNorm has no kernel but the GPU's, and from 3.0 on that one may silently skip the exchange.
    """
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, _BATCH_NORMS) and not getattr(layer, "_use_global_stats", False):
            layer.forward = partial(_synchronised_forward, layer, peers)


def _synchronised_forward(layer: nn.Layer, peers: Peers, x: paddle.Tensor) -> paddle.Tensor:
    if not layer.training:
        return type(layer).forward(layer, x)
    layout = getattr(layer, "_data_format", None) or layer._data_layout
    axis = x.ndim - 1 if layout.endswith("C") else 1
    shape = [-1 if dimension == axis else 1 for dimension in range(x.ndim)]
    with paddle.amp.auto_cast(enable=False):
        y = _Standardise.apply(x.astype("float32"), layer, peers, axis)
        y = y if layer.weight is None else y * layer.weight.reshape(shape)
        y = y if layer.bias is None else y + layer.bias.reshape(shape)
    activation = getattr(layer, "_act", None)  # the legacy layer's
    return (getattr(nn.functional, activation)(y) if activation else y).astype(x.dtype)


class _Standardise(paddle.autograd.PyLayer):
    """Gives each channel mean 0 and variance 1 over all ranks, with one all-reduce in each direction."""

    @staticmethod
    def forward(ctx: Any, x: paddle.Tensor, layer: nn.Layer, peers: Peers, axis: int) -> paddle.Tensor:
        ctx.peers, ctx.axes = peers, [dimension for dimension in range(x.ndim) if dimension != axis]
        mean = x.mean(ctx.axes, keepdim=True)
        own = paddle.stack(
            [
                paddle.full_like(mean, math.prod(x.shape) / x.shape[axis]),
                mean,
                (x - mean).square().mean(ctx.axes, keepdim=True),
            ]
        )
        # Each rank fills a row of its own. Plain sums of squares would lose a small variance beside a large mean.
        table = paddle.stack(
            [own if rank == peers.rank else paddle.zeros_like(own) for rank in range(peers.size)], axis=1
        )
        peers.all_reduce(table)
        counts, means, variances = table.unbind()
        ctx.count = counts.sum(0)
        mean = (counts * means).sum(0) / ctx.count
        variance = (counts * (variances + (means - mean).square())).sum(0) / ctx.count
        for running, value in ((layer._mean, mean), (layer._variance, variance)):
            paddle.assign(layer._momentum * running + (1 - layer._momentum) * value.flatten(), running)
        ctx.scale = (variance + layer._epsilon).rsqrt()
        y = (x - mean) * ctx.scale
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, slopes: paddle.Tensor) -> paddle.Tensor:
        (y,) = ctx.saved_tensor()
        sums = paddle.stack([slopes.sum(ctx.axes, keepdim=True), (slopes * y).sum(ctx.axes, keepdim=True)])
        ctx.peers.all_reduce(sums)
        along_one, along_y = (sums / ctx.count).unbind()
        return (slopes - along_one - y * along_y) * ctx.scale


def fold_batch_norm(model: nn.Layer) -> nn.Layer:
    """A copy of `model` in eval mode, in which each `FoldableNorm` is absorbed by its convolution.

    Any other BatchNorm stays. Even in a `Sequential`, a user's `forward` may read the convolution's own output.
    """
    folded = copy.deepcopy(model)
    folded.eval()
    for parent in folded.sublayers(include_self=True):
        for (_, layer), (name, norm) in pairwise(list(parent.named_children())):
            if isinstance(norm, FoldableNorm):
                _absorb(layer, norm)
                parent.add_sublayer(name, nn.Identity())
    return folded


def _absorb(layer: nn.Conv2D | nn.Conv2DTranspose, norm: nn.BatchNorm2D) -> None:
    with paddle.no_grad():
        scale = norm.weight / (norm._variance + norm._epsilon).sqrt()
        shift = -norm._mean if layer.bias is None else layer.bias - norm._mean
        norm.bias.set_value(norm.bias + shift * scale)
        if isinstance(layer, nn.Conv2DTranspose):  # whose weight is (inputs, outputs / groups, height, width)
            inputs, groups = layer.weight.shape[0], layer._groups
            scale = scale.reshape([groups, -1]).repeat_interleave(inputs // groups, axis=0)
        layer.weight.set_value(layer.weight * scale.reshape([layer.weight.shape[0], -1, 1, 1]))
    layer.bias = norm.bias
