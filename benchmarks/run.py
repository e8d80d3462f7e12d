"""Starts a training run for a benchmark, and watches it from outside."""

import contextlib
import json
import os
import subprocess
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import psutil

from benchmarks.processes import ROOT, TAG, kill_all, spawned_by, tagged
from psenet.launcher.runs.metrics import Row


class Run:
    """The `dist_train.py` of a checkout, in a process group of its own. It can be started again and again."""

    def __init__(self, folder: Path, checkout: Path = ROOT, env: Mapping[str, str] | None = None) -> None:
        self.folder, self._script, self._tag = folder, checkout / "dist_train.py", uuid.uuid4().hex
        self._env = {**os.environ, "PYTHONPATH": str(checkout), TAG: self._tag, **(env or {})}
        self._env.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is not compiled again at each start
        #: Of every process that `alive` or `roles` has seen.
        self.pids: set[int] = set()
        self._metrics: BinaryIO | None = None
        self._rows: list[Row] = []

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *_: object) -> None:
        kill_all(self.alive())
        if self._metrics:
            self._metrics.close()

    def start(self, *arguments: object, cwd: Path | None = None) -> None:
        """It works in the folder above its own, unless told otherwise."""
        with self.folder.with_suffix(".log").open("ab") as log:
            self.parent = subprocess.Popen(
                [sys.executable, self._script, *map(str, arguments)],
                cwd=cwd or self.folder.parent,
                env=self._env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def roles(self) -> dict[str, list[psutil.Process]]:
        parent = psutil.Process(self.parent.pid)
        ranks = spawned_by(parent)
        workers = [child for rank in ranks for child in spawned_by(rank)]
        self.pids |= {process.pid for process in (parent, *ranks, *workers)}
        return {"parent": [parent], "rank": ranks, "worker": workers}

    def alive(self) -> list[psutil.Process]:
        """Every process that any start of this run has made, orphans included."""
        found = tagged(self._tag)
        self.pids |= {process.pid for process in found}
        return found

    def rows(self) -> list[Row]:
        """Reads only what is new, since the run needs the cores. A restart replaces the file."""
        path = self.folder / "metrics.jsonl"
        with contextlib.suppress(FileNotFoundError):
            if self._metrics and not os.path.samestat(os.fstat(self._metrics.fileno()), path.stat()):
                self._metrics.close()
                self._metrics, self._rows = None, []
            self._metrics = self._metrics or path.open("rb", buffering=0)
            *lines, unfinished = self._metrics.read().split(b"\n")
            self._metrics.seek(-len(unfinished), os.SEEK_CUR)
            self._rows += map(json.loads, filter(None, lines))
        return self._rows

    def step(self) -> int:
        return rows[-1]["step"] if (rows := self.rows()) else 0

    def saved_step(self) -> int:
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError):
            return json.loads((self.folder / "checkpoint.json").read_bytes())["step"]
        return 0

    def first_step_after(self, moment: float, *, restarted: bool) -> float | None:
        """The time of the first step since `moment`, or since the first restart after it."""
        first = answer = None
        for row in reversed(self.rows()):
            if row["time"] <= moment:
                break
            if row["event"] == "train":
                first = row["time"]
            elif row["event"] == "resume":
                answer = first
        return answer if restarted else first
