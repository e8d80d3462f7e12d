"""The building blocks that backbone, neck and head share."""

import math
import warnings

import paddle
from paddle import nn
from paddle.nn import functional as F

# Every BatchNorm says this in training, whatever its settings.
warnings.filterwarnings("ignore", "When training, we now always track global mean and variance")


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1, *, bias: bool = False) -> nn.Conv2D:
    """A padded convolution, initialised as in the original (which is not He's formula)."""
    normal = nn.initializer.Normal(std=math.sqrt(2 / (outputs * inputs * kernel)))
    return nn.Conv2D(
        inputs, outputs, kernel, stride, kernel // 2, weight_attr=normal, bias_attr=None if bias else False
    )


class ConvBlock(nn.Layer):
    """Convolution, BatchNorm, ReLU."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = conv(inputs, outputs, kernel, stride)
        self.bn = nn.BatchNorm2D(outputs)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return F.relu(self.bn(self.conv(x)))


def freeze_batch_norm(model: nn.Layer) -> None:
    """Make every BatchNorm a fixed affine map of its stored statistics, in training mode too.

    Call this before building the optimizer or `DataParallel`, which note the parameters that train.
    """
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, nn.BatchNorm2D):
            layer._use_global_stats = True  # Paddle offers this switch only in the constructor
            layer.weight.stop_gradient = layer.bias.stop_gradient = True
