"""What all contenders of one run of the benchmark have in common."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
class Settings:
    #: The folder of ICDAR 2015.
    data: str
    device: Literal["cpu", "gpu"]
    cpu_time: bool
    quick: bool

    def repeats(self, count: int) -> int:
        return 1 if self.quick else count

    def overrides(self, batch_size: int = 1, crop: int = 736) -> dict[str, object]:
        """What turns the recipe into the benchmark's config."""
        return {
            "data.train.root": self.data,
            "data.test.root": self.data,
            "data.batch_size": batch_size,
            "data.train.img_size": crop,
            "model.backbone.pretrained": False,
        }

    def config(self, batch_size: int = 1, crop: int = 736) -> Config:
        return load_config(RECIPE, self.overrides(batch_size, crop))

    def seconds_each(self, work: Callable[[T], object], items: Sequence[T]) -> float:
        clock = time.process_time if self.cpu_time else time.perf_counter
        start = clock()
        for item in items:
            work(item)
        return (clock() - start) / len(items)
