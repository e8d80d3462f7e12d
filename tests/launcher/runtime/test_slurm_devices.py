"""The variables are those that Slurm 22.05 gave its tasks, with the options that each case names."""

import json
import subprocess
import sys

import pytest

from psenet.errors import ConfigError
from psenet.launcher.runtime.launchers import find_cluster
from psenet.launcher.runtime.placement import place
from tests.runs import ROOT, linux_only


def variables_of(task, tasks, shown, on_node, visible):
    """A task on the last of three machines, whose others have three tasks each. None leaves a variable out."""
    slurm = {"JOB_ID": 7, "STEP_NODELIST": "n[1-3]", "STEP_NUM_NODES": 3, "NODEID": 2, "STEP_NUM_TASKS": 6 + tasks}
    slurm |= {"STEP_TASKS_PER_NODE": f"3(x2),{tasks}", "LOCALID": task, "PROCID": 6 + task}
    slurm |= {"STEP_GPUS": shown, "GPUS_ON_NODE": on_node}
    variables = {f"SLURM_{name}": value for name, value in slurm.items()} | {"CUDA_VISIBLE_DEVICES": visible}
    return {name: str(value) for name, value in variables.items() if value is not None}


def devices_taken(monkeypatch, seen, on_node, gpus, nprocs=None):
    """`seen` has each task's SLURM_STEP_GPUS and CUDA_VISIBLE_DEVICES, and Paddle counts `gpus` in each."""
    taken = []
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for task, (shown, visible) in enumerate(seen):
        for name, value in variables_of(task, len(seen), shown, on_node, visible).items():
            monkeypatch.setenv(name, value)
        taken.append(place("auto", nprocs, find_cluster(), {"gpu": gpus}, "linux").indices)
    return taken


ALL_FOUR = ("0,1,2,3", "0,1,2,3")


@pytest.mark.parametrize(
    ("seen", "on_node", "gpus", "taken"),
    [
        pytest.param([ALL_FOUR] * 4, 4, 4, [(0,), (1,), (2,), (3,)], id="--gpus-per-node=4 for 4 tasks"),
        pytest.param([ALL_FOUR] * 3, 4, 4, [(0, 3), (1,), (2,)], id="--gpus-per-node=4 for 3 tasks"),
        pytest.param([ALL_FOUR], 4, 4, [(0, 1, 2, 3)], id="--gpus-per-node=4 for a machine's only task"),
        pytest.param([("0", "0"), ("1", "1")], 2, 1, [(0,), (0,)], id="--gpus-per-task=1"),
        pytest.param([("0,1", "0,1"), ("2,3", "2,3")], 4, 2, [(0, 1), (0, 1)], id="--gpus-per-task=2"),
        pytest.param([("0,1", "0"), ("0,1", "1")], 2, 1, [(0,), (0,)], id="a wrapper picks"),
        pytest.param([(None, None)] * 2, None, 4, [(0, 2), (1, 3)], id="Slurm knows of no GPUs"),
        pytest.param([(None, "0"), (None, "1")], None, 1, [(0,), (0,)], id="and a wrapper picks"),
    ],
)
def test_each_task_takes_devices_of_its_own_and_none_stays_idle(monkeypatch, seen, on_node, gpus, taken):
    assert devices_taken(monkeypatch, seen, on_node, gpus) == taken


def test_nprocs_keeps_a_task_to_one_rank(monkeypatch):
    assert devices_taken(monkeypatch, [ALL_FOUR] * 2, 4, 4, nprocs=1) == [(0,), (1,)]


@pytest.mark.parametrize(
    ("seen", "on_node", "gpus"), [(("0,1", "0,1"), 2, 2), (("0", "0"), 2, 1), ((None, None), None, 2)]
)
def test_more_tasks_than_devices_are_refused(monkeypatch, seen, on_node, gpus):
    with pytest.raises(ConfigError, match=r"srun started 4 tasks for 2 of this machine's devices.*ntasks-per-node=1"):
        devices_taken(monkeypatch, [seen] * 4, on_node, gpus)


DAEMON = """
import json, os, subprocess, sys
task = [sys.argv[1], "-c", "input(); from psenet.launcher.runtime.slurm_devices import own_devices;"
        "print(own_devices([0, 1], False), flush=True); input()"]
pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 0}
tasks = [subprocess.Popen(task, env=os.environ | variables, **pipes) for variables in json.loads(sys.argv[2])]
for one in tasks:
    print(file=one.stdin, flush=True)
    print(one.stdout.readline(), end="")
for one in tasks:
    one.communicate("\\n")
"""


@linux_only
def test_tasks_that_are_bound_to_the_same_gpus_share_those_out(tmp_path):
    """As with `--gpu-bind=closest`, where a cgroup has each task count from 0."""
    (tmp_path / "slurmstepd").symlink_to(sys.executable)
    tasks = [variables_of(task, 4, shown, 4, "0,1") for task, shown in enumerate(["0,1", "2,3", "2,3", "0,1"])]
    command = [tmp_path / "slurmstepd", "-c", DAEMON, sys.executable, json.dumps(tasks)]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True, timeout=60).stdout
    assert printed.split() == ["[0]", "[0]", "[1]", "[1]"]
