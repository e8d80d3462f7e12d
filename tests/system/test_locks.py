import shutil
import signal

import pytest

from benchmarks.processes import wait_for
from psenet.errors import StorageError
from psenet.system import files
from psenet.system.locks import locked
from tests.runs import faulty, linux_only, snapshot

pytestmark = linux_only

WRITER = """
import sys, time
from pathlib import Path
from psenet.errors import PSENetError
from psenet.system import files, locks, logs
try:
    with logs.messages_to(lambda text: print(text, flush=True)), locks.locked(Path("run")):
        while True:
            with files.writing_to(Path("run")):
                files.save_text(Path("run/writer"), sys.argv[1])
            print("wrote", flush=True)
            time.sleep(0.05)
except PSENetError as error:
    print(error)
    sys.exit(error.exit_code)
"""


@pytest.fixture
def writer(python):
    def start(name, **faults):
        command = python("-c", WRITER, name, env=faulty(limits=1.5, **faults))
        wait_for(lambda: "wrote" in command.output or command.process.poll() is not None)
        return command

    return start


@pytest.mark.parametrize("fault", ["ENOLCK", "EOPNOTSUPP", "ENOSYS"])
def test_without_locks_a_live_run_blocks_and_a_killed_one_does_not(writer, fault):
    first = writer("first", lock_fault=fault)
    first.process.send_signal(signal.SIGSTOP)
    assert f"in use by process {first.process.pid} " in writer("second", lock_fault=fault).finish(2)
    first.kill()
    assert writer("third", lock_fault=fault).output.startswith("wrote")


def test_another_host_is_refused_while_the_heart_beats_and_takes_over_once_it_stops(writer, tmp_path):
    first = writer("first", lock_fault="ENOLCK", host_name="one")
    assert "in use by process" in writer("second", lock_fault="ENOLCK", host_name="two").finish(2)
    first.process.send_signal(signal.SIGSTOP)
    third = writer("third", lock_fault="ENOLCK", host_name="two")
    assert "Waiting up to 1.5 s" in third.output
    assert "wrote" in third.output
    third.kill()
    before = snapshot(tmp_path / "run")
    first.process.send_signal(signal.SIGCONT)
    assert f"taken over by process {third.process.pid} on two" in first.finish(1)
    assert snapshot(tmp_path / "run") == before


def test_a_copy_of_a_live_runs_folder_is_free(writer, tmp_path):
    writer("first", lock_fault="ENOLCK").process.send_signal(signal.SIGSTOP)
    with locked(shutil.copytree(tmp_path / "run", tmp_path / "copy")):
        pass


def test_a_deleted_folder_is_named_as_such_and_not_made_again(tmp_path):
    run = tmp_path / "run"
    with pytest.raises(StorageError, match="run was deleted while"), locked(run):  # noqa: PT012
        shutil.rmtree(run)
        files.retrying(run, lambda: (run / "logs").mkdir(parents=True))
    assert not run.exists()


def test_a_file_that_is_half_written_when_its_folder_is_swapped_spares_the_other(tmp_path):
    run = tmp_path / "run"
    with pytest.raises(StorageError, match="moved or renamed"), locked(run), files.replacing(run / "file"):  # noqa: PT012
        run.rename(tmp_path / "moved")
        run.mkdir()
        (run / "file.partial").write_bytes(b"the other's")
    assert snapshot(run) == {run / "file.partial": b"the other's"}
