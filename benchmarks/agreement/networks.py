"""The smallest of each family in `paddle.vision.models`, and networks of PaddleSeg, all with fresh weights."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from paddle import nn
from paddle.vision import models

from benchmarks.processes import ROOT

#: Where `make agreement` installs it.
PADDLESEG = ROOT / "build/paddleseg"
_CLASSES = 10
_SMALL = (4, 3, 64, 64)
#: BatchNorm over a handful of values magnifies rounding, so networks that end on a tiny map get a larger input.
_MEDIUM = (4, 3, 128, 128)
_IMAGENET = (2, 3, 224, 224)

Network = tuple[Callable[[], nn.Layer], tuple[int, ...]]


def _vision(name: str, shape: tuple[int, ...] = _SMALL, classes: int = _CLASSES) -> Network:
    return partial(getattr(models, name), num_classes=classes), shape


def _segmenter(name: str, shape: tuple[int, ...] = _SMALL, backbone: str = "", **arguments: Any) -> Network:
    def build() -> nn.Layer:
        os.environ["SEG_HOME"] = str(PADDLESEG / "home")  # its import makes folders there
        if str(PADDLESEG) not in sys.path:
            sys.path.append(str(PADDLESEG))
        import paddleseg

        parts = {"backbone": getattr(paddleseg.models.backbones, backbone)()} if backbone else {}
        return getattr(paddleseg.models, name)(num_classes=_CLASSES, **parts, **arguments)

    return build, shape


#: What builds each, and the shape of its input.
VISION = {
    "lenet": _vision("LeNet", (4, 1, 28, 28)),
    "alexnet": _vision("alexnet", _IMAGENET),
    "vgg": _vision("vgg11", classes=0),  # without a classifier of 120 million weights
    "resnet": _vision("resnet18"),
    "resnext": _vision("resnext50_32x4d"),
    "wide_resnet": _vision("wide_resnet50_2"),
    "mobilenet_v1": _vision("mobilenet_v1"),
    "mobilenet_v2": _vision("mobilenet_v2"),
    "mobilenet_v3": _vision("mobilenet_v3_small"),
    "densenet": _vision("densenet121"),
    "inception": _vision("inception_v3", (2, 3, 171, 171)),
    "squeezenet": _vision("squeezenet1_1"),
    "googlenet": _vision("googlenet", _IMAGENET),
    "shufflenet": _vision("shufflenet_v2_x0_25", _MEDIUM),
}
SEGMENTERS = {
    "unet": _segmenter("UNet", (2, 3, 64, 64), use_deconv=True),
    "unet_plusplus": _segmenter("UNetPlusPlus", (2, 3, 64, 64)),
    "bisenet": _segmenter("BiSeNetV2", _MEDIUM),
    "fast_scnn": _segmenter("FastSCNN", _MEDIUM),
    "enet": _segmenter("ENet"),
    "espnet": _segmenter("ESPNetV2", _MEDIUM),
    "hardnet": _segmenter("HarDNet", _MEDIUM),
    "deeplab": _segmenter("DeepLabV3P", backbone="ResNet18_vd"),
    "ocrnet": _segmenter("OCRNet", backbone="HRNet_W18_Small_V1", backbone_indices=[0]),
    "pp_liteseg": _segmenter("PPLiteSeg", _MEDIUM, backbone="STDC1"),
    "segformer": _segmenter("SegFormer", backbone="MixVisionTransformer_B0", embedding_dim=256),
    "topformer": _segmenter("TopFormer", _MEDIUM, backbone="TopTransformer_Tiny"),
}
NETWORKS = VISION | SEGMENTERS
