"""Real runs on a disk that fails, is slow, or loses their folder."""

import contextlib
import re
import signal
import threading

import numpy as np
import psutil
import pytest

from benchmarks.processes import wait_for
from psenet.errors import CheckpointError, StorageError
from psenet.launcher.runs import saver
from psenet.launcher.runs.checkpoint import State
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runs.metrics import TIMING, MetricsLog, read_rows
from psenet.system import files
from psenet.system.logs import messages_to
from tests.launcher.runs.test_checkpoints import MANIFEST
from tests.runs import faulty, linux_only, manifest, rows, snapshot, train_here

pytestmark = linux_only

VALIDATED = ("data.val={'type': 'GeneratedText', 'length': 2, 'short_size': 64}", "train_cfg.eval_every=1")
LONG = ("-o", "train_cfg.epoch=100000")


def history(folder):
    """Every line must be a whole row."""
    found = list(read_rows(folder / "metrics.jsonl"))
    assert len(found) == len((folder / "metrics.jsonl").read_bytes().splitlines())
    return [{key: value for key, value in row.items() if key not in ("time", *TIMING)} for row in found]


def test_a_run_that_meets_failing_and_slow_writes_ends_as_one_that_does_not(dist_train, tmp_path):
    run, whole, trigger = tmp_path / "run", tmp_path / "whole", tmp_path / "fault"
    options = ("-o", *VALIDATED, "train_cfg.epoch=16", "train_cfg.log_every=1", "--max-restarts", "0")
    command = dist_train(*options, "--stall-timeout", "3", env=faulty(disk_fault=trigger))

    def train_for(steps):
        before = command.output.count("LR: ")
        wait_for(lambda: command.output.count("LR: ") >= before + steps or command.process.poll() is not None)

    for number, fault in enumerate(("EIO", "ENOSPC"), 1):
        train_for(2)
        trigger.write_text(fault)
        train_for(9)
        trigger.unlink()
        wait_for(lambda n=number: command.output.count("works again") == n or command.process.poll() is not None)
    trigger.write_text("slow")  # one save then takes longer than the stall timeout
    train_for(4)
    trigger.unlink()
    output = command.finish()
    assert re.findall(r"Saving failed at \S+ (.*)\. Trying", output) == [
        "Input/output error",
        "No space left on device",
    ]
    dist_train(*options, "--checkpoint", "whole").finish()
    names = ("checkpoint.pdparams", "checkpoint.pdopt", "checkpoint_10ep.pdparams", "best.pdparams", "best.json")
    for name in (*names, "review.json"):
        assert (run / name).read_bytes() == (whole / name).read_bytes(), name
    assert history(run) == history(whole)


def test_a_restart_outwaits_the_disk_and_a_signal_does_not_wait_for_ever(dist_train, tmp_path):
    run, trigger = tmp_path / "run", tmp_path / "fault"
    command = dist_train(*LONG, env=faulty(disk_fault=trigger, limits=2))
    wait_for((run / "checkpoint.json").exists)
    (rank,) = command.ranks()
    rank.suspend()
    trigger.write_text("EIO")
    rank.kill()
    wait_for(lambda: "Saving failed" in command.output)
    trigger.unlink()
    wait_for(lambda: rows(run, "resume"))
    trigger.write_text("EIO")
    command.process.send_signal(signal.SIGTERM)
    output = command.finish(1)
    assert re.search(r"Saving has failed for \d+ s.*\n.*Input/output error.*Check the disk", output)
    assert "disk space" not in output
    assert RunFolder(run).newest().manifest.step <= len(rows(run))


@pytest.mark.parametrize("rank_dies", [False, True])
def test_a_renamed_run_stops_and_spares_the_run_at_its_old_path(dist_train, tmp_path, rank_dies):
    run, moved = tmp_path / "run", tmp_path / "moved"
    first = dist_train(*LONG, "-o", "train_cfg.save_every=1")
    wait_for((run / "checkpoint.json").exists)
    (rank,) = first.ranks()
    rank.suspend()
    run.rename(moved)
    train_here(run, stop_after=2)
    before = snapshot(run)
    with contextlib.suppress(psutil.NoSuchProcess):  # a write that was under way has told the parent already
        rank.kill() if rank_dies else rank.resume()
    assert re.search(rf"run was moved or renamed.*--resume {re.escape(str(moved))}\n", first.finish(1))
    assert snapshot(run) == before
    assert "was moved or renamed" in (moved / "logs" / "supervisor.log").read_text()
    step = RunFolder(moved).newest().manifest.step + 1
    train_here(moved, "train_cfg.epoch=100000", resume=moved, stop_after=step)
    assert manifest(moved)["step"] == step


def test_training_stops_once_saving_has_failed_for_too_long(tmp_path, monkeypatch):
    monkeypatch.setattr(saver, "OUTAGE_SECONDS", 0.2)
    (tmp_path / "generations").touch()
    writer, said = saver.Saver(), []
    with messages_to(said.append):
        writer.add("checkpoint", lambda: RunFolder(tmp_path).save(MANIFEST, State({"w": np.zeros(1)}, {})))
        with pytest.raises(StorageError, match="Saving has failed for"):
            wait_for(writer.raise_error, 20)
    assert len(said) == 1


def test_a_row_that_was_cut_short_is_completed_and_not_doubled(tmp_path):
    import resource

    log, limits = MetricsLog(tmp_path / "metrics.jsonl", 0, 0), resource.getrlimit(resource.RLIMIT_FSIZE)
    log.append({"step": 1})
    log.flush()
    log.append({"step": 2})
    resource.setrlimit(resource.RLIMIT_FSIZE, (17, limits[1]))
    try:
        with pytest.raises(StorageError):
            log.flush()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (tmp_path / "metrics.jsonl").stat().st_size == 17
    log.flush()
    log.sync()
    assert history(tmp_path) == [{"step": 1}, {"step": 2}]


def test_a_checkpoint_that_cannot_be_read_for_a_while_is_not_taken_for_damaged(tmp_path, monkeypatch):
    train_here(tmp_path, stop_after=1)
    manifests = {path: path.read_bytes() for path in tmp_path.rglob("checkpoint.json")}
    for path in manifests:
        path.unlink()
        path.symlink_to("/proc/self/mem")  # whose first page gives EIO

    def mend():
        for path, content in manifests.items():
            files.save_text(path, content.decode())

    monkeypatch.setattr(files, "WAIT_SECONDS", 0)
    with pytest.raises(CheckpointError, match=r"(?s)Input/output error.*Check the disk") as error:
        RunFolder(tmp_path).newest()
    assert "--overwrite" not in str(error.value)
    monkeypatch.undo()
    threading.Timer(0.3, mend).start()
    assert RunFolder(tmp_path).newest().manifest.step == 1
