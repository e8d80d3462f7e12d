"""Runs one attempt: starts the ranks of every node, and watches them until all return, one fails, or none moves."""

import contextlib
import faulthandler
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from psenet.errors import PSENetError, RunError
from psenet.launcher.runtime.link import (
    DONATE_SECONDS,
    HOLD_SECONDS,
    STARTING,
    Answer,
    Cause,
    DeviceMemoryError,
    Failure,
    Log,
    NodeLost,
    Obeyed,
    OutOfMemory,
    Phase,
    Request,
    Result,
)
from psenet.launcher.runtime.node import LocalNode, Work
from psenet.launcher.runtime.placement import Placement
from psenet.launcher.runtime.rendezvous.addresses import interface_of
from psenet.launcher.runtime.rendezvous.remote import RemoteNode
from psenet.launcher.runtime.rendezvous.roster import Roster
from psenet.launcher.runtime.rendezvous.terms import FIRST_ATTEMPT, Attempt
from psenet.launcher.runtime.signals import StopSignals
from psenet.launcher.runtime.starter import Starter
from psenet.launcher.runtime.store import LOOPBACK, StoreAddress, reserved_port
from psenet.system import files

_log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
_STARTUP_GRACE_SECONDS = 20
#: A job that was training waits no longer for a newcomer whose ports may be closed.
_MEETING_SECONDS = 60
#: These may only follow from another rank's failure, and wait this long for that.
_DOUBT = {Cause.DEVICE: 1, Cause.ECHO: 2}
_ECHO_SECONDS = 2.0


@dataclass(frozen=True)
class StopRequested:
    """The event that follows the first stop signal."""

    signal: str


class Listener:
    """Whoever takes what the ranks report besides their phases and results. It is called in the supervisor's thread."""

    def begin(self, tell: Callable[[Request | Answer], None]) -> None:
        """An attempt begins. `tell` reaches rank 0, from any thread."""

    def hear(self, event: Any) -> None:
        pass

    def has_progressed(self) -> bool:
        """Whether work of its own, which the ranks may be waiting for, has moved on since the last call."""
        return False

    def ends_a_stall(self) -> bool:
        """Else a stall is only reported."""
        return True

    def wants_spares(self) -> bool:
        """Whether processes should now get ready for a restart."""
        return False

    def can_regroup(self) -> bool:
        """Whether the ranks could save and stop after a step, for others to go on from there."""
        return False

    def has_stepped(self) -> bool:
        """In this attempt."""
        return False

    def has_unsaved_work(self, error: BaseException) -> bool:
        return False

    def choose_donor(self) -> int | None:
        """Once the ranks have answered `Request.HOLD`: the one that should send what it holds."""
        return None


@dataclass(frozen=True, kw_only=True)
class Supervisor:
    placement: Placement
    signals: StopSignals
    listener: Listener = field(default_factory=Listener)
    starter: Starter = field(default_factory=Starter)
    #: 0 turns the watchdog off.
    stall_timeout: float = 0
    memory_advice: str = "Use a smaller batch, fewer loader workers or fewer ranks."
    #: How long ranks that have all returned may take over their exit handlers.
    exit_seconds: float = 0
    #: The ranks' messages so far.
    shown: set[str] = field(default_factory=set)

    def run(self, work: Work, roster: Roster | None = None, attempt: Attempt = FIRST_ATTEMPT) -> list[Any]:
        """Return each rank's result. The other nodes make their own work. No rank outlives this call."""
        self.signals.defer()
        others = roster.others if roster else []
        local = LocalNode(work, self.placement, 0, self.starter)
        self.listener.begin(lambda request: local.tell(request, rank=0))
        with reserved_port() if self.placement.ranks > 1 else contextlib.nullcontext(0) as port:
            try:
                interface = interface_of(node.wire.own_address for node in others)
                store = StoreAddress(LOOPBACK, port, private=interface == "lo", secret=secrets.token_hex(16))
                for node in others:
                    node.start(attempt, store, interface)
                local.start(store, interface)
                return Watch(self, work, local, roster).watch()
            finally:
                for node in others:
                    node.end()
                local.end()


