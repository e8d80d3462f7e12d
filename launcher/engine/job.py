"""What the user asked for, and what the ranks are given once the parent has checked it."""

import hashlib
import itertools
from dataclasses import dataclass
from pathlib import Path

from psenet.configs.schema import Config
from psenet.datasets.loading.order import SampleOrder
from psenet.datasets.loading.plan import LoaderPlan
from psenet.launcher.engine.schedule import Due, Position, splits_due
from psenet.launcher.runs.checkpoint import Checkpoint, Manifest
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runs.metrics import read_rows

MEMORY_ADVICE = (
    "Raise train_cfg.accumulate, or lower data.batch_size, data.train.img_size, data.train.final_img_size, "
    "data.num_workers or --nprocs."
)


@dataclass(frozen=True, kw_only=True)
class Request:
    config: Config
    folder: RunFolder
    #: A folder that must hold a checkpoint, or True for the save folder if it holds one.
    resume: Path | bool = False
    overwrite: bool = False
    stop_after: int | None = None
    #: When the time limit ends, as `time.time()`.
    deadline: float | None = None
    max_restarts: int = 0
    #: In seconds. 0 never counts a rank as stalled.
    stall_timeout: float = 0


@dataclass(frozen=True)
class DataFacts:
    order: SampleOrder
    #: Of each split that the run uses.
    fingerprints: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Job:
    """A recipe with no open handle in it, so it can cross to any process."""

    request: Request
    data: DataFacts
    loading: LoaderPlan
    lineage: list[str]
    #: None starts from the initial weights.
    checkpoint: Checkpoint | None

    @property
    def config(self) -> Config:
        return self.request.config

    @property
    def start(self) -> Position:
        return start_of(self.checkpoint.manifest if self.checkpoint else None, self.data)

    @property
    def steps(self) -> int:
        """How many steps to take, unless a signal or the time limit comes first."""
        left, stop_after = self.start.steps_left(self.config.train_cfg.epoch), self.request.stop_after
        return left if stop_after is None else max(0, min(left, stop_after - self.start.step))

    @property
    def val_fingerprint(self) -> str | None:
        """Of all that a validation score depends on besides the weights. None if the run does not validate."""
        val, test = self.config.data.val, self.config.test_cfg
        if val is None or "val" not in self.data.fingerprints:
            return None
        thresholds = float(test.min_score), float(test.min_area), test.kernel_num, test.bbox_type
        # The fingerprint of a user's class knows only its length.
        terms = f"{self.data.fingerprints['val']} {val.short_size} {thresholds}{val.arguments or ''}"
        if test.protocol != "iou":  # which goes unsaid, so that the scores of runs without the key still compare
            terms += f" {test.protocol}"
        return hashlib.sha256(terms.encode()).hexdigest()

    def splits_owed(self) -> list[Due]:
        """The evaluations that were cut short after the checkpoint was saved."""
        start = self.start
        due = splits_due(self.config, start)
        rows = [row for row in read_rows(self.request.folder.metrics) if row["step"] == start.step] if due else []
        if not any(row.get("event") == "train" for row in rows):  # the checkpoint came without its history
            return []
        done = {row.get("split") if row.get("event") == "eval" else row.get("event") for row in rows}
        return list(itertools.dropwhile(done.__contains__, due))  # each depends on those before it


def start_of(saved: Manifest | None, data: DataFacts) -> Position:
    if saved is None:
        return Position(0, 0, data.order.steps_per_epoch)
    position = Position(saved.step, saved.epoch * saved.steps_per_epoch + saved.iter, saved.steps_per_epoch)
    return position.rescaled(data.order.steps_per_epoch)
