"""`best.pdparams`, with `best.json` to say how good it is and on which validation data."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from psenet.launcher.runs.checkpoint import FORMAT_VERSION, Arrays, Damaged, read_versioned_json, save_arrays
from psenet.system import files

WEIGHTS, RECORD = "best.pdparams", "best.json"


@dataclass(frozen=True)
class Best:
    step: int
    hmean: float
    #: Scores compare only on the same validation data and settings.
    val_fingerprint: str
    checksum: str


def read_best(folder: Path) -> Best | None:
    """None unless the record and the weights are both there and belong together."""
    try:
        content = read_versioned_json(folder / RECORD)
        best = Best(int(content["step"]), float(content["hmean"]), content["val_fingerprint"], content["checksum"])
        return best if files.checksum(folder / WEIGHTS) == best.checksum else None
    except (Damaged, KeyError, TypeError, ValueError, OSError):
        return None


def offer(folder: Path, weights: Arrays, step: int, hmean: float, val_fingerprint: str) -> bool:
    """Keep these weights unless better ones are kept. A tie goes to the later, which have trained longer."""
    best = read_best(folder)
    if best and best.val_fingerprint == val_fingerprint and (best.hmean, best.step) > (hmean, step):
        return False
    with files.writing_to(folder):
        files.require_space(folder, sum(array.nbytes for array in weights.values()))
        best = Best(step, hmean, val_fingerprint, save_arrays(folder / WEIGHTS, weights))
        files.save_text(folder / RECORD, json.dumps({"format_version": FORMAT_VERSION, **asdict(best)}, indent=1))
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
