"""The table's rows, and the projection that follows from them, as Markdown."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

HEADER = "| Work | psenet | Compared with | Ratio | Target |\n|---|---|---|---|---|"
#: Assumed, not measured: the 736² images that one GPU trains on in a second.
GPU_IMAGES_PER_SECOND = 50
_UNITS = {"s": 1, "ms": 1e-3, "µs": 1e-6, "MB": 1e6, "%": 0.01}


@dataclass(frozen=True)
class Row:
    """Two costs, each measured in several rounds. The ratio is the other's to ours, so higher is better."""

    key: str
    work: str
    unit: str
    ours: Sequence[float]
    rival: str
    theirs: Sequence[float]
    target: float | None = None

    @property
    def ratio(self) -> float:
        return statistics.median(self.theirs) / statistics.median(self.ours)

    @property
    def missed(self) -> bool:
        return self.target is not None and self.ratio < self.target

    def __str__(self) -> str:
        target = "" if self.target is None else f"{self.target:g}x" + ", missed" * self.missed
        ours, theirs = (_figure(values, self.unit) for values in (self.ours, self.theirs))
        return f"| {self.work} | {ours} | {self.rival}: {theirs} | {_rounded(self.ratio)}x | {target} |"


def projection(seconds_per_sample: Mapping[str, Sequence[float]]) -> str:
    lines = [
        f"Projected loader cores, if a GPU trains on {GPU_IMAGES_PER_SECOND} images a second:\n",
        "| Loader | 8 GPUs | 64 GPUs |\n|---|---|---|",
    ]
    for name, seconds in seconds_per_sample.items():
        cores = GPU_IMAGES_PER_SECOND * statistics.median(seconds)
        lines.append(f"| {name} | {math.ceil(8 * cores)} | {math.ceil(64 * cores)} |")
    return "\n".join(lines)


def describe_threads(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"


def _figure(values: Sequence[float], unit: str) -> str:
    """The median, and half of the range."""
    median, spread = statistics.median(values) / _UNITS[unit], (max(values) - min(values)) / 2 / _UNITS[unit]
    return f"{_rounded(median)} ± {_rounded(spread, 2)} {unit}" if spread else f"{_rounded(median)} {unit}"


def _rounded(value: float, digits: int = 3) -> str:
    return f"{value:,.{max(0, digits - 1 - math.floor(math.log10(value)))}f}"
