"""A detector's `model` and `test_cfg` sections, and its part of `train_cfg`."""

from dataclasses import dataclass
from typing import Annotated, Literal

from psenet.configs.schema.training import (
    AUTO,
    Arguments,
    Fraction,
    ImportName,
    NonNegative,
    Positive,
    PositiveInt,
    Range,
    TrainConfig,
)

_Threshold = Annotated[float, Range("above 0 and below 1", lambda value: 0 < value < 1)]
MapCount = Annotated[int, Range("from 2 to 32", lambda value: 2 <= value <= 32)]

#: The channels of each backbone's four stages, at strides 4, 8, 16 and 32.
STAGE_CHANNELS: dict[str, tuple[int, int, int, int]] = {
    "tiny": (16, 24, 32, 48),
    "resnet10": (64, 128, 256, 512),
    "resnet18": (64, 128, 256, 512),
    "resnet34": (64, 128, 256, 512),
    "resnet50": (256, 512, 1024, 2048),
    "resnet101": (256, 512, 1024, 2048),
}
THIN_CHANNELS = 96


@dataclass(frozen=True, kw_only=True)
class BackboneConfig:
    type: Literal["tiny", "resnet10", "resnet18", "resnet34", "resnet50", "resnet101", "auto"] | ImportName
    stem: Literal["deep", "classic"] = "deep"
    #: `thin` puts one narrow block in the place of a ResNet's last stage, which holds most of its weights.
    last_stage: Literal["full", "thin", "auto"] = "full"
    #: True for ImageNet weights, or the name of a Hugging Face repository, or a file.
    pretrained: bool | str = False
    #: The section's other keys, for the constructor of a user's class.
    arguments: Arguments = ()

    @property
    def is_custom(self) -> bool:
        return ":" in self.type

    @property
    def channels(self) -> tuple[int, ...]:
        """Of a built-in backbone's four stages."""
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
    #: Of a cross-entropy on whether there is text at all, in which each word counts alike.
    presence_weight: NonNegative = 0.0


@dataclass(frozen=True, kw_only=True)
class KernelLossConfig:
    type: Literal["DiceLoss"] = "DiceLoss"
    loss_weight: NonNegative = 0.3
    #: Of a cross-entropy that keeps the smallest kernel out of the gaps between neighbouring words.
    gap_weight: NonNegative = 0.0


@dataclass(frozen=True, kw_only=True)
class ProbabilityLossConfig:
    type: Literal["DiceLoss", "BCELoss"] = "DiceLoss"
    loss_weight: NonNegative = 5.0


@dataclass(frozen=True, kw_only=True)
class ThresholdLossConfig:
    loss_weight: NonNegative = 10.0


@dataclass(frozen=True, kw_only=True)
class BinaryLossConfig:
    loss_weight: NonNegative = 1.0


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """The keys of every family's head. `loader.families` says which are whose."""

    type: Literal["PSENet_Head", "DBHead"] = "PSENet_Head"
    in_channels: PositiveInt = 1024
    hidden_dim: PositiveInt = 256
    #: The number of maps: the whole text, then ever smaller kernels.
    num_classes: MapCount = 7
    #: The side of a logit in pixels. The kernels of words under 12 pixels high are too thin for 4.
    stride: Literal[2, 4] = 4
    #: Also learn whole lines, and which way is up.
    layout: bool | Literal["auto"] = False
    loss_text: TextLossConfig = TextLossConfig()
    loss_kernel: KernelLossConfig = KernelLossConfig()

    #: The width of DBNet's head at stride 2.
    upsample_dim: PositiveInt = 16
    #: How steep its stand-in for a threshold is.
    k: Positive = 50.0
    loss_probability: ProbabilityLossConfig = ProbabilityLossConfig()
    loss_threshold: ThresholdLossConfig = ThresholdLossConfig()
    loss_binary: BinaryLossConfig = BinaryLossConfig()


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    type: Literal["PSENet", "DBNet"] = "PSENet"
    #: What the labels outline, and so what the model finds. With `auto`, training tells from the labels.
    unit: Literal["words", "lines", "auto"] = "auto"
    backbone: BackboneConfig
    neck: NeckConfig = NeckConfig()
    detection_head: HeadConfig = HeadConfig()


@dataclass(frozen=True, kw_only=True)
class DetectorTrainConfig(TrainConfig):
    lr: Annotated[Positive, AUTO] = TrainConfig.lr
    #: Choose the best weights among the run's own, even if the detector that it starts from is better.
    forget_start: bool = False
    #: How many of the backbone's parts do not train: the stem, and then its four stages.
    freeze_stages: Annotated[int, Range("from 0 to 5", lambda value: 0 <= value <= 5), AUTO] = 0
    #: At the end, choose `min_score` and `min_area` for the best weights on `data.val`, and store them with the run.
    tune_thresholds: bool = False


@dataclass(frozen=True, kw_only=True)
class TestConfig:
    __test__ = False  # pytest collects classes by this prefix

    min_score: Fraction = 0.85
    min_area: NonNegative = 16
    #: How many maps decoding uses, from the text map on. The loader fills in all of them.
    kernel_num: MapCount = 7
    #: PSENet's: the probability in the smallest kernel above which a pixel is a seed. A higher one parts more words.
    seed_score: _Threshold = 0.5
    #: PSENet's: multiply a word's score by the mean probability of its seed, which is low where words are in doubt.
    score_seeds: bool = False
    #: PSENet's: average the text's probability over a word's seed only, so that a small word's edges do not lower it.
    score_inside: bool = False
    #: DBNet's: the probability above which a pixel is part of a kernel, and how far kernels grow.
    pixel_score: _Threshold = 0.3
    unclip_ratio: NonNegative = 1.5
    #: `rect` encloses a word's pixels. `fitted` is a rectangle that leaves out their ragged edge.
    bbox_type: Literal["rect", "fitted", "poly"] = "rect"
    #: Never predict in bfloat16, which a CPU with instructions for it otherwise does.
    float32: bool = False
    protocol: Literal["iou", "deteval"] = "iou"
    #: Where `evaluate` writes its detections: a zip, or else a folder.
    result_path: str | None = None
