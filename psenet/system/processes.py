"""Ties a child process, be it a rank or a loader worker, to its parent."""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import multiprocessing.connection
import multiprocessing.resource_tracker
import os
import signal
import sys
import threading
import time
from collections.abc import Collection, Iterator
from typing import NoReturn

import psutil

from psenet.system import shared_memory

#: The signals that ask a run to save and stop. Schedulers send them to every process of a job.
STOP_SIGNALS = frozenset(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGBREAK") if hasattr(signal, name)
)
if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
    STOP_SIGNALS |= {signal.SIGHUP}
_PR_SET_PDEATHSIG = 1
_DYING_SECONDS = 5


class Killed(Exception):
    """The cause to give an error about a process that SIGKILL has ended."""


@contextlib.contextmanager
def stop_signals_held() -> Iterator[None]:
    """Hold back the stop signals. Children started meanwhile inherit that, and so survive their start-up."""
    if sys.platform == "win32":
        yield
        return
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        # The first child would start this helper process, which lets the signals through again.
        multiprocessing.resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def end_with_parent() -> None:
    """Exit, along with any children, as soon as the parent is gone, however it went."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait() -> None:
        multiprocessing.connection.wait([parent.sentinel])
        exit_with_children(1)

    threading.Thread(target=wait, name="lifeline", daemon=True).start()


def signal_on_parent_death(name: str) -> None:
    """Have Linux send this signal when the thread that started this process ends.

    That reaches a process which `end_with_parent` cannot: one that is suspended, or stuck holding the GIL.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.Signals[name].value)


def exit_with_children(code: int) -> NoReturn:
    try:
        kill(psutil.Process().children(recursive=True))
        shared_memory.release()
        shared_memory.sweep()
    finally:
        os._exit(code)


def kill(processes: Collection[psutil.Process]) -> None:
    """Kill processes, wait until they are dead, and remove their batches from shared memory."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _DYING_SECONDS
    for process in processes:
        # `wait` would take the exit status from multiprocessing, and never returns where nobody reaps orphans.
        with contextlib.suppress(psutil.Error):
            while time.monotonic() < deadline and (
                process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
            ):
                time.sleep(0.005)
        shared_memory.remove_batches(process.pid)


def dump_stacks_on_request() -> None:
    """Write every thread's Python stack to standard error on SIGUSR2, even while the GIL is held."""
    if sys.platform != "win32":
        faulthandler.register(signal.SIGUSR2, file=2, all_threads=True)


def was_killed(code: int | None) -> bool:
    return sys.platform != "win32" and code == -signal.SIGKILL


def describe_exit(code: int | None) -> str:
    """A child's `exitcode` in words, to follow the child's name."""
    if code is None or code >= 0:
        return f"exited with code {code}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"
