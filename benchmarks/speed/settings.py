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
    #: What turns the recipe into it.
    overrides: dict[str, object]
    #: A rank's batch and crop against the peers, how many rounds they play, and the steps in each.
    batch_size: int
    crop: int
    rounds: int
    steps: int


#: Spelt out, so that figures stay comparable when the recipe of that name changes.
_IC15_CPU = {
    "model.backbone.type": "resnet18",
    "model.backbone.stem": "classic",
    "model.backbone.last_stage": "thin",
    "model.neck.in_channels": (64, 128, 256, 96),
    "model.detection_head.in_channels": 192,
    "model.detection_head.hidden_dim": 48,
    "model.detection_head.loss_kernel.gap_weight": 0.2,
    "data.train.word_crops": 1,
    "train_cfg.freeze_stages": 2,
    "train_cfg.ema": 0.99,
}
NETWORKS = {
    "ic15_cpu": Network("`ic15_cpu`", _IC15_CPU, batch_size=4, crop=192, rounds=4, steps=3),
    "resnet50": Network("ResNet-50", {}, batch_size=2, crop=256, rounds=2, steps=1),
}


@dataclass(frozen=True)
class Settings:
    #: The folder of ICDAR 2015.
    data: str
    device: Literal["cpu", "gpu"]
    cpu_time: bool
    quick: bool
    #: The numbers of threads at which the peers are met.
    threads: Sequence[int] = (1,)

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
        return load_config(RECIPE, self.overrides(batch_size, crop, network, precision))

    def seconds_each(self, work: Callable[[T], object], items: Sequence[T]) -> float:
        clock = time.process_time if self.cpu_time else time.perf_counter
        start = clock()
        for item in items:
            work(item)
        return (clock() - start) / len(items)


def peak_memory() -> int:
    """The most bytes that this process has had resident, with Python and its libraries."""
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)
