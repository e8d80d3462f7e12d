"""Ways to run psenet from a test: as a real command, or as one rank inside the test's own process."""

import contextlib
import io
import json
import os
import socket
import subprocess
import sys
import uuid
from pathlib import Path
from unittest import mock

import psutil
import pytest

import psenet
from benchmarks.processes import ROOT, TAG, kill_all, spawned_by, tagged
from psenet.configs.loader import DataOptions
from psenet.detection.task import TextDetection
from psenet.launcher import setup
from psenet.launcher.runs.metrics import TIMING, read_rows
from psenet.launcher.runs.snapshot import LAYOUT
from psenet.launcher.runtime.in_process import run_here
from psenet.launcher.runtime.link import Link
from psenet.launcher.runtime.placement import Placement
from psenet.launcher.runtime.supervisor import Supervisor
from psenet.models.weights.files import read_weights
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


def results(folder):
    """All that a run leaves, but for its times and its number of ranks."""
    files = [read_weights(Path(folder, name)) for name in ("checkpoint.pdparams", "checkpoint.pdopt", "best.pdparams")]
    arrays = [{key: array.tobytes() for key, array in file.items() if key != LAYOUT} for file in files]
    rows = [
        {key: value for key, value in row.items() if "second" not in key and key != "time"}
        for row in read_rows(Path(folder, "metrics.jsonl"))
        if row["event"] != "resume"
    ]
    return rows, arrays


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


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


def one_rank(send=lambda message: None):
    """A process group of this process alone."""
    from psenet.launcher.runtime.process_group import ProcessGroup

    return ProcessGroup(Link(0, send), Placement("cpu", 1, 1, 1))


def _run_here(supervisor, work, *_):
    with mock.patch.object(Placement, "activate"):  # the tests' own threads and memory stay as they are
        return run_here(supervisor, work)


def train_here(folder, *overrides, config=TINY, **options):
    """`psenet.train` with its rank inside this process, which saves the seconds of a start. Returns what it said."""

    with mock.patch.object(Supervisor, "run", _run_here), contextlib.redirect_stdout(io.StringIO()) as said:
        psenet.train(config, checkpoint=folder, overrides=overrides, device="cpu", **options)
    return said.getvalue()


def survive_deaths(python, folder, device, env=None):
    """Runs `doomed_loop.py` with its deaths and without, compares the two runs, and returns what the first said."""

    def train(name, *arguments):
        options = "--nprocs", 2, "--device", device, "--checkpoint", name, "--max-restarts", 7
        return python("-m", "psenet", "run", *options, ROOT / "tests" / "doomed_loop.py", *arguments, env=env).finish()

    def history(name):
        kept = [row for row in read_rows(folder / name / "metrics.jsonl") if row["event"] != "resume"]
        return [{key: value for key, value in row.items() if key not in ("time", *TIMING)} for row in kept]

    said = train("broken", "--doomed")
    assert said.count("Restarting") == len(list(folder.glob("died-*"))) == 7, said
    train("whole")
    assert history("broken") == history("whole")
    for name in ("checkpoint.pdparams", "checkpoint.pdopt", "best.pdparams"):
        assert (folder / "broken" / name).read_bytes() == (folder / "whole" / name).read_bytes(), name
    return said


def set_up(config, *overrides, data=None, val=None, continued=None, saved=None, reload_data=False):
    """Node 0's setup for one CPU rank. `saved` is the config in the checkpoint of the run that is `continued`."""
    command = setup.Command(config, overrides, DataOptions(data, val), reload_data)
    return setup.lead(command, continued and Path(continued), saved, Placement("cpu", 1, 1, 1))


def inspect_data(config, notify):
    """What training says about its data before it starts."""
    with messages_to(notify):
        return TextDetection(config).prepare()


def faulty(**variables):
    """The environment of a `Command` whose system calls fail, as `faulty_disk/sitecustomize.py` describes."""
    path = os.pathsep.join(map(str, (ROOT / "tests" / "faulty_disk", ROOT)))
    return {"PYTHONPATH": path} | {name.upper(): str(value) for name, value in variables.items()}
