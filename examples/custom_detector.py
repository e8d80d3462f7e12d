"""A text detector with a backbone and an augmentation of its own, on generated words. This file is also its config.

From the repository root: `python examples/custom_detector.py`, or `psenet train examples/custom_detector.py`.
"""

from itertools import pairwise

from paddle import nn

import psenet


def block(inputs, outputs, stride):
    convolution = nn.Conv2D(inputs, outputs, 3, stride, padding=1, bias_attr=False)
    return nn.Sequential(convolution, nn.BatchNorm2D(outputs), nn.Hardswish())


class Slim(nn.Layer):
    """Maps images to four feature maps, at strides 4, 8, 16 and 32."""

    def __init__(self, width=8):
        super().__init__()
        self.stem = block(3, width, 2)
        widths = pairwise(width * factor for factor in (1, 2, 3, 4, 6))
        self.stages = nn.LayerList(nn.Sequential(block(a, b, 2), block(b, b, 1)) for a, b in widths)

    def forward(self, images):
        x, maps = self.stem(images), []
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        return maps


def invert(image, polygons, rng):
    """Draw from `rng` alone, so that a resumed run sees the same samples."""
    return (255 - image if rng.random() < 0.5 else image), polygons


_base_ = "quickstart"
model = dict(backbone=dict(type="examples.custom_detector:Slim", width=8))
data = dict(train=dict(transforms=["examples.custom_detector:invert"]))

if __name__ == "__main__":
    psenet.train(__file__)
