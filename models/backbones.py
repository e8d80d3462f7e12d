"""Backbones map images (N, 3, H, W) to four feature maps, at strides 4, 8, 16 and 32.

Their `parts` are the stem and the four stages, in order. A user's class needs them only for `freeze_stages`.
"""

import contextlib
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import paddle
from paddle import nn
from paddle.nn.initializer.lazy_init import lazy_init_helper

from psenet.configs.schema import STAGE_CHANNELS, BackboneConfig
from psenet.errors import ConfigError
from psenet.models.ops.batch_norm import freeze
from psenet.models.ops.layers import Conv, ConvBlock, FoldableNorm, MaxPool, ReLU
from psenet.system.user_code import check_arguments, describe_exception, import_subclass

_STRIDES = (4, 8, 16, 32)
_PARTS = 5
#: Of the images on which a user's backbone shows its maps.
_TRIAL_SHAPE = (1, 3, 128, 160)


def _shortcut(inputs: int, outputs: int, stride: int) -> nn.Layer:
    if inputs == outputs and stride == 1:
        return nn.Identity()
    return nn.Sequential(Conv(inputs, outputs, 1, stride), FoldableNorm(outputs))


class BasicBlock(nn.Layer):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = Conv(inputs, outputs, 3, stride), FoldableNorm(outputs)
        self.conv2, self.bn2 = Conv(outputs, outputs, 3), FoldableNorm(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)
        self.relu = ReLU()

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        y = self.relu(self.bn1(self.conv1(x)))
        return self.relu(self.bn2(self.conv2(y)), plus=self.downsample(x))


class Bottleneck(nn.Layer):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        width = outputs // 4
        self.conv1, self.bn1 = Conv(inputs, width, 1), FoldableNorm(width)
        self.conv2, self.bn2 = Conv(width, width, 3, stride), FoldableNorm(width)
        self.conv3, self.bn3 = Conv(width, outputs, 1), FoldableNorm(outputs)
        self.downsample = _shortcut(inputs, outputs, stride)
        self.relu = ReLU()

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        y = self.relu(self.bn1(self.conv1(x)))
        y = self.relu(self.bn2(self.conv2(y)))
        return self.relu(self.bn3(self.conv3(y)), plus=self.downsample(x))


def _stage(block: type[nn.Layer], depth: int, inputs: int, outputs: int, stride: int = 2) -> nn.Layer:
    return nn.Sequential(block(inputs, outputs, stride), *(block(outputs, outputs, 1) for _ in range(depth - 1)))


_RESNETS = {
    "resnet10": (BasicBlock, (1, 1, 1, 1)),
    "resnet18": (BasicBlock, (2, 2, 2, 2)),
    "resnet34": (BasicBlock, (3, 4, 6, 3)),
    "resnet50": (Bottleneck, (3, 4, 6, 3)),
    "resnet101": (Bottleneck, (3, 4, 23, 3)),
}


class ResNet(nn.Layer):
    """A ResNet whose stem is three 3x3 convolutions (`deep`) or one 7x7 (`classic`)."""

    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        self.relu = ReLU()
        self.deep_stem = config.stem == "deep"
        self.conv1, self.bn1 = Conv(3, 64, 3 if self.deep_stem else 7, stride=2), FoldableNorm(64)
        if self.deep_stem:
            self.conv2, self.bn2 = Conv(64, 64, 3), FoldableNorm(64)
            self.conv3, self.bn3 = Conv(64, 128, 3), FoldableNorm(128)
        self.pool = MaxPool(3, stride=2)

        (block, depths), channels = _RESNETS[config.type], config.channels
        self.layer1 = _stage(block, depths[0], 128 if self.deep_stem else 64, channels[0], stride=1)
        self.layer2 = _stage(block, depths[1], channels[0], channels[1])
        self.layer3 = _stage(block, depths[2], channels[1], channels[2])
        last_block, last_depth = (BasicBlock, 1) if config.last_stage == "thin" else (block, depths[3])
        self.layer4 = _stage(last_block, last_depth, channels[2], channels[3])

    def parts(self) -> list[nn.Layer]:
        *stem, first, second, third, fourth = self.children()
        return [nn.LayerList(stem), first, second, third, fourth]

    def forward(self, images: paddle.Tensor) -> list[paddle.Tensor]:
        x = self.relu(self.bn1(self.conv1(images)))
        if self.deep_stem:
            x = self.relu(self.bn2(self.conv2(x)))
            x = self.relu(self.bn3(self.conv3(x)))
        c2 = self.layer1(self.pool(x))
        c3 = self.layer2(c2)
        c4 = self.layer3(c3)
        return [c2, c3, c4, self.layer4(c4)]


