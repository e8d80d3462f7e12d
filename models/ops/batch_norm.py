"""BatchNorm's modes. Set them before building the optimizer, which notes the parameters."""

import copy
from functools import partial
from itertools import pairwise

import paddle
from paddle import nn

from psenet.models.ops import sync_batch_norm
from psenet.models.ops.layers import FoldableNorm
from psenet.models.ops.sync_batch_norm import Peers

_BATCH_NORMS = (nn.BatchNorm1D, nn.BatchNorm2D, nn.BatchNorm3D, nn.BatchNorm, nn.SyncBatchNorm)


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
    return sync_batch_norm.forward(layer, peers, x) if layer.training else type(layer).forward(layer, x)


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
