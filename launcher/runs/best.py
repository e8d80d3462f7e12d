"""`best.pdparams`, with `best.json` to say how good it is and on which validation data."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from psenet.launcher.runs.checkpoint import FORMAT_VERSION, Arrays, Damaged, read_versioned_json, save_arrays
from psenet.system import files

WEIGHTS, RECORD = "best.pdparams", "best.json"


@dataclass(frozen=True)
class Best:
    step: int
    #: As `train_cfg.best` names it, with a minus if it should fall, and its value.
    metric: str
    value: float
    #: Scores compare only on the same validation data and settings.
    val_fingerprint: str
    checksum: str = ""

    @property
    def rank(self) -> tuple[float, int]:
        """Higher is better. A tie goes to the later weights, which have trained longer."""
        return merit({self.metric.lstrip("-"): self.value}, self.metric), self.step


def merit(values: Mapping[str, Any], metric: str) -> float:
    """The metric's value, turned so that higher is better. One that is missing or NaN is the worst."""
    value = values.get(metric.lstrip("-"), math.nan)
    return -math.inf if math.isnan(value) else -value if metric.startswith("-") else value


def read_best(folder: Path) -> Best | None:
    """None unless the record and the weights are both there and belong together."""
    try:
        content = read_versioned_json(folder / RECORD)
        metric, value = (content["metric"], content["value"]) if "metric" in content else ("hmean", content["hmean"])
        best = Best(int(content["step"]), str(metric), float(value), content["val_fingerprint"], content["checksum"])
        return best if files.checksum(folder / WEIGHTS) == best.checksum else None
    except (Damaged, KeyError, TypeError, ValueError, OSError):
        return None


def offer(folder: Path, candidate: Best, weights: Callable[[], Arrays]) -> bool:
    """Keep these weights unless better ones are kept."""
    best = read_best(folder)
    if math.isnan(candidate.value) or (
        best and best.val_fingerprint == candidate.val_fingerprint and best.rank > candidate.rank
    ):
        return False
    with files.writing_to(folder):
        arrays = weights()
        files.require_space(folder, sum(array.nbytes for array in arrays.values()))
        best = replace(candidate, checksum=save_arrays(folder / WEIGHTS, arrays))
        content = {best.metric.lstrip("-"): best.value, "format_version": FORMAT_VERSION, **asdict(best)}
        files.save_text(folder / RECORD, json.dumps(content, indent=1))
    return True


def set_aside_unless(folder: Path, val_fingerprint: str | None) -> str | None:
    """Rename best weights that the coming steps cannot be compared with, lest they pass for the run's model."""
    best = read_best(folder)
    if best is None or best.val_fingerprint == val_fingerprint:
        return None
    name = f"best_step{best.step}.pdparams"
    with files.writing_to(folder):
        files.rename(folder / WEIGHTS, folder / name)
        (folder / RECORD).unlink()
    return name


def copy_best(source: Path, target: Path) -> None:
    if read_best(source):
        with files.writing_to(target):
            for name in (WEIGHTS, RECORD):
                files.copy(source / name, target / name)
