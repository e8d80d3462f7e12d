"""The `train_cfg` and `test_cfg` sections."""

from dataclasses import dataclass
from typing import Annotated, Literal

from psenet.configs.schema.ranges import (
    BelowOne,
    Count,
    Fraction,
    MapCount,
    NonNegative,
    Positive,
    PositiveInt,
    Range,
    Seed,
)


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    epoch: PositiveInt
    lr: Positive = 1e-3
    #: `polylr`, or the epochs at which the rate falls to a tenth.
    schedule: Literal["polylr"] | tuple[Count, ...] = "polylr"
    warmup_steps: Count = 0
    optimizer: Literal["Adam", "SGD"] = "Adam"
    #: SGD only.
    momentum: BelowOne = 0.0
    #: None gives the original's: 0 for Adam and 5e-4 for SGD.
    weight_decay: NonNegative | None = None
    #: Weights to fine-tune: a file or a run folder.
    pretrain: str | None = None
    seed: Seed = 0
    freeze_bn: bool = False
    #: How many of the backbone's parts do not train: the stem, and then its four stages.
    freeze_stages: Annotated[int, Range("from 0 to 5", lambda value: 0 <= value <= 5)] = 0
    #: BatchNorm statistics over the global batch. GPUs only.
    sync_bn: bool = False
    #: Mixed precision; True means float16. GPUs only.
    amp: bool | Literal["float16", "bfloat16"] = False
    #: Split each rank's share into this many passes. The global batch stays the same.
    accumulate: PositiveInt = 1
    #: The largest norm of the whole gradient. 0 or None does not clip.
    clip_grad: NonNegative | None = None
    #: The decay of a moving average of the weights, which is then what gets evaluated. 0 or None keeps none.
    ema: BelowOne | None = None
    log_every: PositiveInt = 20
    #: In steps. 0 leaves the saves at each epoch's end and on the timer.
    save_every: Count = 0
    #: In epochs. 0 turns evaluation off.
    eval_every: Count = 10
    #: Each gets the metrics and sample predictions, if its library is installed.
    dashboards: tuple[Literal["tensorboard", "visualdl"], ...] = ("tensorboard", "visualdl")
    #: At the end, choose `min_score` and `min_area` for the best weights on `data.val`, and store them with the run.
    tune_thresholds: bool = False


@dataclass(frozen=True, kw_only=True)
class TestConfig:
    __test__ = False  # pytest collects classes by this prefix

    min_score: Fraction = 0.85
    min_area: NonNegative = 16
    #: How many maps decoding uses, from the text map on. The loader fills in all of them.
    kernel_num: MapCount = 7
    bbox_type: Literal["rect", "poly"] = "rect"
    protocol: Literal["iou", "deteval"] = "iou"
    #: Where `evaluate` writes its detections: a zip, or else a folder.
    result_path: str | None = None
