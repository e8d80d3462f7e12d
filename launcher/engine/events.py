"""What ranks report about a run, and how it ended."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from psenet.launcher.engine.schedule import Position


@dataclass(frozen=True)
class Notice:
    """Shown once, however many ranks and attempts send it."""

    text: str


@dataclass(frozen=True)
class StepDone:
    position: Position
    #: As in `metrics.jsonl`.
    row: dict[str, Any]


@dataclass(frozen=True)
class Evaluating:
    split: str
    done: int
    total: int


@dataclass(frozen=True)
class Evaluated:
    row: dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    step: int
    reason: Literal["finished", "already finished", "--stop-after", "--time-limit", "signal"]


@dataclass(frozen=True)
class TrainResult:
    """What `psenet.train` returns."""

    folder: Path
    step: int
    #: False if `stop_after` or `time_limit` stopped the run before its last epoch's end.
    finished: bool
