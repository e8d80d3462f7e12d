"""Starts a training run for a benchmark, and finds its processes from outside."""

import contextlib
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]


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
                env=os.environ | {"BENCHMARK_TAG": self._tag},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def roles(self) -> dict[str, list[psutil.Process]]:
        parent = psutil.Process(self.parent.pid)
        ranks = _spawned_by(parent)
        return {"parent": [parent], "rank": ranks, "worker": [child for rank in ranks for child in _spawned_by(rank)]}

    def alive(self) -> list[psutil.Process]:
        """Every process that any start of this run has made, orphans included."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("BENCHMARK_TAG") == self._tag:
                    found.append(process)
                    self.pids.add(process.pid)
        return found

    def rows(self) -> list[dict]:
        with contextlib.suppress(FileNotFoundError):
            *lines, _ = (self.folder / "metrics.jsonl").read_text().split("\n")
            return [json.loads(line) for line in lines]
        return []

    def steps(self) -> list[int]:
        return [row["step"] for row in self.rows() if row["event"] == "train"]

    def kill(self) -> None:
        for process in self.alive():
            with contextlib.suppress(psutil.Error):
                process.kill()


def _spawned_by(parent: psutil.Process) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        children = [child for child in parent.children() if "--multiprocessing-fork" in child.cmdline()]
        return sorted(children, key=lambda child: child.pid)
    return []
