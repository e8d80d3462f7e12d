"""Two machines under Paddle's own launcher: network namespaces, joined by a virtual cable."""

import os
import re
import shutil
import signal
import subprocess
import uuid

import pytest

from benchmarks.processes import wait_for
from psenet.errors import CheckpointError
from psenet.system.locks import locked
from tests.label_files import write_set
from tests.runs import ROOT, TINY, column, linux_only, manifest, rows, train_here, weights

pytestmark = linux_only
ADDRESSES = ("192.0.2.1", "192.0.2.2")


def ip(command):
    return subprocess.run(["ip", *command.split()], capture_output=True).returncode == 0


@pytest.fixture
def node(python):
    """Starts Paddle's launcher on node 0 or 1. The namespaces reach nothing but each other."""
    names = [f"psenet-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    try:
        if not (shutil.which("ip") and all(ip(f"netns add {name}") for name in names)):
            pytest.skip("needs root and iproute2, for network namespaces")
        assert ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            for command in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                assert ip(f"-n {name} {command}")

        def start(number, *arguments, port):
            launcher = f"--master {ADDRESSES[0]}:{port} --nnodes 2 --rank {number} --nproc_per_node 1"
            return python(
                *f"-m paddle.distributed.launch {launcher} --host {ADDRESSES[number]} --log_dir log{number}".split(),
                ROOT / "dist_train.py",
                TINY,
                *arguments,
                prefix=("ip", "netns", "exec", names[number]),
            )

        yield start
    finally:
        for name in names if shutil.which("ip") else ():
            ip(f"netns delete {name}")


def ended(command):
    wait_for(lambda: not command.alive())
    return command.output


def test_two_nodes_survive_the_loss_of_one_and_match_one_machine(tmp_path, node, dist_train):
    run, epochs = tmp_path / "run", ("-o", "train_cfg.epoch=50")
    options = ("--checkpoint", "run", "--resume", "--node-timeout", "6", *epochs)

    nodes = [node(number, *options, "-o", "data.num_workers=1", port=7000) for number in (0, 1)]
    wait_for(lambda: len(rows(run)) > 9)
    with pytest.raises(CheckpointError, match="is in use by process"), locked(run):
        pass
    nodes[1].kill()
    assert re.search(r"(?s)Node 1 on \S+ is gone.*Waiting for node 1.*Gave up on node 1", ended(nodes[0]))

    nodes = [node(number, *options, port=7001) for number in (0, 1)]
    before = len(rows(run))
    wait_for(lambda: len(rows(run)) > before + 2)
    os.kill(nodes[1].process.pid, signal.SIGTERM)  # only this node is pre-empted
    assert re.search(r"(?s)Epoch: \[.*LR: .*Stopped by", ended(nodes[0]))
    assert manifest(run)["step"] == len(rows(run)) < 200

    for command in [node(number, *options, port=7002) for number in (0, 1)]:
        command.finish()
    dist_train("--nprocs", "2", "--checkpoint", "whole", *epochs).finish()
    assert weights(run) == weights(tmp_path / "whole")
    assert column(run, "step") == list(range(1, 201))


def test_nodes_that_see_different_labels_say_so_before_the_first_step(tmp_path, node):
    folders = [write_set(tmp_path / name, count) for name, count in (("here", 8), ("there", 7))]
    for command in [node(number, "--data", folder, port=7000) for number, folder in enumerate(folders)]:
        assert re.search(r"different data: node 1 on \S+ differs from node 0", ended(command))
    assert not (tmp_path / "checkpoints").exists()


def test_rank_0_fits_the_auto_keys_for_nodes_that_would_choose_otherwise(tmp_path, node):
    train_here(tmp_path / "origin", stop_after=1)
    options = ("--checkpoint", "run", "--stop-after", "1", "-o", "train_cfg.freeze_stages=auto", "train_cfg.epoch=auto")
    first, second = (
        node(number, *options, f"train_cfg.pretrain={origin}", port=7000)
        for number, origin in enumerate(("origin", "not_on_this_node"))
    )
    epochs = re.search(r"Fitted .*train_cfg.epoch=(\d+) train_cfg.freeze_stages=2", first.finish())[1]
    assert f"Epoch: [1 | {epochs}]" in first.output
    second.finish()
