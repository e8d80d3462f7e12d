"""A rank's line to its parent, and what goes over it besides the events of the job that it runs."""

import enum
import os
import pickle
import queue
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from psenet.errors import InputError, Interrupted, NonFiniteError, PSENetError, RunError, StorageError
from psenet.system import opencv, processes
from psenet.system.user_code import format_exception

T = TypeVar("T", bound=type)

#: What a rank on any node may send, by name. Their fields are plain values and arrays.
REPORTS: dict[str, type] = {}


def report(kind: T) -> T:
    REPORTS[kind.__name__] = kind
    return kind


class Request(enum.Enum):
    STOP = enum.auto()
    SAVE = enum.auto()
    #: Save and stop after this step, since the next attempt has other nodes.
    REGROUP = enum.auto()
    #: After a failure: stand still, and say what finished work you hold.
    HOLD = enum.auto()
    #: After that: send it.
    DONATE = enum.auto()
    DUMP_STACKS = enum.auto()
    EXIT = enum.auto()


#: How long a rank gets to say what it holds, and to send it.
HOLD_SECONDS = 10.0
DONATE_SECONDS = 300.0
#: The reason of a stop on `Request.REGROUP`.
REGROUPING = "a change of nodes"


@dataclass(frozen=True)
class Answer:
    """To rank 0's question. An exception is raised there."""

    value: Any


class Stopped(SystemExit):
    """The run was asked to stop, and is saved. A script's `except Exception` lets this pass."""

    def __init__(self, reason: str) -> None:
        super().__init__(Interrupted.exit_code if reason == "signal" else 0)
        self.reason = reason


class PeerLost(RunError):
    """A collective failed. That is usually the echo of another rank's failure."""


class NodeLost(RunError):
    """A whole node has gone."""


class OutOfMemory(RunError):
    """The host's memory has run out, which other programs may have caused."""


class DeviceMemoryError(OutOfMemory):
    """A step does not fit the device, and would not after a restart."""


@report
@dataclass(frozen=True)
class Phase:
    """What a rank is doing now. Each one that it reports counts as progress."""

    #: Completes "Rank 0 is ...".
    doing: str
    waiting_for_peers: bool = False
    #: Imports and loader workers take their time, however short the stall timeout.
    starting: bool = False


STARTING = Phase("starting", starting=True)


@report
@dataclass(frozen=True)
class Log:
    """A message of `logging`. It is shown once, however many ranks and attempts send it."""

    text: str


@report
@dataclass(frozen=True)
class Output:
    """A rank has printed something. Only rank 0's text is passed on."""

    text: str


@report
@dataclass(frozen=True)
class Obeyed:
    """Ends a rank's answer to `HOLD` or `DONATE`."""


@report
@dataclass(frozen=True)
class Result:
    value: Any


class Cause(enum.Enum):
    #: The input, the numbers or the disk are at fault. The error says all, whichever rank met it.
    STATED = enum.auto()
    CRASH = enum.auto()
    #: Contact with another rank was lost.
    ECHO = enum.auto()
    #: The device's library failed. It does that for a fault of its own, and also when a peer is gone.
    DEVICE = enum.auto()
    #: The rank itself could not allocate.
    ALLOCATION = enum.auto()
    #: The host's memory ran out in a loader, or the kernel killed a process for it.
    HOST_MEMORY = enum.auto()
    #: SIGKILL, from nobody knows whom.
    KILLED = enum.auto()
    #: The rank's whole node went away.
    NODE_LOST = enum.auto()


@dataclass(frozen=True)
class Failure:
    cause: Cause
    #: Unless the cause is `STATED` or `NODE_LOST`, this follows the rank's name.
    text: str
    kind: type[PSENetError] = RunError
    #: Whether the rank's process is gone.
    is_death: bool = False

    @staticmethod
    def of(error: BaseException, phase: Phase) -> "Failure":
        if isinstance(error, InputError | Interrupted | NonFiniteError | StorageError):
            return Failure(Cause.STATED, str(error), type(error))
        details = str(error).rstrip() if isinstance(error, RunError) else format_exception(error)
        return Failure(_cause_of(error), f"failed while {phase.doing}:\n{details}")


