"""Which devices a task of `srun` takes, where several tasks run on one machine.

Slurm shows each task all of the step's GPUs, or its own (`--gpus-per-task`), or those of a group (`--gpu-bind`).
Tasks that see the same ones share them out, so that none is taken twice and none stays idle.
"""

import contextlib
import os
import re

import psutil

from psenet.errors import ConfigError

#: The GPUs that Slurm shows a task, by the machine's numbers. CUDA_VISIBLE_DEVICES may count from 0 in each task.
_SHOWN = "SLURM_STEP_GPUS"


def own_devices(visible: list[int], are_all: bool) -> list[int]:
    """This task's share of those that it sees. `are_all` says that no variable hides any from it."""
    if _SHOWN in os.environ and "SLURM_GPUS_ON_NODE" in os.environ:  # so all say it, whichever has exited by now
        _check_enough(_tasks_on_this_machine(), int(os.environ["SLURM_GPUS_ON_NODE"]))
    tasks = _tasks_that_see_the_same(len(visible), are_all)
    _check_enough(len(tasks), len(visible))
    return visible[tasks.index(int(os.environ.get("SLURM_LOCALID", 0))) :: len(tasks)]


def _check_enough(tasks: int, devices: int) -> None:
    if tasks > devices:
        raise ConfigError(
            f"srun started {tasks} tasks for {devices} of this machine's devices, and each needs its own. "
            "Give it --ntasks-per-node=1, with which psenet starts a rank for each device."
        )


def _tasks_that_see_the_same(visible: int, are_all: bool) -> list[int]:
    """By their numbers on this machine."""
    everyone = list(range(_tasks_on_this_machine()))
    alone = [int(os.environ.get("SLURM_LOCALID", 0))]
    if _SHOWN not in os.environ:  # Slurm does not manage these devices, and a wrapper script may have picked some
        return everyone if are_all or visible >= len(everyone) else alone
    shown = len(os.environ[_SHOWN].split(","))
    if visible < shown:  # a wrapper script has picked
        return alone
    if shown >= int(os.environ.get("SLURM_GPUS_ON_NODE", 0)) > 0:
        return everyone
    return sorted({*alone, *_bound_alike()})


def _tasks_on_this_machine() -> int:
    """Slurm lists them for all machines, as in `3(x2),1`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(tasks) for tasks, machines in runs for _ in range(int(machines or 1))]
    return counts[int(os.environ["SLURM_NODEID"])]


def _bound_alike() -> set[int]:
    """No variable tells a task what the others are bound to, so it reads theirs among its step's processes."""
    daemon = next((parent for parent in psutil.Process().parents() if parent.name().startswith("slurmstepd")), None)
    tasks = set()
    for task in daemon.children() if daemon else ():
        with contextlib.suppress(psutil.Error, KeyError):
            variables = task.environ()
            if variables[_SHOWN] == os.environ[_SHOWN]:
                tasks.add(int(variables["SLURM_LOCALID"]))
    return tasks
