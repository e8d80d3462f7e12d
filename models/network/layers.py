"""The building blocks that backbone, neck and head share."""

import math
import warnings

import paddle
from paddle import nn
from paddle.nn import functional as F

from psenet.models.network import winograd
from psenet.models.network.upsampling import eager_on_cpu

# Every BatchNorm says this in training, whatever its settings.
warnings.filterwarnings("ignore", "When training, we now always track global mean and variance")


class Conv(nn.Conv2D):
    """A padded convolution, initialised as in the original (which is not He's formula)."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1, *, bias: bool = False) -> None:
        normal = nn.initializer.Normal(std=math.sqrt(2 / (outputs * inputs * kernel)))
        super().__init__(
            inputs, outputs, kernel, stride, kernel // 2, weight_attr=normal, bias_attr=None if bias else False
        )
        self._is_dense_3x3 = (kernel, stride) == (3, 1)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        if self._is_dense_3x3:
            return convolve_3x3(x, self.weight, self.bias)
        return nn.Conv2D.forward(self, x)  # Paddle 2.6 cannot export a call of super()


class ResNetConv(Conv):
    """Trains in Paddle's own form: a ResNet-50's dozens of batch statistics would magnify Winograd's rounding."""

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return nn.Conv2D.forward(self, x) if self.training else Conv.forward(self, x)


def convolve_3x3(x: paddle.Tensor, weight: paddle.Tensor, bias: paddle.Tensor | None = None) -> paddle.Tensor:
    """A convolution that keeps the size, in whichever form is faster."""
    if not (eager_on_cpu(x) and winograd.pays(x, weight)):
        return F.conv2d(x, weight, bias, padding=1)
    y = winograd.convolve(x, weight)
    return y if bias is None else y + bias.reshape([-1, 1, 1])


def relu(x: paddle.Tensor, plus: paddle.Tensor | None = None) -> paddle.Tensor:
    """ReLU of `x`, or of a sum. It may overwrite `x`, since each freed temporary leaves a hole in a CPU's heap."""
    if eager_on_cpu(x):
        return F.relu_(x if plus is None else x.add_(plus))
    return F.relu(x if plus is None else x + plus)


class ConvBlock(nn.Layer):
    """Convolution, BatchNorm, ReLU."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = Conv(inputs, outputs, kernel, stride)
        self.bn = nn.BatchNorm2D(outputs)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return relu(self.bn(self.conv(x)))
