"""Runs one attempt: starts the ranks, and watches them until all return, one fails, or none moves."""

import contextlib
import faulthandler
import pickle
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from psenet.errors import PSENetError, RunError
from psenet.launcher.runtime import diagnosis
from psenet.launcher.runtime.crew import Crew
from psenet.launcher.runtime.link import rank_log
from psenet.launcher.runtime.messages import Failure, Finishing, Phase, Result
from psenet.launcher.runtime.placement import Placement
from psenet.launcher.runtime.rank import DUMP_STACKS, EXIT, STOP
from psenet.launcher.runtime.signals import StopSignals

_TICK_SECONDS = 0.05
#: How long an echo waits for the failure that caused it.
_ECHO_SECONDS = 2.0
#: How long a save may go on after a failure.
_FINISHING_SECONDS = 4.0


@dataclass(frozen=True)
class StopRequested:
    """The event that follows the first stop signal."""

    signal: str


@dataclass(frozen=True, kw_only=True)
class Supervisor:
    placement: Placement
    signals: StopSignals
    #: Called in this thread with whatever else the ranks send.
    on_event: Callable[[Any], None] = lambda event: None
    #: Where ranks write what they print, and their stacks. None leaves their output on the terminal.
    logs: Path | None = None
    #: 0 turns the watchdog off.
    stall_timeout: float = 0
    memory_advice: str = "Use a smaller batch, fewer loader workers or fewer ranks."
    #: How long ranks that have all returned may take over their exit handlers.
    exit_seconds: float = 0

    def run(self, work: Callable[[Any, Any], Any]) -> list[Any]:
        """Call `work(link, group)` in each rank, and return the results. No process outlives this call."""
        self.signals.defer()
        attempt = _Attempt(self)
        try:
            attempt.crew.start(pickle.dumps(work), self.placement, self.logs)
            return attempt.watch()
        finally:
            attempt.crew.end()


class _Attempt:
    def __init__(self, supervisor: Supervisor) -> None:
        self.crew = Crew()
        self._supervisor = supervisor
        ranks = range(supervisor.placement.ranks)
        #: Of the ranks that have neither returned nor failed.
        self._phases = {rank: Phase("starting", starting=True) for rank in ranks}
        self._results: dict[int, Any] = {}
        self._failures: list[Failure] = []
        self._finishing: dict[int, bool] = {}
        self._inbox: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self._idle = 0.0
        self._kills = diagnosis.out_of_memory_kills()
        self._logs = {rank: rank_log(supervisor.logs, rank) for rank in ranks} if supervisor.logs else {}
        self._log_sizes = {rank: log.stat().st_size for rank, log in self._logs.items() if log.exists()}

    def watch(self) -> list[Any]:
        # A thread for each rank, so that one which freezes in mid-message holds up nothing.
        readers = [threading.Thread(target=self._read, args=(rank,), daemon=True) for rank in self._phases]
        for reader in readers:
            reader.start()
        stopping, last_tick = False, time.monotonic()
        while len(self._results) < len(readers):
            dead = [rank for rank in self._phases if self.crew.ranks[rank].exitcode is not None]
            for rank in dead:
                readers[rank].join(0.5)  # its last words may be on their way
            # A long gap means that we were suspended ourselves, which is not the ranks' fault.
            self._idle += min(1.0, time.monotonic() - last_tick)
            last_tick = time.monotonic()
            self._receive()
            self._bury(dead)
            if (signal := self._supervisor.signals.received) and not stopping:
                stopping = True
                self._tell_all(STOP)
                self._supervisor.on_event(StopRequested(signal))
            if error := self._first_cause() or self._stall():
                self._let_finish()
                raise error
        self._let_exit()
        return [self._results[rank] for rank in sorted(self._results)]

    def _read(self, rank: int) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._inbox.put((rank, self.crew.connections[rank].recv_bytes()))

    def _receive(self) -> None:
        with contextlib.suppress(queue.Empty):
            self._handle(*self._inbox.get(timeout=_TICK_SECONDS))
            for _ in range(self._inbox.qsize()):
                self._handle(*self._inbox.get_nowait())

    def _handle(self, rank: int, data: bytes) -> None:
        self._idle = 0.0
        match pickle.loads(data):
            case Phase() as phase:
                if rank in self._phases:
                    self._phases[rank] = phase
            case Finishing(busy):
                self._finishing[rank] = busy
            case Result(value):
                self._results[rank] = value
                self._phases.pop(rank, None)
            case Failure() as failure:
                self._failures.append(failure)
                self._phases.pop(rank, None)
            case event:
                self._supervisor.on_event(event)

    def _bury(self, dead: list[int]) -> None:
        for rank in dead:
            if phase := self._phases.pop(rank, None):
                code, since = self.crew.ranks[rank].exitcode, self._log_sizes.get(rank, 0)
                self._failures.append(diagnosis.sudden_death(rank, code, phase, self._logs.get(rank), since))

    def _first_cause(self) -> PSENetError | None:
        if not self._failures:
            return None
        first = min(self._failures, key=lambda failure: (failure.is_echo, failure.at))
        if not first.is_echo:
            kills = diagnosis.out_of_memory_kills() - self._kills
            return diagnosis.with_memory_advice(first, kills, self._supervisor.memory_advice)
        if not self._phases:
            return first.error
        if time.monotonic() - first.at < _ECHO_SECONDS:
            return None
        return self._stuck(str(first.error))  # gloo blames the rank that waited

    def _stall(self) -> PSENetError | None:
        timeout = self._supervisor.stall_timeout
        starting = any(phase.starting for phase in self._phases.values())
        if not timeout or self._idle < timeout + starting * diagnosis.STARTUP_GRACE_SECONDS:
            return None
        return self._stuck(
            f"No rank has made progress for {timeout:g} s. If they are only slow, raise --stall-timeout."
        )

    def _stuck(self, symptom: str) -> RunError:
        families = {rank: self.crew.family(rank) for rank in range(len(self.crew.ranks))}
        frozen = {rank: who for rank, who in diagnosis.suspended(families).items() if rank in self._phases}
        for rank, log in self._logs.items():
            diagnosis.dump_stacks(families[rank], log, partial(self._tell, rank, DUMP_STACKS))
        if logs := self._supervisor.logs:
            symptom += f"\nThe Python stack of each process is at the end of its log in {logs}."
            with contextlib.suppress(OSError), (logs / "supervisor.log").open("ab") as file:
                faulthandler.dump_traceback(file)
        return RunError(f"{symptom}\n{diagnosis.name_the_stuck(self._phases, frozen)}")

    def _let_finish(self) -> None:
        deadline = time.monotonic() + _FINISHING_SECONDS
        while time.monotonic() < deadline and any(
            busy and self.crew.ranks[rank].exitcode is None for rank, busy in self._finishing.items()
        ):
            self._receive()

    def _let_exit(self) -> None:
        if self._supervisor.exit_seconds:
            self._tell_all(EXIT)
            deadline = time.monotonic() + self._supervisor.exit_seconds
            for process in self.crew.ranks:
                process.join(max(0, deadline - time.monotonic()))

    def _tell_all(self, request: str) -> None:
        for rank in range(len(self.crew.ranks)):
            self._tell(rank, request)

    def _tell(self, rank: int, request: str) -> None:
        with contextlib.suppress(OSError):  # a dead rank is noticed by its exit code
            self.crew.connections[rank].send(request)
