"""Outside training a BatchNorm is a fixed affine map, which the convolution before it can absorb."""

import copy
from itertools import pairwise

import paddle
from paddle import nn


def fold_batch_norm(model: nn.Layer) -> nn.Layer:
    """A copy of `model` without BatchNorm layers, which computes what `model` does in eval mode.

    It relies on each BatchNorm being declared right after the convolution that feeds it.
    """
    folded = copy.deepcopy(model)
    folded.eval()
    for parent in folded.sublayers(include_self=True):
        for (_, layer), (name, norm) in pairwise(list(parent.named_children())):
            if isinstance(norm, nn.BatchNorm2D):
                _absorb(layer, norm)
                parent.add_sublayer(name, nn.Identity())
    return folded


def _absorb(layer: nn.Conv2D, norm: nn.BatchNorm2D) -> None:
    with paddle.no_grad():
        scale = norm.weight / (norm._variance + norm._epsilon).sqrt()
        shift = -norm._mean if layer.bias is None else layer.bias - norm._mean
        layer.weight.set_value(layer.weight * scale.reshape([-1, 1, 1, 1]))
        norm.bias.set_value(norm.bias + shift * scale)
    layer.bias = norm.bias
