"""The life of a rank under Paddle's own launcher, where no supervisor of ours watches it."""

import contextlib
import faulthandler
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import psutil

from psenet.errors import PSENetError, RunError
from psenet.launcher.runtime import diagnosis
from psenet.launcher.runtime.link import Link
from psenet.launcher.runtime.messages import Failure, Phase
from psenet.system import processes, shared_memory

#: A waiting rank gives the stuck one this long to name itself, before the launcher ends them all.
_COURTESY_SECONDS = 5


class SelfWatch:
    """Stands in for the supervisor: shows the rank's events, and ends it when it stalls or a worker dies."""

    def __init__(self, on_event: Callable[[Any], None], stall_timeout: float, memory_advice: str) -> None:
        self.link = Link(int(os.environ["PADDLE_TRAINER_ID"]), self._receive)
        #: Set this once the rank's output goes to a log, to have the workers' stacks written too.
        self.log: Path | None = None
        self._on_event, self._timeout, self._memory_advice = on_event, stall_timeout, memory_advice
        self._terminal = os.dup(2)
        self._idle = 0.0
        self._kills = diagnosis.out_of_memory_kills()
        self._finished = threading.Event()

    def __enter__(self) -> "SelfWatch":
        shared_memory.sweep()
        shared_memory.claim()
        # The launcher's own death leaves its ranks running otherwise.
        processes.signal_on_parent_death("SIGKILL")
        if self._timeout:
            threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        faulthandler.cancel_dump_traceback_later()
        os.dup2(self._terminal, 2)
        shared_memory.release()
        shared_memory.sweep()

    def explain(self, failure: Failure) -> PSENetError:
        kills = diagnosis.out_of_memory_kills() - self._kills
        return diagnosis.with_memory_advice(failure, kills, self._memory_advice)

    def _receive(self, message: Any) -> None:
        self._idle = 0.0
        if isinstance(message, Failure):
            self._end(self.explain(message))
        if not isinstance(message, Phase):
            self._on_event(message)

    def _watch(self) -> None:
        grace = diagnosis.STARTUP_GRACE_SECONDS
        while not self._finished.wait(0.5):
            # This thread needs the GIL. If a stuck call keeps it, faulthandler ends the process instead.
            faulthandler.dump_traceback_later(self._timeout + 2 * grace, exit=True, file=2)
            self._idle += 0.5
            phase = self.link.phase
            if self._idle >= self._timeout + phase.starting * grace + phase.waiting_for_peers * _COURTESY_SECONDS:
                self._end(self._stall(phase))

    def _stall(self, phase: Phase) -> RunError:
        rank, this = self.link.rank, psutil.Process()
        family = [this, *this.children(recursive=True)]
        frozen = diagnosis.suspended({rank: family})
        message = (
            f"Rank {rank} has made no progress for {self._timeout:g} s. If it is only slow, raise --stall-timeout."
        )
        if self.log:
            diagnosis.dump_stacks(family, self.log, lambda: faulthandler.dump_traceback(file=2))
            message += f"\nIts Python stacks are at the end of {self.log}."
        if phase.waiting_for_peers:
            return RunError(f"{message}\nIt is {phase.doing}: one of them is stuck, or its machine is lost.")
        return RunError(f"{message}\n{diagnosis.name_the_stuck({rank: phase}, frozen)}")

    def _end(self, error: PSENetError) -> NoReturn:
        with contextlib.suppress(OSError):
            os.write(self._terminal, f"{error}\n".encode(errors="backslashreplace"))
        processes.exit_with_children(error.exit_code)
