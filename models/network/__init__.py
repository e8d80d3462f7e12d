"""PSENet as Paddle layers. Attribute names are the original's, since they are the keys of its checkpoints."""

import paddle
from paddle import nn

from psenet.configs.schema import ModelConfig
from psenet.models.network.backbones import build_backbone
from psenet.models.network.fpn import FPN
from psenet.models.network.head import Head


class PSENet(nn.Layer):
    """The whole network, with fresh weights that follow from `paddle.seed`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        head = config.detection_head
        self.backbone = build_backbone(config.backbone)
        self.fpn = FPN(config.backbone.channels, head.in_channels // 4)
        self.det_head = Head(head.in_channels, head.hidden_dim, head.num_classes)

    def forward(self, images: paddle.Tensor) -> paddle.Tensor:
        """Map normalised float32 (N, 3, H, W) to logits (N, maps, ceil(H / 4), ceil(W / 4))."""
        return self.det_head(self.fpn(self.backbone(images)))
