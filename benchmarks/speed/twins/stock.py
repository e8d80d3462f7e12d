"""The networks of `benchmarks.speed.stock`. Activations and sums work in place wherever autograd gains from it."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.speed.twins.detector import ResNet
from psenet.configs.schema import BackboneConfig

_CLASSES = 10
#: MobileNetV3-large's blocks: kernel, expanded channels, outputs, whether it has a gate, activation and stride.
_MOBILE_BLOCKS = [
    (3, 16, 16, False, nn.ReLU, 1),
    (3, 64, 24, False, nn.ReLU, 2),
    (3, 72, 24, False, nn.ReLU, 1),
    (5, 72, 40, True, nn.ReLU, 2),
    (5, 120, 40, True, nn.ReLU, 1),
    (5, 120, 40, True, nn.ReLU, 1),
    (3, 240, 80, False, nn.Hardswish, 2),
    (3, 200, 80, False, nn.Hardswish, 1),
    (3, 184, 80, False, nn.Hardswish, 1),
    (3, 184, 80, False, nn.Hardswish, 1),
    (3, 480, 112, True, nn.Hardswish, 1),
    (3, 672, 112, True, nn.Hardswish, 1),
    (5, 672, 160, True, nn.Hardswish, 2),
    (5, 960, 160, True, nn.Hardswish, 1),
    (5, 960, 160, True, nn.Hardswish, 1),
]


class ResNet18(ResNet):
    def __init__(self) -> None:
        super().__init__(BackboneConfig(type="resnet18", stem="classic"))
        self.fc = nn.Linear(512, _CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        return self.fc(F.adaptive_avg_pool2d(super().forward(images)[-1], 1).flatten(1))


def _mobile_unit(
    inputs: int, outputs: int, activation: type[nn.Module], kernel: int = 1, stride: int = 1, groups: int = 1
) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs, eps=0.001, momentum=0.01),
        activation(inplace=activation is nn.ReLU),  # in place, hardswish would copy its input for the gradient
    )


class Gate(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        squeezed = 8 * -(-channels // 32)
        self.fc1 = nn.Conv2d(channels, squeezed, 1)
        self.fc2 = nn.Conv2d(squeezed, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x * F.hardsigmoid(self.fc2(self.fc1(F.adaptive_avg_pool2d(x, 1)).relu_()))


class InvertedResidual(nn.Module):
    def __init__(
        self, inputs: int, kernel: int, width: int, outputs: int, gated: bool, activation: type[nn.Module], stride: int
    ) -> None:
        super().__init__()
        self.has_shortcut = stride == 1 and inputs == outputs
        self.expand_conv = nn.Identity() if inputs == width else _mobile_unit(inputs, width, activation)
        self.bottleneck_conv = _mobile_unit(width, width, activation, kernel, stride, groups=width)
        self.mid_se = Gate(width) if gated else nn.Identity()
        self.linear_conv = _mobile_unit(width, outputs, nn.Identity)

    def forward(self, x: Tensor) -> Tensor:
        y = self.linear_conv(self.mid_se(self.bottleneck_conv(self.expand_conv(x))))
        return y.add_(x) if self.has_shortcut else y


class MobileNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        inputs = 16
        self.conv = _mobile_unit(3, inputs, nn.Hardswish, kernel=3, stride=2)
        self.blocks = nn.Sequential()
        for kernel, width, outputs, gated, activation, stride in _MOBILE_BLOCKS:
            self.blocks.append(InvertedResidual(inputs, kernel, width, outputs, gated, activation, stride))
            inputs = outputs
        self.lastconv = _mobile_unit(inputs, 960, nn.Hardswish)
        self.classifier = nn.Sequential(
            nn.Linear(960, 1280), nn.Hardswish(), nn.Dropout(0.2), nn.Linear(1280, _CLASSES)
        )

    def forward(self, images: Tensor) -> Tensor:
        x = self.lastconv(self.blocks(self.conv(images)))
        return self.classifier(F.adaptive_avg_pool2d(x, 1).flatten(1))


def _pair(inputs: int, outputs: int) -> nn.Module:
    layers = nn.Sequential()
    for channels in (inputs, outputs):
        conv = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
        layers.extend([conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
    return layers


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        self.first = _pair(3, widths[0])
        self.down = nn.ModuleList(_pair(narrow, wide) for narrow, wide in pairwise(widths))
        self.up = nn.ModuleList(_pair(wide + narrow, narrow) for wide, narrow in pairwise(widths[::-1]))
        self.head = nn.Conv2d(widths[0], _CLASSES, 1)

    def forward(self, images: Tensor) -> Tensor:
        maps = [self.first(images)]
        for pair in self.down:
            maps.append(pair(F.max_pool2d(maps[-1], 2)))
        x = maps.pop()
        for pair in self.up:
            x = pair(torch.cat([maps.pop(), F.interpolate(x, scale_factor=2, mode="bilinear")], dim=1))
        return self.head(x)


class Transformer(nn.Module):
    """PyTorch's own layers, which project queries, keys and values at once and call `scaled_dot_product_attention`."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(*(nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True) for _ in range(4)))
        self.head = nn.Linear(256, _CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(tokens).mean(dim=1))


NETWORKS: dict[str, Callable[[], nn.Module]] = {
    "resnet18": ResNet18,
    "mobilenet": MobileNet,
    "unet": UNet,
    "transformer": Transformer,
}
