"""A form of a wide convolution that Paddle Inference can run in little memory."""

import paddle
from paddle import nn
from paddle.nn import functional as F

from psenet.models.ops.layers import upsample_like


class SlicedConv(nn.Layer):
    """The same result as the 3x3 `layer`, summed over `slices` groups of its input channels.

    On a CPU Paddle unfolds a convolution's input ninefold. For the head's 1,024 channels that is 3.8 GB a tile.
    """

    def __init__(self, layer: nn.Conv2D, slices: int) -> None:
        super().__init__()
        self.bias = layer.bias
        self.parts = nn.ParameterList(
            self.create_parameter(part.shape, default_initializer=nn.initializer.Assign(part.numpy()))
            for part in paddle.split(layer.weight, slices, axis=1)
        )

    def forward(self, levels: list[paddle.Tensor]) -> paddle.Tensor:
        total = F.conv2d(levels[0], self.parts[0], self.bias, padding=1)
        for index in range(1, len(self.parts)):
            total = total + F.conv2d(upsample_like(levels[index], levels[0]), self.parts[index], padding=1)
        return total
