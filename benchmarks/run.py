"""Starts a training run for a benchmark, and finds its processes from outside."""

import os
import subprocess
import sys
import uuid
from pathlib import Path

import psutil

from benchmarks.processes import ROOT, TAG, kill_all, spawned_by, tagged
from psenet.launcher.runs.metrics import Row, read_rows


class Run:
    """`dist_train.py --resume` in a process group of its own. It can be started again and again."""

    def __init__(self, folder: Path, *arguments: str) -> None:
        self.folder, self._arguments, self._tag = folder, arguments, uuid.uuid4().hex
        #: Of every process that `alive` has seen.
        self.pids: set[int] = set()
        self.start()

    def start(self) -> None:
        with self.folder.with_suffix(".log").open("ab") as log:
            self.parent = subprocess.Popen(
                [sys.executable, ROOT / "dist_train.py", *self._arguments, "--checkpoint", self.folder, "--resume"],
                env=os.environ | {TAG: self._tag},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def roles(self) -> dict[str, list[psutil.Process]]:
        parent = psutil.Process(self.parent.pid)
        ranks = spawned_by(parent)
        return {"parent": [parent], "rank": ranks, "worker": [child for rank in ranks for child in spawned_by(rank)]}

    def alive(self) -> list[psutil.Process]:
        """Every process that any start of this run has made, orphans included."""
        found = tagged(self._tag)
        self.pids |= {process.pid for process in found}
        return found

    def rows(self) -> list[Row]:
        return list(read_rows(self.folder / "metrics.jsonl"))

    def steps(self) -> list[int]:
        return [row["step"] for row in self.rows() if row["event"] == "train"]

    def kill(self) -> None:
        kill_all(self.alive())
