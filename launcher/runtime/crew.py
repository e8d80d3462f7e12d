"""The processes of one attempt: starting them, finding them again, and ending them."""

import contextlib
import multiprocessing
import os
import socket
import sys
import time
import uuid
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from psenet.launcher.runtime import preload
from psenet.launcher.runtime.environment import import_paddle, paddle_settings, temporary_environment
from psenet.launcher.runtime.placement import Placement
from psenet.launcher.runtime.rank import Briefing, run_rank
from psenet.system import processes, shared_memory

#: All descendants inherit this variable, by which they are found even once their parent has died.
_TAG = "PSENET_ATTEMPT"


class Crew:
    def __init__(self) -> None:
        self.ranks: list[BaseProcess] = []
        self.connections: list[Connection] = []
        self._tag = uuid.uuid4().hex
        self._born = time.time()
        self._resources = contextlib.ExitStack()

    def start(self, work: bytes, placement: Placement, logs: Path | None) -> None:
        shared_memory.sweep()
        shared_memory.claim()
        context = multiprocessing.get_context("spawn")
        pipes: list[Any] = [context.Pipe() for _ in range(placement.ranks)]
        self.connections = [ours for ours, _ in pipes]
        port = self._reserve_port() if placement.ranks > 1 else None
        arguments = (Briefing(work, placement, logs, port), [theirs for _, theirs in pipes])
        settings = paddle_settings() | {_TAG: self._tag}
        if sys.platform == "linux":
            # Gloo otherwise needs the host name to resolve, and listens on the network.
            settings["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", "lo")
        import_paddle()
        with (
            temporary_environment(settings | {_TAG: ""}),
            processes.stop_signals_held(),  # starts multiprocessing's helper, which is not ours to end
            temporary_environment(settings),
            contextlib.nullcontext() if b"__main__" in work else _main_module_replaced(),
        ):
            if placement.ranks == 1:
                self.ranks = [context.Process(target=run_rank, args=arguments)]
                self.ranks[0].start()
            else:
                self._spawn(arguments, placement)
        for _, theirs in pipes:
            theirs.close()

    def _spawn(self, arguments: tuple[Any, ...], placement: Placement) -> None:
        import paddle.distributed as dist

        backend = "nccl" if placement.device == "gpu" else "gloo"
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Your model will be trained under CPUONLY")
            # Ranks open this object's queues as they start, so it must live as long as they do.
            self._spawned = dist.spawn(run_rank, arguments, placement.ranks, join=False, backend=backend)
        self.ranks = self._spawned.processes

    def _reserve_port(self) -> int:
        """A port that no other job can be given while we hold it, though rank 0 can still listen on it."""
        holder = self._resources.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        return int(holder.getsockname()[1])

    def family(self, rank: int) -> list[psutil.Process]:
        """A rank and its descendants, as far as they live."""
        with contextlib.suppress(psutil.Error):
            if self.ranks[rank].exitcode is None:
                process = psutil.Process(self.ranks[rank].pid)
                return [process, *process.children(recursive=True)]
        return []

    def end(self) -> None:
        members = {process for rank in range(len(self.ranks)) for process in self.family(rank)}
        processes.kill(members)
        processes.kill(self._strays())
        for process in self.ranks:
            process.join(1)
        self._spawned = None
        self._resources.close()
        shared_memory.release()
        shared_memory.sweep()

    def _strays(self) -> list[psutil.Process]:
        strays = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.create_time() > self._born - 5 and process.environ().get(_TAG) == self._tag:
                    strays.append(process)
        return strays


@contextlib.contextmanager
def _main_module_replaced() -> Iterator[None]:
    """Keep children from running the user's script again, so that it needs no `__main__` guard.

    They run `preload` in its place, which is the only code that comes before `dist.spawn`'s import of Paddle.
    """
    main = sys.modules["__main__"]
    sys.modules["__main__"] = preload
    try:
        yield
    finally:
        sys.modules["__main__"] = main
