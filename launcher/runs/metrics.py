"""`metrics.jsonl`: a row for each step and each evaluation, flushed as it is written."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from psenet.system import files

Row = dict[str, Any]

_LONGEST_ROW = 2**16
#: How the row of a step begins, as it is written here.
_STEP_ROW = re.compile(rb'\{"event": "train", "step": (\d+),')

#: How long a step took, and where its time went.
TIMING = ("seconds", "data_seconds", "compute_seconds", "wait_seconds", "images_per_second")
#: The keys that the engine writes. All others are the task's.
ENGINE_KEYS = frozenset(
    {"event", "step", "epoch", "time", "lr", "grad_norm", "split", "weights_step", "best", "early_stop", *TIMING}
)


def task_values(row: Row) -> dict[str, float]:
    """The numbers in a row that the task's `loss` or `evaluate` returned."""
    return {key: value for key, value in row.items() if key not in ENGINE_KEYS and isinstance(value, int | float)}


def describe_values(row: Row) -> str:
    """For the log line about a row. That of a step shows the loss by itself."""
    if row["event"] == "train":
        return " | ".join(f"{key}: {value:.3f}" for key, value in task_values(row).items() if key != "loss")
    return ", ".join(f"{key} {value:.4f}" for key, value in task_values(row).items())


def read_rows(path: Path, stride: int = 1) -> Iterator[Row]:
    """The whole rows of a file that may be missing, or may end in half a row.

    Those of steps that are no multiple of `stride` are passed over, without the cost of parsing them.
    """
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
        for line in file:
            start = _STEP_ROW.match(line)
            if start and int(start[1]) % stride:
                continue
            if row := _decode(line):
                yield row


def last_recorded_step(path: Path) -> int:
    """Only the file's end is read."""
    return next((row["step"] for row in _last_rows(path)), 0)


def last_trained_step(path: Path) -> int:
    """That of the last step's row. Only the file's end is read, so it is 0 after very many rows of other kinds."""
    return next((row["step"] for row in _last_rows(path) if row.get("event") == "train"), 0)


def _last_rows(path: Path) -> Iterator[Row]:
    """The newest first."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _LONGEST_ROW))
        yield from filter(None, map(_decode, reversed(file.readlines())))


def last_evaluations(path: Path) -> dict[str, Row]:
    """Only their lines are parsed, since a long run has millions of others."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        blocks = iter(lambda: file.read(_LONGEST_ROW) + file.readline(), b"")
        lines = (line for block in blocks if b"eval" in block for line in block.splitlines() if b'"eval"' in line)
        rows = filter(None, map(_decode, lines))
        return {row["split"]: row for row in rows if row.get("event") == "eval"}
    return {}


def copy_rows(source: Path, target: Path, last_step: int) -> None:
    """Write the rows up to a step, which drops those that a resume is about to repeat."""
    with files.writing_to(target), files.replacing(target) as file:
        file.writelines(_encode(row) for row in read_rows(source) if row["step"] <= last_step)


class MetricsLog:
    """One thread appends, and another writes. A write that has failed can be made again, to the same effect."""

    def __init__(self, path: Path, step: int, size: int | None) -> None:
        """Continue the file after the checkpoint at `step`, up to which it had `size` bytes if that is known."""
        self._path = path
        with path.open("a+b") as file:
            before = file.seek(0, os.SEEK_END)
            end = None if size is None else _end_of_history(file, step, size)
            if end is not None:
                file.truncate(end)
        if end is None:
            copy_rows(path, path, step)
        #: Once all rows so far are written.
        self.size = path.stat().st_size
        self.has_dropped_rows = self.size != before
        self._synced_size = self.size
        self._unsynced = bytearray()
        self._flushed = 0

    def append(self, row: Row) -> None:
        line = _encode(row)
        self._unsynced.extend(line)
        self.size += len(line)

    def flush(self) -> None:
        lines = self._unsynced[self._flushed :]
        with files.writing_to(self._path), self._path.open("r+b") as file:
            file.seek(self._synced_size + self._flushed)
            file.write(lines)
        self._flushed += len(lines)

    def sync(self) -> None:
        """Call this before a checkpoint, which must not outlast the rows that lead up to it."""
        lines = self._unsynced[:]
        with files.writing_to(self._path), self._path.open("r+b") as file:
            # Written again, since the system may drop what it once failed to flush, and report that only once.
            file.seek(self._synced_size)
            file.write(lines)
            file.flush()
            os.fsync(file.fileno())
        self._synced_size += len(lines)
        self._flushed = 0
        del self._unsynced[: len(lines)]


def _end_of_history(file: BinaryIO, step: int, size: int) -> int | None:
    """Past `size` and the resumes that follow it. None if the file was changed, so that no row of `step` ends there."""
    if size:
        file.seek(max(0, size - _LONGEST_ROW))
        before = file.read(min(size, _LONGEST_ROW))
        last = _decode(before.splitlines()[-1]) if before.endswith(b"\n") and file.tell() == size else None
        if last is None or last["step"] != step:
            return None
    file.seek(size)
    for line in file:
        if not line.endswith(b"\n") or (_decode(line) or {}).get("event") != "resume":
            break
        size += len(line)
    return size


def _decode(line: bytes) -> Row | None:
    with contextlib.suppress(ValueError):
        row = json.loads(line)
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            return row
    return None


def _encode(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"