class Tiny(nn.Layer):
    """Nine plain convolutions: enough to learn generated text on a CPU in a minute or two."""

    STEM_CHANNELS = 8

    def __init__(self) -> None:
        super().__init__()
        self.stem = ConvBlock(3, self.STEM_CHANNELS, 3, stride=2)
        self.stages = nn.LayerList(
            nn.Sequential(ConvBlock(inputs, outputs, 3, stride=2), ConvBlock(outputs, outputs, 3))
            for inputs, outputs in pairwise((self.STEM_CHANNELS, *STAGE_CHANNELS["tiny"]))
        )

    def parts(self) -> list[nn.Layer]:
        return [self.stem, *self.stages]

    def forward(self, images: paddle.Tensor) -> list[paddle.Tensor]:
        x = self.stem(images)
        features = []
        for stage in self.stages:
            x = stage(x)
            features.append(x)
        return features


def build_backbone(config: BackboneConfig) -> tuple[nn.Layer, tuple[int, ...]]:
    """The backbone, and the channels of its four maps."""
    if not config.is_custom:
        return Tiny() if config.type == "tiny" else ResNet(config), config.channels
    kind = import_subclass(config.type, "model.backbone.type", nn.Layer, "paddle.nn.Layer")
    arguments = dict(config.arguments)
    check_arguments(kind, arguments, config.type, "model.backbone")
    try:
        with _real_weights():
            backbone = kind(**arguments)
            maps = _try_out(backbone)
    except Exception as error:
        raise ConfigError(
            f"model.backbone.type: building {config.type} and running it on images of shape {list(_TRIAL_SHAPE)} "
            f"raised {describe_exception(error)}. Fix the class, or its keys in model.backbone."
        ) from error
    return backbone, _channels(maps, config.type)


def freeze_stages(model: nn.Layer, count: int) -> None:
    """Freeze the first `count` parts of a detector's backbone."""
    backbone = model.backbone
    if count == _PARTS:
        freeze(backbone)
    elif count:
        parts = backbone.parts() if hasattr(backbone, "parts") else []
        if len(parts) != _PARTS:
            raise ConfigError(
                f"train_cfg.freeze_stages is {count}, but {type(backbone).__name__} does not list its stages. "
                f"Give it a method `parts` that returns its stem and its four stages, or set the key to 0 or {_PARTS}."
            )
        for part in parts[:count]:
            freeze(part)


@contextlib.contextmanager
def _real_weights() -> Iterator[None]:
    """Suspend a caller's `paddle.LazyGuard`, under which a layer can neither load weights nor run."""
    lazy = lazy_init_helper()
    was_on = lazy.state
    lazy.disable()
    try:
        yield
    finally:
        if was_on:
            lazy.enable()


def _try_out(backbone: nn.Layer) -> Any:
    """Run it in eval mode, which leaves its statistics alone. Each layer then gets its own mode back."""
    modes = [(layer, layer.training) for layer in backbone.sublayers(include_self=True)]
    for layer, _ in modes:
        layer.training = False
    with paddle.no_grad():
        maps = backbone(paddle.zeros(_TRIAL_SHAPE))
    for layer, training in modes:
        layer.training = training
    return maps


def _channels(maps: Any, name: str) -> tuple[int, ...]:
    items = maps if isinstance(maps, list | tuple) else [maps]
    shapes = [list(item.shape) if isinstance(item, paddle.Tensor) else type(item).__name__ for item in items]
    batch, _, height, width = _TRIAL_SHAPE
    sizes = [[height // stride, width // stride] for stride in _STRIDES]
    if [shape[2:] for shape in shapes] != sizes:
        raise ConfigError(
            f"model.backbone.type: for images of shape {list(_TRIAL_SHAPE)}, {name} returns "
            f"{', '.join(map(str, shapes)) or 'nothing'}. Return a list of four maps, at strides 4, 8, 16 and 32: "
            f"{', '.join(f'[{batch}, C, {rows}, {columns}]' for rows, columns in sizes)}, with any channels C."
        )
    return tuple(item.shape[1] for item in items)
