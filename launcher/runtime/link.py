"""A rank's end of the line to whoever watches it."""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from psenet.launcher.runtime.messages import Failure, Phase
from psenet.system.processes import STOP_SIGNALS, dump_stacks_on_request


class Link:
    def __init__(self, rank: int, send: Callable[[Any], None]) -> None:
        self.rank = rank
        self.phase = Phase("starting", starting=True)
        self._stop = False  # a plain flag is safe in a signal handler
        self._send = send
        self._sending = threading.Lock()

    def send(self, message: Any) -> None:
        with self._sending:
            self._send(message)

    def enter(self, phase: Phase) -> None:
        self.phase = phase
        self.send(phase)

    def fail(self, error: BaseException) -> None:
        """Report a failure, from any thread. The watcher then ends the process."""
        self.send(Failure.of(self.rank, self.phase, error))

    @property
    def stop_requested(self) -> bool:
        """Whether the supervisor or a signal has asked the rank to save and stop."""
        return self._stop or (sys.platform != "win32" and bool(signal.sigpending() & STOP_SIGNALS))

    def request_stop(self, *_: object) -> None:
        self._stop = True

    def stop_on_signals(self) -> None:
        """Call this after importing Paddle, and before joining the group.

        Paddle's store fails when a signal interrupts it, so signals stay pending, and are only looked at.
        A repeated one changes nothing, so it cannot cut a save short.
        """
        for number in STOP_SIGNALS:  # for Windows, and for any thread that does not block them
            signal.signal(number, self.request_stop)
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_BLOCK, {*STOP_SIGNALS, signal.SIGCHLD})


def rank_log(logs: Path, rank: int) -> Path:
    return logs / f"rank{rank}.log"


def write_output_to(path: Path, descriptors: tuple[int, ...] = (1, 2)) -> None:
    """Send all that this process and its children print, from C++ too, to the end of a file."""
    with contextlib.suppress(OSError), path.open("ab") as file:  # a full disk is reported by whoever saves
        for descriptor in descriptors:
            name = "stdout" if descriptor == 1 else "stderr"
            getattr(sys, name).flush()
            os.dup2(file.fileno(), descriptor)
            # A new object, since that of a Windows console cannot write to a file.
            setattr(sys, name, open(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False))  # noqa: SIM115
    faulthandler.enable(file=2)
    dump_stacks_on_request()