def _cause_of(error: BaseException) -> Cause:
    if isinstance(error, PeerLost):
        return Cause.ECHO
    if isinstance(error, MemoryError):  # Paddle raises it for devices too
        return Cause.ALLOCATION
    if isinstance(error.__cause__, MemoryError) or opencv.is_out_of_memory(error):
        return Cause.HOST_MEMORY
    if "(External)" in str(error):  # Paddle's mark on what CUDA, NCCL or a plug-in returns,
        # and on any exception that has passed through a backward pass.
        return Cause.ALLOCATION if re.search("MemoryError|ResourceExhausted", str(error)) else Cause.DEVICE
    return Cause.KILLED if isinstance(error.__cause__, processes.Killed) else Cause.CRASH


class Pipe:
    """Carries a rank's reports. A large one goes an array at a time, so that small ones can pass it."""

    _SMALL, _ARRAY, _LARGE = b"s", b"a", b"l"

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._sending_large = threading.Lock()

    def send(self, message: Any) -> None:
        """From any thread."""
        if not getattr(message, "is_large", False):
            self._send(self._SMALL + pickle.dumps(message, 5))
            return
        arrays: list[pickle.PickleBuffer] = []
        content = pickle.dumps(message, 5, buffer_callback=arrays.append)
        with self._sending_large:
            for array in arrays:
                self._send(self._ARRAY, array.raw())
            self._send(self._LARGE + content)

    def _send(self, *pieces: bytes | memoryview) -> None:
        with self._sending:
            for piece in pieces:
                self._connection.send_bytes(piece)

    def messages(self) -> Iterator[Any]:
        arrays = []
        while True:
            content = self._connection.recv_bytes()
            if content == self._ARRAY:
                arrays.append(self._connection.recv_bytes())
            elif content.startswith(self._SMALL):
                yield pickle.loads(content[1:])
            else:
                yield pickle.loads(content[1:], buffers=arrays)
                arrays = []


class Link:
    def __init__(self, rank: int, send: Callable[[Any], None], is_piped: bool = False) -> None:
        self.rank = rank
        #: Whether the parent gets a copy of each message, and not the message itself.
        self.is_piped = is_piped
        self.phase = STARTING
        #: Kept here, since Paddle changes the type of an exception that passes through a backward pass.
        self.peer_lost: PeerLost | None = None
        #: Set by a run. It is called in another thread, wherever the rank itself has got to.
        self.on_request: Callable[[Request], None] | None = None
        #: Whether the parent records a run for this rank.
        self.has_recorder = False
        self.has_failed = False
        self.is_regrouping = False
        self._stop = False  # a plain flag is safe in a signal handler
        self._send = send
        self._pid = os.getpid()
        self._answers: queue.SimpleQueue[Answer] = queue.SimpleQueue()

    def send(self, message: Any) -> None:
        if os.getpid() == self._pid:  # and not in a forked worker
            self._send(message)

    def ask(self, question: Any) -> Any:
        self.send(question)
        value = self._answers.get().value
        if isinstance(value, BaseException):
            raise value
        return value

    def obey(self, request: Request | Answer) -> None:
        if isinstance(request, Answer):
            self._answers.put(request)
        elif request is Request.STOP:
            self.request_stop()
        elif request is Request.REGROUP:
            self.is_regrouping = True
        elif self.on_request:
            self.on_request(request)
        if request in (Request.HOLD, Request.DONATE):
            self.send(Obeyed())

    def enter(self, phase: Phase) -> None:
        self.phase = phase
        self.send(phase)

    def fail(self, error: BaseException) -> None:
        """Report a failure, from any thread. The parent then ends the process."""
        self.has_failed = True
        self.send(Failure.of(self.peer_lost or error, self.phase))

    @property
    def stop_requested(self) -> bool:
        """Whether the supervisor or a signal has asked the rank to save and stop."""
        return self._stop or (sys.platform != "win32" and bool(signal.sigpending() & processes.STOP_SIGNALS))

    def watch_outage(self) -> None:
        """For `outages.watched`. Each try counts as progress, so only a read that hangs is taken for a stall."""
        if self.stop_requested:
            raise Interrupted("Stopped by a signal while the data was away. To go on, run the command with --resume.")
        self.send(Phase("waiting for the data's disk", starting=self.phase.starting))

    def request_stop(self, *_: object) -> None:
        self._stop = True

    def forget_stop(self) -> None:
        self._stop = False

    def stop_on_signals(self) -> None:
        """Call this after importing Paddle, and before joining the group.

        Paddle's store fails when a signal interrupts it, so signals stay pending, and are only looked at.
        A repeated one changes nothing, so it cannot cut a save short.
        """
        for number in processes.STOP_SIGNALS:  # for Windows, and for any thread that does not block them
            signal.signal(number, self.request_stop)
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_BLOCK, {*processes.STOP_SIGNALS, signal.SIGCHLD})
