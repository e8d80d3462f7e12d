"""What all contenders of one run of the benchmark have in common."""

import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, TypeVar

from benchmarks.processes import ROOT
from psenet.configs.loader import load_config
from psenet.configs.schema import Config

T = TypeVar("T")
#: What one round of one contender found, by name. Times are in seconds.
Measures = dict[str, float]

BUILD = ROOT / "build"
RECIPE = "psenet_r50_ic15_736"


@dataclass(frozen=True)
class Network:
    name: str
    recipe: str
    #: Values for the recipe's `auto` keys.
    overrides: dict[str, object]
    #: A rank's batch and crop against the peers, how many rounds they play, and the steps in each.
    batch_size: int
    crop: int
    rounds: int
    steps: int


#: What `finetune` chooses on a CPU for scanned pages. Its crops come from ICDAR 2015, like every other row's.
_FOR_PAGES = {
    "model.backbone.type": "resnet10",
    "model.backbone.last_stage": "thin",
    "train_cfg.freeze_stages": 2,
    "train_cfg.pretrain": None,
    "data.train.type": "PSENET_IC15",
    "data.train.short_size": 736,
    "data.train.holdout": 0.15,
    "train_cfg.lr": 2e-3,
    "train_cfg.ema_warmup": True,
    "model.detection_head.layout": False,
    "model.detection_head.loss_text.presence_weight": 0,
    "data.test.type": "PSENET_IC15",
}
#: The recipes for a CPU have the share of one of two ranks.
NETWORKS = {
    "ic15_cpu": Network("`ic15_cpu`", "ic15_cpu", {}, batch_size=8, crop=192, rounds=3, steps=1),
    "finetune": Network("`finetune` for pages", "finetune", _FOR_PAGES, batch_size=8, crop=128, rounds=3, steps=2),
    "resnet50": Network("ResNet-50", RECIPE, {}, batch_size=2, crop=256, rounds=2, steps=1),
}
#: What the table calls the networks of `stock`.
STOCK = {
    "resnet18": "stock ResNet-18, 8 x 128²",
    "mobilenet": "stock MobileNetV3-large, 8 x 128²",
    "unet": "a U-Net, 2 x 128²",
    "transformer": "four transformer layers, 8 x 96 x 256",
}
#: Low, so that they do not learn their one batch by heart, which would leave denormal gradients.
STOCK_RATE = 1e-5


@dataclass(frozen=True)
class Settings:
    #: The folder of ICDAR 2015.
    data: str
    device: Literal["cpu", "gpu"]
    cpu_time: bool
    quick: bool
    #: The numbers of threads at which the peers are met.
    threads: Sequence[int] = (1,)
    #: The root of another checkout to compare with.
    other: str | None = None

    @property
    def cores(self) -> int:
        """Those that this process is confined to."""
        return len(os.sched_getaffinity(0))

    def on_cpu(self) -> "Settings":
        return replace(self, device="cpu")

    def repeats(self, count: int) -> int:
        return 1 if self.quick else count

    def overrides(
        self, batch_size: int = 1, crop: int = 736, network: str = "resnet50", precision: str = "float32"
    ) -> dict[str, object]:
        """What turns the recipe into the benchmark's config."""
        return {
            "data.train.root": self.data,
            "data.test.root": self.data,
            "data.batch_size": batch_size,
            "data.train.img_size": crop,
            "model.backbone.pretrained": False,
            "train_cfg.amp": precision != "float32" and precision,
            **NETWORKS[network].overrides,
        }

    def config(
        self, batch_size: int = 1, crop: int = 736, network: str = "resnet50", precision: str = "float32"
    ) -> Config:
        return load_config(NETWORKS[network].recipe, self.overrides(batch_size, crop, network, precision))

    def seconds_each(self, work: Callable[[T], object], items: Sequence[T]) -> float:
        clock = time.process_time if self.cpu_time else time.perf_counter
        start = clock()
        for item in items:
            work(item)
        return (clock() - start) / len(items)


def precisions(processor: Measures) -> list[str]:
    return ["float32", "bfloat16"] if processor["has_bfloat16"] else ["float32"]


def peak_memory() -> int:
    """The most bytes that this process has had resident, with Python and its libraries."""
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)
