"""The `model` section."""

from dataclasses import dataclass
from typing import Literal

from psenet.configs.schema.ranges import MapCount, NonNegative, PositiveInt

#: The channels of each backbone's four stages, at strides 4, 8, 16 and 32.
STAGE_CHANNELS: dict[str, tuple[int, int, int, int]] = {
    "tiny": (16, 24, 32, 48),
    "resnet18": (64, 128, 256, 512),
    "resnet34": (64, 128, 256, 512),
    "resnet50": (256, 512, 1024, 2048),
    "resnet101": (256, 512, 1024, 2048),
}
THIN_CHANNELS = 96


@dataclass(frozen=True, kw_only=True)
class BackboneConfig:
    type: Literal["tiny", "resnet18", "resnet34", "resnet50", "resnet101"]
    stem: Literal["deep", "classic"] = "deep"
    #: `thin` puts one narrow block in the place of a ResNet's last stage, which holds most of its weights.
    last_stage: Literal["full", "thin"] = "full"
    #: True for ImageNet weights, or the name of a Hugging Face repository, or a file.
    pretrained: bool | str = False

    @property
    def channels(self) -> tuple[int, ...]:
        """Of the four stages."""
        full = STAGE_CHANNELS[self.type]
        return (*full[:3], THIN_CHANNELS) if self.last_stage == "thin" and self.type != "tiny" else full


@dataclass(frozen=True, kw_only=True)
class NeckConfig:
    type: Literal["FPN"] = "FPN"
    #: Follows from the backbone. Checked against it where given.
    in_channels: tuple[PositiveInt, ...] | None = None
    #: Unused, as in the original: the neck is a quarter as wide as `detection_head.in_channels`.
    out_channels: PositiveInt | None = None


@dataclass(frozen=True, kw_only=True)
class TextLossConfig:
    type: Literal["DiceLoss"] = "DiceLoss"
    loss_weight: NonNegative = 0.7


@dataclass(frozen=True, kw_only=True)
class KernelLossConfig:
    type: Literal["DiceLoss"] = "DiceLoss"
    loss_weight: NonNegative = 0.3
    #: Of a cross-entropy that keeps the smallest kernel out of the gaps between neighbouring words.
    gap_weight: NonNegative = 0.0


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    type: Literal["PSENet_Head"] = "PSENet_Head"
    in_channels: PositiveInt = 1024
    hidden_dim: PositiveInt = 256
    #: The number of maps: the whole text, then ever smaller kernels.
    num_classes: MapCount = 7
    loss_text: TextLossConfig = TextLossConfig()
    loss_kernel: KernelLossConfig = KernelLossConfig()


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    type: Literal["PSENet"] = "PSENet"
    backbone: BackboneConfig
    neck: NeckConfig = NeckConfig()
    detection_head: HeadConfig = HeadConfig()
