"""Ways to run psenet from a test: as a real command, or as one rank inside the test's own process."""

import json
import os
import subprocess
import sys
import uuid
from functools import partial
from pathlib import Path

import psutil
import pytest

import psenet
from benchmarks.processes import ROOT, TAG, kill_all, spawned_by, tagged
from psenet.launcher.engine.fit import choose_values, with_values
from psenet.launcher.engine.job import Request
from psenet.launcher.engine.origin import check_resume_option
from psenet.launcher.engine.preflight import inspect_data, plan_for
from psenet.launcher.engine.start import idle_outcome, open_job
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runs.metrics import read_rows
from psenet.launcher.runtime.link import Link
from psenet.launcher.runtime.placement import Placement
from psenet.system.logs import messages_to

#: 24 images in batches of 6, so 4 steps an epoch and 12 in all.
TINY = str(ROOT / "tests" / "fixtures" / "tiny.yaml")

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="Paddle runs several ranks and workers only on Linux")


def rows(folder, event="train"):
    return [row for row in read_rows(Path(folder, "metrics.jsonl")) if row["event"] == event]


def column(folder, key, event="train"):
    return [row[key] for row in rows(folder, event)]


def manifest(folder):
    return json.loads(Path(folder, "checkpoint.json").read_text())


def weights(folder):
    return Path(folder, "checkpoint.pdparams").read_bytes()


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


class Command:
    """A real process in its own group, with standard output and error together."""

    def __init__(self, *arguments, cwd, env=None, prefix=()):
        self._tag = uuid.uuid4().hex
        self._log = Path(cwd, f"output-{self._tag}.log")
        variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        variables |= {"PYTHONPATH": str(ROOT), TAG: self._tag, "OMP_NUM_THREADS": "1", **(env or {})}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, *map(str, arguments)],
                cwd=cwd,
                env=variables,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text(encoding="utf-8", errors="replace")

    def finish(self, code=0, seconds=240):
        assert self.process.wait(seconds) == code, self.output
        return self.output

    def alive(self):
        """All its processes, orphans included."""
        return tagged(self._tag)

    def ranks(self):
        return spawned_by(psutil.Process(self.process.pid))

    def workers(self):
        return [worker for rank in self.ranks() for worker in spawned_by(rank)]

    def kill(self):
        kill_all(self.alive())
        self.process.wait()


def train_here(folder, *overrides, config=TINY, resume=False, overwrite=False, stop_after=None):
    """One rank with no process of its own, which saves the seconds of a start. Returns what it said."""
    from psenet.launcher.engine.loop import train_rank
    from psenet.launcher.runtime.group import Group

    said = []
    request = Request(
        config=psenet.load_config(config, overrides),
        folder=RunFolder(folder),
        resume=resume,
        overwrite=overwrite,
        stop_after=stop_after,
    )
    check_resume_option(request)
    folder.mkdir(parents=True, exist_ok=True)
    placement, link = Placement("cpu", 1, 1, 1), Link(0, partial(_keep_notice, said))
    if request.config.auto:
        request = with_values(request, choose_values(request, placement, said.append))
    data, loading = inspect_data(request.config, said.append), plan_for(request.config, placement, said.append)
    with messages_to(said.append):
        job = open_job(request, data, loading, said.append)
        outcome = idle_outcome(job) or train_rank(job, link, Group(link, placement))
    return "\n".join([*said, outcome.reason])


def _keep_notice(said, event):
    if hasattr(event, "text"):
        said.append(event.text)
