"""The neck: a feature pyramid."""

from collections.abc import Sequence

import paddle
from paddle import nn

from psenet.models.ops.layers import ConvBlock, Upsample


class FPN(nn.Layer):
    """Maps the backbone's stages to four levels of `width` channels, at the same sizes, finest first."""

    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.toplayer_ = ConvBlock(channels[3], width, 1)
        self.smooth1_ = ConvBlock(width, width, 3)
        self.smooth2_ = ConvBlock(width, width, 3)
        self.smooth3_ = ConvBlock(width, width, 3)
        self.latlayer1_ = ConvBlock(channels[2], width, 1)
        self.latlayer2_ = ConvBlock(channels[1], width, 1)
        self.latlayer3_ = ConvBlock(channels[0], width, 1)
        self.upsample = Upsample()

    def forward(self, stages: Sequence[paddle.Tensor]) -> list[paddle.Tensor]:
        c2, c3, c4, c5 = stages
        p5 = self.toplayer_(c5)
        p4 = self.smooth1_(self.upsample(p5, c4) + self.latlayer1_(c4))
        p3 = self.smooth2_(self.upsample(p4, c3) + self.latlayer2_(c3))
        p2 = self.smooth3_(self.upsample(p3, c2) + self.latlayer3_(c2))
        return [p2, p3, p4, p5]
