"""PSENet as Paddle layers. Attribute names are the original's, since they are the keys of its checkpoints."""

from collections.abc import Sequence

import paddle
from paddle import nn

from psenet.configs.schema import ModelConfig
from psenet.models.backbones import build_backbone
from psenet.models.fpn import FPN
from psenet.models.ops.layers import Conv, FoldableNorm, PixelShuffle, PyramidConv, ReLU


class Head(nn.Layer):
    def __init__(self, inputs: int, hidden: int, maps: int, stride: int = 4) -> None:
        super().__init__()
        self.conv1, self.bn1 = PyramidConv(inputs, hidden), FoldableNorm(hidden)
        self.conv2 = Conv(hidden, maps * (4 // stride) ** 2, 1, bias=True)
        self.relu = ReLU()
        self.spread = PixelShuffle(4 // stride) if stride < 4 else nn.Identity()

    def forward(self, levels: Sequence[paddle.Tensor]) -> paddle.Tensor:
        """Map four levels (N, inputs / 4, h, w), finest first, to the logits of the text and its kernels."""
        return self.spread(self.conv2(self.relu(self.bn1(self.conv1(levels)))))


class PSENet(nn.Layer):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        head = config.detection_head
        self.backbone, channels = build_backbone(config.backbone)
        self.fpn = FPN(channels, head.in_channels // 4)
        self.det_head = Head(head.in_channels, head.hidden_dim, head.num_classes, head.stride)

    def forward(self, images: paddle.Tensor) -> paddle.Tensor:
        return self.det_head(self.fpn(self.backbone(images)))
