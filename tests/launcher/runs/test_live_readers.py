"""Readers beside a writer that saves as fast as it can, or is killed."""

import hashlib
import io
import os

import numpy as np
import pytest

from benchmarks.processes import wait_for
from psenet.launcher.runs import best
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runs.saved_model import open_model
from psenet.models.weights.files import write_arrays
from psenet.system.logs import messages_to
from tests.launcher.runs.test_checkpoints import KILLED_SAVE, save
from tests.runs import linux_only

WRITER = """
import itertools, os, sys
from pathlib import Path
from psenet.launcher.runs.folder import RunFolder
from tests.launcher.runs.test_checkpoints import save
from tests.launcher.runs.test_live_readers import save_best

os.fsync = lambda descriptor: None  # so that no disk holds it back
folder, previous = RunFolder(Path("run")), None
folder.path.mkdir()
for step in itertools.count(1):
    previous = save(folder, step, previous)
    if sys.argv[1] == "best.pdparams":
        save_best(folder.path, step)
"""


def save_best(folder, step):
    best.save_best(folder, best.Best(step, "hmean", step, "val"), {"w": np.full(9, step, np.float32)})


@linux_only
@pytest.mark.parametrize("name", ["checkpoint.pdparams", "best.pdparams"])
def test_a_reader_of_a_live_run_always_gets_one_whole_model(python, tmp_path, name):
    run, copy, steps = tmp_path / "run", tmp_path / "copy", set()
    copy.mkdir()
    writer = python("-c", WRITER, name)
    wait_for((run / name).exists)
    with messages_to(pytest.fail):
        while len(steps) < 200:
            assert writer.process.poll() is None, writer.output
            origin = RunFolder(run).newest(load=True)
            for model in (open_model(run), open_model(run / name)):
                write_arrays(written := io.BytesIO(), model.weights)
                assert (model.source.name, model.checksum) == (name, hashlib.sha256(written.getvalue()).hexdigest())
                assert model.config
            best.copy_best(run, copy)
            assert bool(best.read_best(copy)) == (name == "best.pdparams")
            assert origin.read().weights["w"][0] == origin.manifest.step
            steps.add(origin.manifest.step)


def test_damaged_best_weights_are_still_reported(tmp_path):
    save(RunFolder(tmp_path), 2)
    save_best(tmp_path, 1)
    os.truncate(tmp_path / "best.pdparams", 50)
    with messages_to((said := []).append):
        assert open_model(tmp_path).weights["w"][0] == 2
    assert "best.pdparams does not match its checksum" in said[0]


@linux_only
def test_sigkill_after_any_file_operation_keeps_the_best_weights(python, tmp_path):
    (tmp_path / "run").mkdir()
    save(RunFolder(tmp_path / "run"), 9)
    save_best(tmp_path / "run", 1)
    script = KILLED_SAVE.replace("save(folder, 3, folder.steps()[-1])", "save_best(folder.path, 2)")
    python("-c", "from tests.launcher.runs.test_live_readers import save_best" + script).finish()
    steps = set()
    for run in (tmp_path / "killed").iterdir():
        steps.add(step := best.read_best(run).step)
        with messages_to(pytest.fail):
            assert open_model(run).weights["w"][0] == step
        best.set_aside_unless(run, "val")  # as each resume does
        assert f'"step": {step},' in (run / "best.json").read_text()
    assert steps == {1, 2}