class Watch:
    def __init__(self, supervisor: Supervisor, work: Work, local: LocalNode, roster: Roster | None) -> None:
        self._supervisor = supervisor
        self._logs = work.logs
        self._local = local
        self._roster = roster
        self._others = roster.others if roster else []
        self._nodes: list[LocalNode | RemoteNode] = [local, *self._others]
        self._node_of = {rank: node for node in self._nodes for rank in node.ranks}
        #: Of the ranks that have neither returned nor failed.
        self._phases = dict.fromkeys(range(supervisor.placement.ranks), STARTING)
        self._results: dict[int, Any] = {}
        #: In the order of their arrival.
        self._failures: list[tuple[int, Failure]] = []
        self._failed_at = 0.0
        #: The ranks that can still answer a request, and those of them that have yet to.
        self._responsive = set(self._phases)
        self._asked: set[int] = set()
        self._has_reported_stall = False
        self._has_spares = False
        self._is_regrouping = False
        #: The first ranks of the nodes that have gone.
        self._lost: set[int] = set()
        self._idle = 0.0

    def watch(self) -> list[Any]:
        supervisor, stopping, last_tick = self._supervisor, False, time.monotonic()
        while len(self._results) < supervisor.placement.ranks:
            # A long gap means that we were suspended ourselves, which is not the ranks' fault.
            self._idle += min(1.0, time.monotonic() - last_tick)
            last_tick = time.monotonic()
            self._receive()
            if self._roster:
                self._roster.poll()
            if (signal := supervisor.signals.received) and not stopping:
                stopping = True
                self._tell_all(Request.STOP)
                supervisor.listener.hear(StopRequested(signal))
            if error := self._first_cause() or self._stall():
                self._rescue(error)
                raise error
            if not (self._failures or stopping or self._is_regrouping):
                self._look_ahead()
        if supervisor.exit_seconds and not self._is_regrouping:
            self._tell_all(Request.EXIT)
            self._local.wait(supervisor.exit_seconds)
        return [self._results[rank] for rank in sorted(self._results)]

    def _look_ahead(self) -> None:
        """Get ready for the next attempt, and end this one if the next has other nodes."""
        listener = self._supervisor.listener
        roster = self._roster
        if roster and listener.has_stepped():
            roster.note_progress()
        expects_change = roster and roster.cluster.may_change and listener.has_stepped()
        if not self._has_spares and (expects_change or listener.wants_spares()):
            self._has_spares = True
            for node in self._nodes:
                node.prepare_spares()
        if roster is None or not roster.cluster.is_elastic:
            return
        leavers = roster.leavers()
        if leavers and not listener.can_regroup():
            raise NodeLost(f"Node {leavers[0].number} on {leavers[0].host} got {leavers[0].signal}.")
        if leavers or (expects_change and roster.can_grow(self._supervisor.starter.is_warm)):
            self._is_regrouping = True
            self._local.tell(Request.REGROUP, rank=0)

    def _rescue(self, error: PSENetError) -> None:
        """Finished work is not thrown away while a live rank holds it."""
        listener = self._supervisor.listener
        if not listener.has_unsaved_work(error):
            return
        self._ask(Request.HOLD, self._responsive, HOLD_SECONDS)
        donor = listener.choose_donor()
        if donor is not None:
            self._ask(Request.DONATE, {donor}, DONATE_SECONDS)

    def _ask(self, request: Request, ranks: set[int], seconds: float) -> None:
        self._asked = set(ranks)
        for rank in ranks:
            self._node_of[rank].tell(request, rank)
        deadline = time.monotonic() + seconds
        while self._asked & self._responsive and time.monotonic() < deadline:
            self._receive()

    def _receive(self) -> None:
        for rank, message in self._local.receive(_TICK_SECONDS):
            self._handle(rank, message)
        for node in self._others:
            for rank, message in node.receive():
                self._handle(rank, message)

    def _handle(self, rank: int, message: Any) -> None:
        self._idle = 0.0
        self._has_reported_stall = False
        match message:
            case Phase():
                if rank in self._phases:
                    self._phases[rank] = message
            case Log(text):
                if text not in self._supervisor.shown:
                    self._supervisor.shown.add(text)
                    _log.warning(text)
            case Obeyed():
                self._asked.discard(rank)
            case Result(value):
                self._results[rank] = value
                self._phases.pop(rank, None)
            case Failure(cause=Cause.NODE_LOST) if rank in self._lost:
                pass
            case Failure():
                self._failures.append((rank, message))
                self._failed_at = self._failed_at or time.monotonic()
                self._phases.pop(rank, None)
                if message.cause is Cause.NODE_LOST:
                    self._lost.add(rank)
                    self._responsive -= set(self._node_of[rank].ranks)
                elif message.is_death:
                    self._responsive.discard(rank)
            case _:
                self._supervisor.listener.hear(message)

    def _first_cause(self) -> PSENetError | None:
        if not self._failures:
            return None
        rank, failure = min(self._failures, key=lambda pair: _DOUBT.get(pair[1].cause, 0))
        if failure.cause not in _DOUBT or not self._phases:
            return self._explain(rank, failure)
        if time.monotonic() - self._failed_at < _ECHO_SECONDS:
            return None
        if failure.cause is Cause.DEVICE:
            return self._explain(rank, failure)
        return self._stuck(str(self._explain(rank, failure)))  # gloo blames the rank that waited

    def _explain(self, rank: int, failure: Failure) -> PSENetError:
        text, advice = f"{self._name(rank)} {failure.text}", self._supervisor.memory_advice
        match failure.cause:
            case Cause.STATED:
                return failure.kind(f"{self._name(rank)}: {failure.text}" if self._others else failure.text)
            case Cause.NODE_LOST:
                return NodeLost(failure.text)
            case Cause.ALLOCATION if not self._supervisor.placement.accelerator.is_host:
                return DeviceMemoryError(f"{text}\n{self._name(rank)} ran out of memory on its device. {advice}")
            case Cause.ALLOCATION | Cause.HOST_MEMORY:
                return OutOfMemory(f"{text}\nIt ran out of memory. {advice}")
            case Cause.KILLED:
                return RunError(f"{text}\nIf nobody sent that signal, it probably ran out of memory. {advice}")
        return RunError(text)

    def _stall(self) -> PSENetError | None:
        timeout = self._supervisor.stall_timeout
        starting = any(phase.starting for phase in self._phases.values())
        if self._supervisor.listener.has_progressed():
            self._idle = 0.0
        if self._idle > _MEETING_SECONDS and self._cannot_meet_newcomer():
            return self._stuck(f"The ranks have not reached each other in {_MEETING_SECONDS} s. Check the firewall.")
        if not timeout or self._idle < timeout + starting * _STARTUP_GRACE_SECONDS or self._has_reported_stall:
            return None
        if not self._supervisor.listener.ends_a_stall():
            symptom = f"No rank has made progress for {timeout:g} s. To have that end a job, give --stall-timeout."
            _log.warning(str(self._stuck(symptom, gently=True)))
            self._has_reported_stall = True
            return None
        return self._stuck(
            f"No rank has made progress for {timeout:g} s. If they are only slow, raise --stall-timeout."
        )

    def _cannot_meet_newcomer(self) -> bool:
        all_wait = all(phase.starting and phase.waiting_for_peers for phase in self._phases.values())
        return all_wait and any(node.is_on_trial for node in self._others)

    def _stuck(self, symptom: str, gently: bool = False) -> RunError:
        """One line for each unfinished rank, with those that the others wait for last."""
        phases, lines = self._phases, [symptom]
        suspended = {rank: who for node in self._nodes for rank, who in node.inspect(gently).items() if rank in phases}
        if self._logs:
            lines.append(f"The Python stack of each process is at the end of its log in {self._logs}.")
            with contextlib.suppress(OSError), files.open_log(self._logs / "supervisor.log") as file:
                faulthandler.dump_traceback(file)
        stuck = suspended.keys() or [rank for rank, phase in phases.items() if not phase.waiting_for_peers] or phases
        self._responsive -= suspended.keys()
        lines += [f"{self._name(rank)} is {phase.doing}." for rank, phase in phases.items() if rank not in stuck]
        for rank in stuck:
            why = f": {suspended[rank]} is suspended (SIGSTOP)" if rank in suspended else ""
            lines.append(f"{self._name(rank)} is stuck while {phases[rank].doing}{why}.")
        return RunError("\n".join(lines))

    def _name(self, rank: int) -> str:
        node = self._node_of[rank]
        return f"Rank {rank} on {node.host} (node {node.number})" if self._others else f"Rank {rank}"

    def _tell_all(self, request: Request) -> None:
        for node in self._nodes:
            node.tell(request)
