"""The building blocks that backbones, necks and heads share. They are ordinary Paddle layers."""

import math
from collections.abc import Sequence

import paddle
from paddle import nn
from paddle.nn import functional as F


class Conv(nn.Conv2D):
    """A padded convolution, initialised as in the original (which is not He's formula)."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1, *, bias: bool = False) -> None:
        normal = nn.initializer.Normal(std=math.sqrt(2 / (outputs * inputs * kernel)))
        super().__init__(
            inputs, outputs, kernel, stride, kernel // 2, weight_attr=normal, bias_attr=None if bias else False
        )


class PyramidConv(Conv):
    """A 3x3 convolution of a pyramid's levels, finest first, upsampled to the finest one's size and joined."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, bias=True)

    def forward(self, levels: Sequence[paddle.Tensor]) -> paddle.Tensor:
        finest, *coarser = levels
        joined = paddle.concat([finest, *(upsample_like(level, finest) for level in coarser)], axis=1)
        return F.conv2d(joined, self.weight, self.bias, padding=1)


class SlicedPyramidConv(PyramidConv):
    """The same, summed over the levels. On a CPU Paddle unfolds an input ninefold: 3.8 GB a tile for 1,024 channels."""

    def forward(self, levels: Sequence[paddle.Tensor]) -> paddle.Tensor:
        weights = paddle.split(self.weight, len(levels), axis=1)
        total = F.conv2d(levels[0], weights[0], self.bias, padding=1)
        for index in range(1, len(levels)):
            total = total + F.conv2d(upsample_like(levels[index], levels[0]), weights[index], padding=1)
        return total


class TransposedConv(nn.Conv2DTranspose):
    """A 2x2 transposed convolution of stride 2, which doubles a map's height and width."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool = False) -> None:
        normal = nn.initializer.Normal(std=math.sqrt(2 / (4 * inputs)))
        super().__init__(inputs, outputs, 2, 2, weight_attr=normal, bias_attr=None if bias else False)


class FoldableNorm(nn.BatchNorm2D):
    """A BatchNorm that is declared right after its convolution, and is the only reader of that one's output."""


class ReLU(nn.Layer):
    """ReLU of `x`, or of a sum."""

    def forward(self, x: paddle.Tensor, plus: paddle.Tensor | None = None) -> paddle.Tensor:
        return F.relu(x if plus is None else x + plus)


class MaxPool(nn.Layer):
    def __init__(self, kernel: int, stride: int) -> None:
        super().__init__()
        self.kernel, self.stride = kernel, stride

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return F.max_pool2d(x, self.kernel, self.stride, padding=self.kernel // 2)


class Upsample(nn.Layer):
    def forward(self, x: paddle.Tensor, like: paddle.Tensor) -> paddle.Tensor:
        return upsample_like(x, like)


class PixelShuffle(nn.Layer):
    """From (N, C * factor ** 2, H, W) to (N, C, H * factor, W * factor). Channels count as (C, row, column)."""

    def __init__(self, factor: int) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return F.pixel_shuffle(x, self.factor)


class ConvBlock(nn.Layer):
    """Convolution, BatchNorm, ReLU."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.conv, self.bn, self.relu = Conv(inputs, outputs, kernel, stride), FoldableNorm(outputs), ReLU()

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.relu(self.bn(self.conv(x)))


def upsample_like(x: paddle.Tensor, like: paddle.Tensor) -> paddle.Tensor:
    """Resize `x` (N, C, h, w) bilinearly to the height and width of `like` (N, any, H, W)."""
    # A shape held in a tensor would be read back from a GPU, so only a graph gets one.
    size = like.shape[2:] if paddle.in_dynamic_mode() else paddle.shape(like)[2:]
    return F.interpolate(x, size=size, mode="bilinear", align_corners=False)
