"""DBNet as Paddle layers. Its backbone and neck have PSENet's keys, so either family can start from the other."""

from collections.abc import Sequence

import paddle
from paddle import nn

from psenet.configs.schema import HeadConfig, ModelConfig
from psenet.models.backbones import build_backbone
from psenet.models.fpn import FPN
from psenet.models.ops.layers import FoldableNorm, PyramidConv, ReLU, TransposedConv

#: The logit of a pixel where no feature fires. From 0, a short run learns to mark text by switching them all off, and
#: its scores then stay near one half.
_BACKGROUND = -2.0


class Branch(nn.Layer):
    """Maps four levels, finest first, to one map of logits with four times the height and width of the finest."""

    def __init__(self, head: HeadConfig, bias: float = 0.0) -> None:
        super().__init__()
        self.conv1, self.bn1 = PyramidConv(head.in_channels, head.hidden_dim), FoldableNorm(head.hidden_dim)
        self.conv2, self.bn2 = TransposedConv(head.hidden_dim, head.upsample_dim), FoldableNorm(head.upsample_dim)
        self.conv3 = TransposedConv(head.upsample_dim, 1, bias=True)
        self.relu = ReLU()
        self.conv3.bias.set_value(paddle.full([1], bias))
        for weight in (self.conv2.weight, self.conv3.weight):  # with equal taps, there is no chequerboard to unlearn
            weight.set_value(weight.detach()[:, :, :1, :1].tile([1, 1, 2, 2]))

    def forward(self, levels: Sequence[paddle.Tensor]) -> paddle.Tensor:
        x = self.relu(self.bn1(self.conv1(levels)))
        return self.conv3(self.relu(self.bn2(self.conv2(x))))


class DBNet(nn.Layer):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        head = config.detection_head
        self.backbone, channels = build_backbone(config.backbone)
        self.fpn = FPN(channels, head.in_channels // 4)
        self.probability, self.threshold = Branch(head, _BACKGROUND), Branch(head)

    def forward(self, images: paddle.Tensor) -> paddle.Tensor | tuple[paddle.Tensor, paddle.Tensor]:
        """The logits (N, 1, H, W) of the probability map, and in training mode those of the threshold map too."""
        levels = self.fpn(self.backbone(images))
        if self.training:
            return self.probability(levels), self.threshold(levels)
        return self.probability(levels)
