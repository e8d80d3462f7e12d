"""PSENet as Paddle layers. Attribute names are the original's, since they are the keys of its checkpoints."""

from collections.abc import Sequence

import paddle
from paddle import nn

from psenet.configs.schema import ModelConfig
from psenet.models import layout
from psenet.models.backbones import build_backbone
from psenet.models.fpn import FPN
from psenet.models.ops.layers import Conv, FoldableNorm, PixelShuffle, PyramidConv, ReLU


class Head(nn.Layer):
    def __init__(self, inputs: int, hidden: int, maps: int, stride: int = 4, has_layout: bool = False) -> None:
        super().__init__()
        self.conv1, self.bn1 = PyramidConv(inputs, hidden), FoldableNorm(hidden)
        cells = (4 // stride) ** 2
        self.conv2 = Conv(hidden, maps * cells, 1, bias=True) if maps else None
        self.layout = Conv(hidden, layout.MAPS * cells, 1, bias=True) if has_layout else None
        self.relu = ReLU()
        self.spread = PixelShuffle(4 // stride) if stride < 4 else nn.Identity()

    def forward(self, levels: Sequence[paddle.Tensor]) -> paddle.Tensor:
        """Map four levels (N, inputs / 4, h, w), finest first, to the maps of the text, its kernels and the layout."""
        hidden = self.relu(self.bn1(self.conv1(levels)))
        maps = [conv(hidden) for conv in (self.conv2, self.layout) if conv is not None]
        return self.spread(paddle.concat(maps, axis=1) if len(maps) > 1 else maps[0])


class PSENet(nn.Layer):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        head = config.detection_head
        self.backbone, channels = build_backbone(config.backbone)
        self.fpn = FPN(channels, head.in_channels // 4)
        maps = head.num_classes if layout.has_own_maps(config) else 0
        self.det_head = Head(head.in_channels, head.hidden_dim, maps, head.stride, head.layout is True)

    def forward(self, images: paddle.Tensor) -> paddle.Tensor:
        return self.det_head(self.fpn(self.backbone(images)))
