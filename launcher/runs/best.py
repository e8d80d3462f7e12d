"""`best.pdparams`, with `best.json` to say how good it is and on which validation data.

Two files cannot be replaced at once. So the new record first waits under another name, and whichever of the two
records has the checksum of the weights is the true one.
"""

import contextlib
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from psenet.launcher.runs.checkpoint import FORMAT_VERSION, Arrays, Damaged, read_versioned_json, save_arrays
from psenet.system import files

WEIGHTS, RECORD = "best.pdparams", "best.json"
NEXT_WEIGHTS, NEXT_RECORD = ".next-best.pdparams", ".next-best.json"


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
        """Higher is better. A tie goes to the earlier weights, since nothing speaks for replacing them."""
        return merit({self.metric.lstrip("-"): self.value}, self.metric), -self.step

    def beats(self, kept: "Best | None") -> bool:
        is_rival = kept is not None and kept.val_fingerprint == self.val_fingerprint
        return not math.isnan(self.value) and not (kept and is_rival and kept.rank > self.rank)

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1)


def merit(values: Mapping[str, Any], metric: str) -> float:
    """The metric's value, turned so that higher is better. One that is missing or NaN is the worst."""
    value = values.get(metric.lstrip("-"), math.nan)
    return -math.inf if math.isnan(value) else -value if metric.startswith("-") else value


@contextlib.contextmanager
def open_best(folder: Path) -> Iterator[tuple[Best | None, BinaryIO | None]]:
    """The weights' file, if there is one, and its record, if one belongs to it. A live run may be replacing both."""
    while True:
        try:
            file = (folder / WEIGHTS).open("rb")
        except (FileNotFoundError, NotADirectoryError):
            break
        with file:
            records = [read_record(folder / name) for name in (NEXT_RECORD, RECORD)]  # in the order of the rename
            if (folder / WEIGHTS).exists() and os.path.samestat(os.fstat(file.fileno()), (folder / WEIGHTS).stat()):
                checksum = files.checksum_of(file)
                yield next((best for best in records if best and best.checksum == checksum), None), file
                return
    yield None, None


def read_best(folder: Path) -> Best | None:
    """None unless the record and the weights belong together. A failing disk raises, lest good weights be replaced."""
    with open_best(folder) as (best, _):
        return best


def save_best(folder: Path, best: Best, weights: Arrays) -> None:
    with files.writing_to(folder):
        _finish_saving(folder)
        files.require_space(folder, sum(array.nbytes for array in weights.values()))
        _publish(folder, replace(best, checksum=save_arrays(folder / NEXT_WEIGHTS, weights)))


def set_aside_unless(folder: Path, val_fingerprint: str | None) -> str | None:
    """Rename best weights that the coming steps cannot be compared with, lest they pass for the run's model."""
    with files.writing_to(folder):
        _finish_saving(folder)
        best = read_best(folder)
        if best is None or best.val_fingerprint == val_fingerprint:
            return None
        name = f"best_step{best.step}.pdparams"
        files.rename(folder / WEIGHTS, folder / name)
        files.remove(folder / RECORD)
    return name


def copy_best(source: Path, target: Path) -> None:
    with files.writing_to(target), open_best(source) as (best, file):
        if best and file:
            with files.replacing(target / NEXT_WEIGHTS) as copy:
                shutil.copyfileobj(file, copy)
            _publish(target, best)


def read_record(path: Path) -> Best | None:
    try:
        content = read_versioned_json(path)
        metric, value = (content["metric"], content["value"]) if "metric" in content else ("hmean", content["hmean"])
        return Best(int(content["step"]), str(metric), float(value), content["val_fingerprint"], content["checksum"])
    except (Damaged, KeyError, TypeError, ValueError) as fault:
        if isinstance(cause := fault.__cause__, OSError) and not isinstance(cause, FileNotFoundError):
            raise cause from None
        return None


def _publish(folder: Path, best: Best) -> None:
    files.save_text(folder / NEXT_RECORD, best.to_json())
    files.sync_folder(folder)
    files.rename(folder / NEXT_WEIGHTS, folder / WEIGHTS)
    files.rename(folder / NEXT_RECORD, folder / RECORD)
    files.sync_folder(folder)


def _finish_saving(folder: Path) -> None:
    """Complete or undo a save that a kill or a failure cut short."""
    if (waiting := read_record(folder / NEXT_RECORD)) and waiting == read_best(folder):
        files.rename(folder / NEXT_RECORD, folder / RECORD)
    for name in (NEXT_RECORD, NEXT_WEIGHTS):
        files.remove(folder / name)
