"""Networks of Paddle's stock layers, as a user writes them. Nothing here knows of psenet."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import paddle
from paddle import nn
from paddle.nn import functional as F
from paddle.vision import models

CLASSES = 10


def _pair(inputs: int, outputs: int) -> nn.Layer:
    return nn.Sequential(
        nn.Conv2D(inputs, outputs, 3, padding=1, bias_attr=False),
        nn.BatchNorm2D(outputs),
        nn.ReLU(),
        nn.Conv2D(outputs, outputs, 3, padding=1, bias_attr=False),
        nn.BatchNorm2D(outputs),
        nn.ReLU(),
    )


class UNet(nn.Layer):
    """From images (N, 3, H, W) to logits (N, classes, H, W)."""

    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        self.first = _pair(3, widths[0])
        self.down = nn.LayerList(_pair(narrow, wide) for narrow, wide in pairwise(widths))
        self.up = nn.LayerList(_pair(wide + narrow, narrow) for wide, narrow in pairwise(widths[::-1]))
        self.head = nn.Conv2D(widths[0], CLASSES, 1)

    def forward(self, images: paddle.Tensor) -> paddle.Tensor:
        x = self.first(images)
        skips = []
        for pair in self.down:
            skips.append(x)
            x = pair(F.max_pool2d(x, 2))
        for pair in self.up:
            x = F.interpolate(x, scale_factor=2, mode="bilinear")
            x = pair(paddle.concat([skips.pop(), x], axis=1))
        return self.head(x)


class Transformer(nn.Layer):
    """From tokens (N, length, 256) to logits (N, classes). Its layers keep their default dropout of 0.1."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(*(nn.TransformerEncoderLayer(256, 8, 1024) for _ in range(4)))
        self.head = nn.Linear(256, CLASSES)

    def forward(self, tokens: paddle.Tensor) -> paddle.Tensor:
        return self.head(self.encoder(tokens).mean(axis=1))


#: What builds each, and the shape of its float32 input. Every network's logits have the classes on axis 1.
NETWORKS: dict[str, tuple[Callable[[], nn.Layer], tuple[int, ...]]] = {
    "resnet18": (partial(models.resnet18, num_classes=CLASSES), (8, 3, 128, 128)),
    "mobilenet": (partial(models.mobilenet_v3_large, num_classes=CLASSES), (8, 3, 128, 128)),
    "unet": (UNet, (2, 3, 128, 128)),
    "transformer": (Transformer, (8, 96, 256)),
}
