"""PSENet, with ReLU and sums in place."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from psenet.configs.schema import BackboneConfig, ModelConfig

_DEPTHS = {"resnet10": (1, 1, 1, 1), "resnet18": (2, 2, 2, 2), "resnet50": (3, 4, 6, 3)}


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


def _upsample(x: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(x, like.shape[2:], mode="bilinear")


class Chain(nn.Module):
    """Convolutions of these (outputs, kernel, stride), each with its BatchNorm, and a ReLU between them."""

    def __init__(self, inputs: int, shapes: Sequence[tuple[int, int, int]]) -> None:
        super().__init__()
        self.pairs = []
        for number, (outputs, kernel, stride) in enumerate(shapes, start=1):
            conv, norm = _conv(inputs, outputs, kernel, stride), nn.BatchNorm2d(outputs)
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", norm)
            self.pairs.append((conv, norm))
            inputs = outputs

    def forward(self, x: Tensor) -> Tensor:
        for index, (conv, norm) in enumerate(self.pairs):
            x = norm(conv(x.relu_() if index else x))
        return x


class Block(Chain):
    def __init__(self, inputs: int, outputs: int, stride: int, bottleneck: bool) -> None:
        narrow = [(outputs // 4, 1, 1), (outputs // 4, 3, stride), (outputs, 1, 1)]
        super().__init__(inputs, narrow if bottleneck else [(outputs, 3, stride), (outputs, 3, 1)])
        same = inputs == outputs and stride == 1
        self.downsample = nn.Sequential(*[] if same else [_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).add_(self.downsample(x)).relu_()


class ResNet(Chain):
    def __init__(self, config: BackboneConfig) -> None:
        stem = [(64, 3, 2), (64, 3, 1), (128, 3, 1)] if config.stem == "deep" else [(64, 7, 2)]
        super().__init__(3, stem)
        bottleneck = config.type == "resnet50"
        depths = list(_DEPTHS[config.type])
        if config.last_stage == "thin":
            depths[-1] = 1
        self.stages, inputs = [], stem[-1][0]
        for number, (depth, outputs) in enumerate(zip(depths, config.channels, strict=True), start=1):
            first = Block(inputs, outputs, min(number, 2), bottleneck)
            self.stages.append(nn.Sequential(first, *(Block(outputs, outputs, 1, bottleneck) for _ in range(1, depth))))
            self.add_module(f"layer{number}", self.stages[-1])
            inputs = outputs

    def parts(self) -> list[nn.Module]:
        return [nn.ModuleList(layer for pair in self.pairs for layer in pair), *self.stages]

    def forward(self, images: Tensor) -> list[Tensor]:
        x = F.max_pool2d(super().forward(images).relu_(), 3, 2, 1)
        return [x := stage(x) for stage in self.stages]


class ConvBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__()
        self.conv, self.bn = _conv(inputs, outputs, kernel), nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv(x)).relu_()


class FPN(nn.Module):
    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.toplayer_ = ConvBlock(channels[3], width, 1)
        self.smooth1_, self.smooth2_, self.smooth3_ = (ConvBlock(width, width, 3) for _ in range(3))
        self.latlayer1_, self.latlayer2_, self.latlayer3_ = (ConvBlock(inputs, width, 1) for inputs in channels[2::-1])

    def forward(self, stages: Sequence[Tensor]) -> Tensor:
        c2, c3, c4, c5 = stages
        p5 = self.toplayer_(c5)
        p4 = self.smooth1_(_upsample(p5, c4).add_(self.latlayer1_(c4)))
        p3 = self.smooth2_(_upsample(p4, c3).add_(self.latlayer2_(c3)))
        p2 = self.smooth3_(_upsample(p3, c2).add_(self.latlayer3_(c2)))
        return torch.cat([p2, *(_upsample(level, p2) for level in (p3, p4, p5))], dim=1)


class Head(nn.Module):
    def __init__(self, inputs: int, hidden: int, maps: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, hidden, 3, padding=1), nn.BatchNorm2d(hidden)
        self.conv2 = nn.Conv2d(hidden, maps * (4 // stride) ** 2, 1)
        self.spread = nn.PixelShuffle(4 // stride) if stride < 4 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.spread(self.conv2(self.bn1(self.conv1(x)).relu_()))


class PSENet(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        head = config.detection_head
        self.backbone, self.fpn = ResNet(config.backbone), FPN(config.backbone.channels, head.in_channels // 4)
        self.det_head = Head(head.in_channels, head.hidden_dim, head.num_classes, head.stride)

    def forward(self, images: Tensor) -> Tensor:
        return self.det_head(self.fpn(self.backbone(images)))
