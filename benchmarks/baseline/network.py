"""ResNet-50, the feature pyramid and the head, from Paddle's stock layers and under the original's keys."""

import paddle
from paddle import nn
from paddle.nn import functional as F


def upsample(x: paddle.Tensor, size: list[int]) -> paddle.Tensor:
    return F.interpolate(x, size, mode="bilinear")


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2D:
    return nn.Conv2D(inputs, outputs, kernel, stride, kernel // 2, bias_attr=False)


def _block(inputs: int, outputs: int, kernel: int) -> nn.Layer:
    return nn.Sequential(("conv", _conv(inputs, outputs, kernel)), ("bn", nn.BatchNorm2D(outputs)), ("relu", nn.ReLU()))


class Bottleneck(nn.Layer):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(inputs, width, 1), nn.BatchNorm2D(width)
        self.conv2, self.bn2 = _conv(width, width, 3, stride), nn.BatchNorm2D(width)
        self.conv3, self.bn3 = _conv(width, 4 * width, 1), nn.BatchNorm2D(4 * width)
        self.downsample = nn.Identity()
        if inputs != 4 * width:
            self.downsample = nn.Sequential(_conv(inputs, 4 * width, 1, stride), nn.BatchNorm2D(4 * width))

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        y = F.relu(self.bn1(self.conv1(x)))
        y = F.relu(self.bn2(self.conv2(y)))
        return F.relu(self.bn3(self.conv3(y)) + self.downsample(x))


def _stage(inputs: int, width: int, depth: int, stride: int) -> nn.Layer:
    return nn.Sequential(
        Bottleneck(inputs, width, stride), *(Bottleneck(4 * width, width, 1) for _ in range(depth - 1))
    )


class ResNet50(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(3, 64, 3, 2), nn.BatchNorm2D(64)
        self.conv2, self.bn2 = _conv(64, 64, 3), nn.BatchNorm2D(64)
        self.conv3, self.bn3 = _conv(64, 128, 3), nn.BatchNorm2D(128)
        self.layer1, self.layer2 = _stage(128, 64, 3, 1), _stage(256, 128, 4, 2)
        self.layer3, self.layer4 = _stage(512, 256, 6, 2), _stage(1024, 512, 3, 2)

    def forward(self, x: paddle.Tensor) -> list[paddle.Tensor]:
        x = F.relu(self.bn1(self.conv1(x)))
        x = F.relu(self.bn2(self.conv2(x)))
        x = F.relu(self.bn3(self.conv3(x)))
        x = F.max_pool2d(x, 3, 2, 1)
        return [x := stage(x) for stage in (self.layer1, self.layer2, self.layer3, self.layer4)]


class FPN(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.toplayer_ = _block(2048, 256, 1)
        self.smooth1_, self.smooth2_, self.smooth3_ = (_block(256, 256, 3) for _ in range(3))
        self.latlayer1_, self.latlayer2_, self.latlayer3_ = (_block(inputs, 256, 1) for inputs in (1024, 512, 256))

    def forward(self, stages: list[paddle.Tensor]) -> paddle.Tensor:
        c2, c3, c4, c5 = stages
        p5 = self.toplayer_(c5)
        p4 = self.smooth1_(upsample(p5, c4.shape[2:]) + self.latlayer1_(c4))
        p3 = self.smooth2_(upsample(p4, c3.shape[2:]) + self.latlayer2_(c3))
        p2 = self.smooth3_(upsample(p3, c2.shape[2:]) + self.latlayer3_(c2))
        return paddle.concat([p2, *(upsample(level, p2.shape[2:]) for level in (p3, p4, p5))], axis=1)


def build() -> nn.Layer:
    """A model from normalised images (N, 3, H, W) to seven maps of logits at stride 4."""
    head = nn.Sequential(
        ("conv1", nn.Conv2D(1024, 256, 3, padding=1)),
        ("bn1", nn.BatchNorm2D(256)),
        ("relu", nn.ReLU()),
        ("conv2", nn.Conv2D(256, 7, 1)),
    )
    return nn.Sequential(("backbone", ResNet50()), ("fpn", FPN()), ("det_head", head))
