"""Chooses how to load in parallel: worker processes where they are safe, threads elsewhere."""

import sys
from dataclasses import dataclass
from typing import Literal

from psenet.system import shared_memory
from psenet.system.logs import counted
from psenet.system.machine import usable_cores

#: Paddle keeps this many batches in flight for each worker.
PREFETCH = 2
_MOST_WORKERS = 8
_PLATFORMS = {"win32": "Windows", "darwin": "macOS"}


@dataclass(frozen=True)
class LoaderPlan:
    mode: Literal["processes", "threads", "serial"]
    workers: int
    reason: str
    shared_memory: bool = False

    def __str__(self) -> str:
        if self.mode == "serial":
            return f"Loading without workers ({self.reason})."
        one, many = ("thread", "threads") if self.mode == "threads" else ("worker process", "worker processes")
        return f"Loading with {self.workers} {one if self.workers == 1 else many} for each rank ({self.reason})."


@dataclass(frozen=True)
class Machine:
    platform: str
    cores: int
    #: Free bytes in /dev/shm, or None where it cannot be used.
    shared_memory: int | None

    @staticmethod
    def here() -> "Machine":
        return Machine(sys.platform, usable_cores(), shared_memory.free_bytes())


def plan_loading(
    num_workers: int | Literal["auto"], machine: Machine, *, ranks: int, on_gpu: bool, batch_bytes: int
) -> LoaderPlan:
    """`ranks` counts those on this machine, and `batch_bytes` is the size of one rank's batch."""
    if num_workers == 0:
        return LoaderPlan("serial", 0, "num_workers=0")
    if num_workers == "auto":
        cores = machine.cores // ranks
        # A GPU needs one core to drive it. On a CPU the network needs far more time than its samples do.
        workers = max(1, min(_MOST_WORKERS, cores - 1 if on_gpu else cores // 4))
        if machine.platform in _PLATFORMS:
            workers = max(workers, min(2, cores))  # a thread costs next to nothing
        rank = "GPU rank" if on_gpu else "CPU rank"
        reason = f"auto: {counted(machine.cores, 'usable core')} for {counted(ranks, rank)}"
    else:
        workers, reason = num_workers, f"num_workers={num_workers}"

    if machine.platform in _PLATFORMS:
        forbidden = f"Paddle allows no worker processes on {_PLATFORMS[machine.platform]}"
        return LoaderPlan("threads", workers, f"{reason}; {forbidden}")
    if machine.shared_memory is None:
        return LoaderPlan("threads", workers, f"{reason}; worker processes need a writable /dev/shm")
    # Beyond those in flight, Paddle buffers two batches and the loop holds one. Twice that leaves room to spare.
    needed = 2 * ranks * (PREFETCH * workers + 3) * batch_bytes
    free = f"{machine.shared_memory / 2**20:,.0f} MB of shared memory"
    if machine.shared_memory < needed:
        return LoaderPlan("processes", workers, f"{reason}; batches go through pipes, as {free} is too little")
    return LoaderPlan("processes", workers, f"{reason}; {free} is free", shared_memory=True)
