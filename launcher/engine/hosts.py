"""Where a `Run` finds its rank and its recorder: under a parent, or else in this very process."""

import atexit
import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ClassVar

from psenet.errors import CheckpointError, ConfigError
from psenet.launcher.engine.display import Display
from psenet.launcher.engine.session import Limits, ScriptSession
from psenet.launcher.engine.tuning import Tuning
from psenet.launcher.runtime.in_process import group_here, rescue
from psenet.launcher.runtime.launchers import is_one_of_several_pods
from psenet.launcher.runtime.link import Stopped
from psenet.launcher.runtime.placement import Placement
from psenet.launcher.runtime.process_group import ProcessGroup
from psenet.launcher.runtime.signals import StopSignals
from psenet.system import outages
from psenet.system.logs import messages_to
from psenet.system.user_code import users_line

Close = Callable[[BaseException | None], None]


class Host:
    """Under `psenet train` and `psenet run`, the parent sees to all of this."""

    #: That of the process's open run.
    current: ClassVar["Host | None"] = None
    #: What the command asks of the run that this process may make.
    tuning: ClassVar[Tuning] = Tuning()

    def __init__(self, group: ProcessGroup, close: Close) -> None:
        self.group = group
        self.close = close
        self.line = users_line()
        self.wait_until_sent: Callable[[], None] = lambda: None

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            Host.current = None  # there is no run to close
            raise

    @contextlib.contextmanager
    def looping(self) -> Iterator[None]:
        yield

    @contextlib.contextmanager
    def closing(self, error: BaseException | None) -> Iterator[None]:
        yield


class _Alone(Host):
    """One rank with no parent, under plain `python` or in a notebook. It leaves the process's settings as they are."""

    def __init__(self, close: Close) -> None:
        import paddle

        placement = Placement(paddle.get_device().partition(":")[0], ranks=1, local_ranks=1, threads=1)
        placement.accelerator.check()
        self._stack = contextlib.ExitStack()
        self._display = self._stack.enter_context(Display())
        self._stack.enter_context(messages_to(self._display.say))
        script = Path(getattr(sys.modules["__main__"], "__file__", "run"))
        self._session = ScriptSession(self._display, Limits(), placement, [str(script), *sys.argv[1:]], script.stem)
        self._is_looping = False
        super().__init__(group_here(placement, self._session), close)
        atexit.register(self._at_exit)

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._end(error)
            if isinstance(error, CheckpointError) and "--" in str(error):
                raise CheckpointError(
                    f"{error} In psenet.Run, those options are the keywords resume, overwrite and checkpoint."
                ) from None
            raise

    @contextlib.contextmanager
    def looping(self) -> Iterator[None]:
        """Signals are the run's only while its loops go on, and all is on the disk when those have ended."""
        if self._is_looping:
            yield
            return
        self._is_looping = True
        if _is_interactive():  # a cell is run again. In a script, a stop that came too late is for the next loop
            self.group.link.forget_stop()
        try:
            with StopSignals(self.group.link.request_stop) as signals:
                signals.defer()
                yield
        finally:
            self._is_looping = False
            self._display.pause()
            self.wait_until_sent()
            self._session.flush()
            if signals.received:
                self._display.say(f"Step {self._session.step} is saved. To go on from it, give the run resume=True.")

    @contextlib.contextmanager
    def closing(self, error: BaseException | None) -> Iterator[None]:
        try:
            yield
            if error:
                rescue(self.group, self._session, error)
            self._session.flush()
        finally:
            self._end(error)

    def _end(self, error: BaseException | None) -> None:
        atexit.unregister(self._at_exit)
        Host.current = None
        with self._stack:
            self._session.close(error)

    def _at_exit(self) -> None:
        self.close(None if _is_interactive() else getattr(sys, "last_value", None))


def attach(close: Close) -> Host:
    earlier = Host.current
    if isinstance(earlier, _Alone) and _is_interactive():  # a notebook's cell is run again
        earlier.close(None)
    elif earlier:
        raise ConfigError(
            f"{users_line()}this is the second psenet.Run in one process; the first was made at "
            f"{earlier.line.rstrip(': ') or 'an earlier line'}. Give one run all the states, or use two commands."
        )
    group = ProcessGroup.current
    if group and group.link.has_recorder:
        if multiprocessing.parent_process():
            group.link.stop_on_signals()
        Host.current = Host(group, close)
    elif int(os.environ.get("PADDLE_TRAINERS_NUM", 1)) > 1:
        raise ConfigError(
            f"{users_line()}psenet.Run is in one of several ranks that psenet run has not started. "
            "Start the script with: psenet run --nprocs N SCRIPT"
        )
    elif is_one_of_several_pods():
        raise ConfigError(
            f"{users_line()}psenet.Run is in one of a PaddleJob's {os.environ['PADDLE_NNODES']} pods, and each would "
            "train alone. Make the pods' command: psenet run SCRIPT"
        )
    else:
        Host.current = _Alone(close)
    return Host.current


@contextlib.contextmanager
def closing_run(group: ProcessGroup, tuning: Tuning) -> Iterator[None]:
    """Around all that a rank runs for a parent that records. A stop ends that as its own end does."""
    group.link.has_recorder = True
    Host.tuning = tuning
    try:
        try:
            with outages.watched(group.link.watch_outage):
                yield
        except BaseException as error:
            if Host.current:
                Host.current.close(error)
            raise
        if Host.current:
            Host.current.close(None)
    except Stopped:
        pass
    finally:
        Host.current = None
        Host.tuning = Tuning()


def _is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules
