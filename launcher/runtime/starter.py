"""Starts and ends the processes that become this machine's ranks.

A process is given its work only once it runs. So a set of spares can import all that a rank needs ahead of time, and
then sleep until a restart. A spare touches no device.
"""

import contextlib
import multiprocessing
import sys
import time
import uuid
import warnings
from collections.abc import Iterator, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from psenet.launcher.runtime import preload
from psenet.launcher.runtime.environment import import_paddle, paddle_settings, temporary_environment
from psenet.launcher.runtime.placement import Placement
from psenet.launcher.runtime.rank import run_rank
from psenet.system import processes, shared_memory

#: All descendants inherit this variable, by which they are found even once their parent has died.
TAG = "PSENET_ATTEMPT"
#: What a rank imports besides the modules of ours that its parent has.
_RANKS_MODULES = ("psenet.launcher.engine.loop",)


class RankProcesses:
    """One for each of this machine's ranks, with a connection to each. They import `modules` while they wait."""

    def __init__(self, placement: Placement, runs_main: bool, modules: Sequence[str] = ()) -> None:
        self.settings = _settings(placement, runs_main)
        self._tag = uuid.uuid4().hex
        self._born = time.time()
        context = multiprocessing.get_context("spawn")
        pipes: list[Any] = [context.Pipe() for _ in range(placement.own_ranks)]
        self.connections = [ours for ours, _ in pipes]
        arguments = ([theirs for _, theirs in pipes], modules)
        settings = paddle_settings() | {TAG: self._tag, preload.RANK_VARIABLE: "1"}
        import_paddle()
        with (
            temporary_environment(settings | {TAG: ""}),
            processes.stop_signals_held(),  # starts multiprocessing's helper, which is not ours to end
            temporary_environment(settings),
            contextlib.nullcontext() if runs_main else _main_module_replaced(),
        ):
            if len(pipes) == 1:  # Paddle refuses to spawn on Windows and macOS
                self.processes: list[BaseProcess] = [context.Process(target=run_rank, args=arguments)]
                self.processes[0].start()
            else:
                # Ranks open this object's queues as they start, so it must live as long as they do.
                self._spawned = _spawn(arguments, placement)
                self.processes = self._spawned.processes
        for _, theirs in pipes:
            theirs.close()

    def family(self, number: int) -> list[psutil.Process]:
        """A process and its descendants, as far as they live."""
        with contextlib.suppress(psutil.Error):
            if self.processes[number].exitcode is None:
                process = psutil.Process(self.processes[number].pid)
                return [process, *process.children(recursive=True)]
        return []

    def are_awake(self) -> bool:
        with contextlib.suppress(psutil.Error):
            states = {psutil.Process(process.pid).status() for process in self.processes}
            return not states & {psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE}
        return False

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))

    def end(self) -> None:
        processes.kill({process for number in range(len(self.processes)) for process in self.family(number)})
        processes.kill(self._strays())
        self.wait(1)
        self._spawned = None

    def _strays(self) -> list[psutil.Process]:
        strays = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.create_time() > self._born - 5 and process.environ().get(TAG) == self._tag:
                    strays.append(process)
        return strays


class Starter:
    """It lasts from one attempt to the next. Whoever asks it for spares must close it."""

    def __init__(self) -> None:
        self._spares: RankProcesses | None = None

    def start(self, placement: Placement, runs_main: bool) -> RankProcesses:
        """`runs_main` says that they must run the user's script again, to look something up in it."""
        shared_memory.sweep()
        if self._spares and self._spares.settings == _settings(placement, runs_main) and self._spares.are_awake():
            spares, self._spares = self._spares, None
            return spares
        self.close()
        shared_memory.claim()
        return RankProcesses(placement, runs_main)

    @property
    def is_warm(self) -> bool:
        """Whether the spares, if there are any, are through with their imports."""
        return self._spares is None or all(connection.poll() for connection in self._spares.connections)

    def prepare_spares(self, placement: Placement, runs_main: bool) -> None:
        if runs_main and not placement.accelerator.is_host:
            return  # the script's top level might take the device's memory
        modules = [name for name in list(sys.modules) if name.startswith("psenet.") and "__main__" not in name]
        with contextlib.suppress(OSError):  # a machine that cannot afford them restarts more slowly
            self._spares = self._spares or RankProcesses(placement, runs_main, [*modules, *_RANKS_MODULES])

    def end(self, ranks: RankProcesses | None) -> None:
        if ranks:
            ranks.end()
        if self._spares is None:
            shared_memory.release()
        shared_memory.sweep()

    def close(self) -> None:
        spares, self._spares = self._spares, None
        self.end(spares)


def _settings(placement: Placement, runs_main: bool) -> tuple[object, ...]:
    """All that a process depends on before it has its work. The other nodes are not part of it."""
    return placement.device, placement.own_ranks, runs_main


def _spawn(arguments: tuple[Any, ...], placement: Placement) -> Any:
    import paddle.distributed as dist

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Your model will be trained under CPUONLY")
        return dist.spawn(run_rank, arguments, placement.own_ranks, join=False, backend=placement.accelerator.backend)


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
