"""The docs' batch script under a real Slurm of two nodes on this machine. `make test-slurm` runs it."""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks.processes import wait_for
from tests.runs import ROOT, TINY, column, free_port, rows, weights

pytestmark = pytest.mark.skipif("PSENET_TEST_SLURM" not in os.environ, reason="run it with `make test-slurm`")

#: The first node's name must resolve, since it is the master. Slurm takes `localhost` only as the last in its config.
NODES = ("localhost", "second")
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
ReturnToService=2
SchedulerParameters=sched_interval=2,batch_sched_delay=0
NodeName={nodes[1]} NodeAddr=127.0.0.2 Port={ports[2]}
NodeName={nodes[0]} NodeAddr=127.0.0.1 Port={ports[1]}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture
def slurm(tmp_path):
    """Runs a Slurm command, and returns its output."""
    assert shutil.which("slurmctld"), "install Debian's slurm-wlm, and run this as root"
    folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # a socket's path must be short
    ports, host = [free_port() for _ in range(3)], socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, host=host, ports=ports, nodes=NODES))
    (folder / "munge.key").write_bytes(os.urandom(128))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = os.environ | {"SLURM_CONF": str(folder / "slurm.conf"), "PYTHONPATH": str(ROOT), "PATH": path}
    variables["OMP_NUM_THREADS"] = "1"  # as the run that it is compared with has
    daemons = []

    def start(*command):
        with (tmp_path / "daemons.log").open("ab") as log:
            daemons.append(subprocess.Popen(command, env=variables, stdout=log, stderr=log))

    def run(*command):
        return subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    try:
        names = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start(
            "munged",
            "--foreground",
            "--force",
            *(f"--{option}={folder}/munge.{name}" for option, name in names.items()),
        )
        wait_for((folder / "munge.socket").exists, 10)
        start("slurmctld", "-D")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        wait_for(lambda: run("sinfo", "-h", "-o", "%D %t").split() == ["2", "idle"], 60, pause=1)
        yield run
    finally:
        subprocess.run(["scancel", "--full", "--signal=KILL", "--partition=all"], env=variables, timeout=30)
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()
        shutil.rmtree(folder)


@pytest.mark.timeout(1200)
def test_the_script_saves_at_the_time_limit_requeues_and_ends_with_the_unbroken_weights(tmp_path, slurm, dist_train):
    (script,) = re.findall(r"```bash\n(.*?)```", (ROOT / "docs" / "distributed.md").read_text(encoding="utf-8"), re.S)
    (tmp_path / "train.sbatch").write_text(script)
    options = ["-o", "train_cfg.epoch=40", "data.train.type=tests.user_classes:Misbehaves"]
    slowly = ["data.train.at=5", "data.train.fault=2.5"]  # so that it outlasts the minute before the signal
    job = slurm(
        "sbatch", "--parsable", "--time=3", "train.sbatch", TINY, "--checkpoint", "run", *options, *slowly
    ).strip()
    dist_train("--nprocs", "2", "--checkpoint", "whole", *options).finish()
    wait_for(
        lambda: re.search("JobState=(COMPLETED|FAILED|TIMEOUT)", slurm("scontrol", "show", "job", job)), 1100, pause=2
    )

    output = (tmp_path / f"slurm-{job}.out").read_text()
    assert re.search(r"(?s)JobState=COMPLETED.*Restarts=[1-9]", slurm("scontrol", "show", "job", job)), output
    assert "Stopped by SIGUSR1" in output
    assert {row["ranks"] for row in rows(tmp_path / "run", "resume")} == {2}
    assert column(tmp_path / "run", "step") == list(range(1, 161))
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")
