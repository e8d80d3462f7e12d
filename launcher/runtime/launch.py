"""`launch`: the supervised spawn for any Paddle program."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from psenet.errors import ConfigError, Interrupted, RunError
from psenet.launcher.runtime.environment import import_paddle
from psenet.launcher.runtime.launchers import launched_by_paddle
from psenet.launcher.runtime.link import Link, Phase
from psenet.launcher.runtime.node import Work
from psenet.launcher.runtime.placement import check_ranks, place
from psenet.launcher.runtime.signals import StopSignals
from psenet.launcher.runtime.supervisor import Supervisor
from psenet.system import processes

T = TypeVar("T")


def launch(
    fn: Callable[..., T], args: Iterable[Any] = (), nprocs: int | None = None, *, device: str = "auto"
) -> list[T]:
    """Call `fn(*args)` in `nprocs` ranks, as `paddle.distributed.spawn` does, and return each rank's result.

    The ranks have joined their process group by then. If one fails, all end, and `RunError` carries the first
    cause. A signal is passed on as SIGTERM, and raises `Interrupted` once the ranks have ended. No process
    outlives the call, or the caller. Under Paddle's own launcher, `fn` just runs in this rank.
    """
    check_ranks(nprocs)
    if launched_by_paddle():
        import_paddle()
        import paddle.distributed as dist

        dist.init_parallel_env()
        return [fn(*args)]
    work = partial(_call, fn, tuple(args))
    try:
        pickle.dumps(work)
    except Exception as error:
        raise ConfigError(
            f"launch: {fn!r} or its arguments cannot be sent to another process ({error}). "
            "Define the function at the top of a module, and open files inside it."
        ) from error
    with StopSignals() as signals:
        supervisor = Supervisor(placement=place(device, nprocs), signals=signals, exit_seconds=30)
        try:
            results = supervisor.run(Work(work))
        except RunError:
            if not signals.received:
                raise
        if signals.received:
            raise Interrupted(f"Stopped by {signals.received}.")
    return results


def as_plain_program(link: Link) -> None:
    """Give a rank the signals that a program expects, and pass a stop on to it as SIGTERM unless it has a run."""
    if multiprocessing.parent_process() is None:  # it is being debugged
        return
    # Its children may be plain loader workers, which only a rank that still lives can end.
    processes.signal_on_parent_death("SIGCONT")
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform != "win32":  # in this thread only, so the program's own handlers never disturb the store's
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
    threading.Thread(target=_pass_on_stop, args=(link,), daemon=True).start()


def _call(fn: Callable[..., T], args: tuple[Any, ...], group: Any) -> T | None:
    as_plain_program(group.link)
    group.link.enter(Phase(f"running {getattr(fn, '__name__', fn)}"))
    try:
        return fn(*args)
    except SystemExit as request:
        if request.code:
            raise
        return None


def _pass_on_stop(link: Link) -> None:
    while not link.stop_requested:
        time.sleep(0.1)
    if link.on_request is None:
        os.kill(os.getpid(), signal.SIGTERM)
