"""`metrics.jsonl`: a row for each step and each evaluation, flushed as it is written."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from psenet.system import files

Row = dict[str, Any]

#: How long a step took, and where its time went.
TIMING = ("seconds", "data_seconds", "compute_seconds", "wait_seconds", "images_per_second")
#: The keys that the engine writes. All others are the task's.
ENGINE_KEYS = frozenset(
    {"event", "step", "epoch", "time", "lr", "grad_norm", "split", "weights_step", "best", "early_stop", *TIMING}
)


def task_values(row: Row) -> dict[str, float]:
    """The numbers in a row that the task's `loss` or `evaluate` returned."""
    return {key: value for key, value in row.items() if key not in ENGINE_KEYS and isinstance(value, int | float)}


def read_rows(path: Path) -> Iterator[Row]:
    """The whole rows of a file that may be missing, or may end in half a row."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                if isinstance(row := json.loads(line), dict) and isinstance(row.get("step"), int):
                    yield row


def last_evaluations(path: Path) -> dict[str, Row]:
    return {row["split"]: row for row in read_rows(path) if row.get("event") == "eval"}


def copy_rows(source: Path, target: Path, last_step: int) -> None:
    """Write the rows up to a step, which drops those that a resume is about to repeat."""
    with files.writing_to(target), files.replacing(target) as file:
        file.writelines(_encode(row) for row in read_rows(source) if row["step"] <= last_step)


class MetricsLog:
    """A call that has failed can be made again: it writes the same bytes to the same place."""

    def __init__(self, path: Path, step: int) -> None:
        """Continue the file after `step`."""
        copy_rows(path, path, step)
        self._path, self._synced_size = path, path.stat().st_size
        self._unsynced = bytearray()

    def append(self, row: Row) -> None:
        line = _encode(row)
        with files.writing_to(self._path), self._path.open("r+b") as file:
            file.seek(self._synced_size + len(self._unsynced))
            file.write(line)
        self._unsynced += line

    def sync(self) -> None:
        """Call this before a checkpoint, which must not outlast the rows that lead up to it."""
        with files.writing_to(self._path), self._path.open("r+b") as file:
            # Written again, since the system may drop what it once failed to flush, and report that only once.
            file.seek(self._synced_size)
            file.write(self._unsynced)
            file.flush()
            os.fsync(file.fileno())
        self._synced_size += len(self._unsynced)
        self._unsynced.clear()


def _encode(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"
