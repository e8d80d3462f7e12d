"""The head: from the pyramid's levels to the logits of the text and its kernels.

As published, it upsamples all levels to stride 4, joins them, and convolves the result. Both steps are
linear, so they can swap places: mix a coarse level's channels for each of the nine taps at its own
resolution, then upsample, shift and add. That takes the same weights and a fraction of the arithmetic,
and the joined tensor is never built.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F

from psenet.models import bilinear
from psenet.models.network.layers import Conv, convolve_3x3, relu
from psenet.models.network.upsampling import eager_on_cpu, resample, upsample_like


class Head(nn.Layer):
    def __init__(self, inputs: int, hidden: int, maps: int) -> None:
        super().__init__()
        self.conv1 = Conv(inputs, hidden, 3, bias=True)
        self.bn1 = nn.BatchNorm2D(hidden)
        self.conv2 = Conv(hidden, maps, 1, bias=True)

    def forward(self, levels: Sequence[paddle.Tensor]) -> paddle.Tensor:
        """Map four levels (N, inputs / 4, h, w), finest first, to logits at the finest one's size."""
        convolve = convolve_by_level if eager_on_cpu(levels[0]) else convolve_joined
        return self.conv2(relu(self.bn1(convolve(self.conv1, levels))))


def convolve_joined(layer: nn.Conv2D, levels: Sequence[paddle.Tensor]) -> paddle.Tensor:
    """The plain form, for GPUs and export."""
    finest, *coarser = levels
    return layer(paddle.concat([finest, *(upsample_like(level, finest) for level in coarser)], axis=1))


def convolve_by_level(layer: nn.Conv2D, levels: Sequence[paddle.Tensor]) -> paddle.Tensor:
    """The same result as `convolve_joined`, sooner on a CPU."""
    finest, *coarser = levels
    finest_weight, *coarser_weights = paddle.split(layer.weight, len(levels), axis=1)
    batch, _, height, width = finest.shape
    # The bias joins the last product as a row of its own, since Paddle broadcasts slowly on a CPU.
    bias = layer.bias.reshape([1, -1, 1, 1]).expand([batch, -1, 1, width])
    rows = paddle.concat([paddle.ones([height, 1]), *(_shifted(level.shape[2], height) for level in coarser)], axis=1)
    widened = (_widen(level, weight, width) for level, weight in zip(coarser, coarser_weights, strict=True))
    coarse = resample(paddle.concat([bias, *widened], axis=2), rows, axis=2)
    return convolve_3x3(finest, finest_weight).add_(coarse)


def _widen(level: paddle.Tensor, weight: paddle.Tensor, width: int) -> paddle.Tensor:
    """Convolve and upsample (N, C, h, w) along the width. The rows of taps are stacked: (N, outputs, 3 h, width)."""
    batch, channels, h, w = level.shape
    columns = weight.transpose([3, 0, 2, 1]).reshape([3, -1, channels, 1, 1]).unbind()  # a 1x1 convolution each
    mixed = paddle.concat([F.conv2d(level, column).reshape([batch, -1, 3 * h, w]) for column in columns], axis=3)
    return resample(mixed, _shifted(w, width), axis=3)


@lru_cache(maxsize=64)
def _shifted(source: int, target: int) -> paddle.Tensor:
    """The (target, 3 source) matrix that upsamples three taps along an axis, and adds them at -1, 0 and 1."""
    padded = np.pad(bilinear.matrix(source, target), ((1, 1), (0, 0)))
    return paddle.to_tensor(np.hstack([padded[:-2], padded[1:-1], padded[2:]]), place=paddle.CPUPlace())
