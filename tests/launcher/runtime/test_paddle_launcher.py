"""The docs' command for Paddle's launcher, word for word, on two nodes."""

import re
import shlex
import shutil
import subprocess
import uuid

import pytest

from benchmarks.processes import wait_for
from tests.runs import ROOT, TINY, linux_only, rows, weights

pytestmark = linux_only
ADDRESSES = ("192.0.2.1", "192.0.2.2")


def documented(**values):
    page = (ROOT / "docs" / "distributed.md").read_text(encoding="utf-8").replace("\\\n", "")
    (line,) = re.findall(r"^python (-m paddle\.distributed\.launch .*)", page, re.M)
    return [
        re.sub(rf"\b({'|'.join(values)})\b", lambda match: str(values[match[0]]), word) for word in shlex.split(line)
    ]


def ip(command):
    return subprocess.run(["ip", *command.split()], capture_output=True).returncode == 0


@pytest.fixture
def machines():
    """Two network namespaces, joined by a virtual cable. They reach nothing but each other."""
    names = [f"psenet-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    try:
        if not (shutil.which("ip") and all(ip(f"netns add {name}") for name in names)):
            pytest.skip("needs root and iproute2, for network namespaces")
        assert ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            for command in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                assert ip(f"-n {name} {command}")
        yield names
    finally:
        for name in names if shutil.which("ip") else ():
            ip(f"netns delete {name}")


def test_it_restarts_a_killed_rank_and_ends_with_the_weights_of_one_machine(tmp_path, machines, python, dist_train):
    (tmp_path / "dist_train.py").symlink_to(ROOT / "dist_train.py")
    (tmp_path / "job.yaml").write_text(f"_base_: {TINY}\ntrain_cfg: {{epoch: 15, freeze_stages: auto}}")
    run = tmp_path / "checkpoints" / "job"
    nodes = [
        python(
            *documented(MASTER=ADDRESSES[0], R=number, ADDRESS=ADDRESSES[number], CONFIG="job.yaml"),
            prefix=("ip", "netns", "exec", name),
        )
        for number, name in enumerate(machines)
    ]
    wait_for(lambda: len(rows(run)) > 5)
    (rank,) = [process for process in nodes[1].alive() if "--multiprocessing-fork" in process.cmdline()]
    rank.kill()
    assert re.search(r"(?s)Rank 1 on .* was killed by SIGKILL.*Finished after 60 steps", nodes[0].finish())
    nodes[1].finish()
    dist_train("--nprocs", "2", "-o", "train_cfg.epoch=15").finish()
    assert weights(run) == weights(tmp_path / "run")
