"""A node's time as the leader: its waits for the others, and how it leaves them. With one node, no port is open."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from types import TracebackType
from typing import Any

from psenet.errors import ConfigError, Interrupted, PSENetError, RunError
from psenet.launcher.runtime.placement import Resources
from psenet.launcher.runtime.rendezvous.master import Office
from psenet.launcher.runtime.rendezvous.remote import RemoteNode
from psenet.launcher.runtime.rendezvous.roster import Roster, leaving
from psenet.launcher.runtime.rendezvous.terms import (
    FIRST_NOTICE_SECONDS,
    GO_ON,
    NOTICE_SECONDS,
    TICK_SECONDS,
    Deposed,
    Ending,
    Identity,
    Past,
)
from psenet.launcher.runtime.signals import StopSignals
from psenet.system.logs import counted

#: At the start, a node that is refused was probably meant for the empty seat. So the wait for another is short.
_AFTER_REFUSAL_SECONDS = 15
#: Before its first attempt, a leader that has enough nodes waits this long for more to come, and then to get ready.
_LAST_CALL_SECONDS = 2
_SET_UP_SECONDS = 5
#: The survivors of a leader are looking for the next already.
_SURVIVORS_SECONDS = 0.5
_FAREWELL_SECONDS = 2


class Leader:
    def __init__(
        self,
        office: Office,
        identity: Identity,
        signals: StopSignals,
        timeout: float,
        past: Past,
        stored: Resources | None = None,
    ) -> None:
        self.cluster = office.cluster
        self.term = office.term
        self.past = past
        self.roster = Roster(office, replace(identity, node_rank=0), signals, past, stored)
        #: Set this before the end, for the other nodes to return. It is made of plain values.
        self.outcome: Any = None
        #: Whether a signal has stopped the run.
        self.was_interrupted = False
        self._server = office.server
        self._is_inherited = office.is_inherited
        self._door = self.roster.door
        self._signals = signals
        self._timeout = timeout
        self._began = time.monotonic()

    def __enter__(self) -> "Leader":
        if self._server:
            self._door.open(self._server)
        return self

    def __exit__(self, _: type | None, error: BaseException | None, __: TracebackType | None) -> None:
        """Raises `Deposed` in the place of any error, if another node may be leading."""
        self._door.close()
        nodes = self._door.nodes()
        for node in nodes:
            node.listen()
        told = self._as_told(error)
        is_deposed = isinstance(error, Exception) and not self._signals.received and not self.roster.has_mandate()
        fails_alone = error is not None and self.roster.is_led_by_newcomer and not self.roster.has_begun
        is_interrupted = self._signals.received and (self.was_interrupted or isinstance(told, Interrupted))
        expects_others = self._is_inherited and not self.roster.has_begun
        has_heirs = self.cluster.outlasts_any_node and (expects_others or not all(node.signal for node in nodes))
        if is_deposed or fails_alone or (is_interrupted and has_heirs):
            self._resign(nodes)
        else:
            self._end_job(nodes, Ending.of(told, self.outcome))
        deadline = time.monotonic() + _FAREWELL_SECONDS
        for node in nodes:  # closing with its heartbeats unread could reset the line before it has heard
            node.wire.closed.wait(max(0, deadline - time.monotonic()))
        if is_deposed:
            raise Deposed from error

    def run_ids(self) -> list[str | None]:
        """The runs that the nodes were in before this leader came back. An elected one learns that from etcd."""
        if self.term:
            return []
        self._wait_until(lambda: len(self._door.nodes()) + 1 >= self.cluster.fewest and not self._expects_nodes())
        return [node.run_id for node in self._door.nodes()]

    def agree(self) -> None:
        """Wait for enough nodes that see the same, and give them their seats."""
        roster = self.roster
        team: list[RemoteNode] = []
        enough_at = math.inf

        def has_team() -> bool:
            nonlocal team, enough_at
            roster.release_leavers()
            team = roster.team()
            if len(team) + 1 < self.cluster.fewest:
                return False
            if roster.has_begun or len(team) + 1 == self.cluster.nodes:
                return True
            enough_at = min(enough_at, time.monotonic())
            are_set_up = all(node.has_agreed for node in self._door.nodes())
            return not self._expects_nodes() and (are_set_up or time.monotonic() > enough_at + _SET_UP_SECONDS)

        self._wait_until(has_team)
        roster.seat(team)

    def await_mandate(self) -> None:
        """A leader that reaches neither its nodes nor etcd cannot tell who is cut off, and may have been replaced."""
        deadline = time.monotonic() + self._timeout
        while not self.roster.has_mandate() and not self._signals.received:
            if time.monotonic() > deadline:
                raise Deposed
            self.roster.poll()
            time.sleep(TICK_SECONDS)

    def _resign(self, nodes: list[RemoteNode]) -> None:
        """The job goes on under another leader."""
        for node in nodes:
            if node.signal:
                node.dismiss(leaving(node))
            else:
                node.wire.send("resigned")
                node.wire.close()
        if self.term:
            self.term.end(None)

    def _end_job(self, nodes: list[RemoteNode], ending: Ending) -> None:
        for node in nodes:
            node.dismiss(ending)
        if self.term:
            self.term.end(ending)

    def _expects_nodes(self) -> bool:
        count = len(self._door.nodes()) + 1
        seconds = time.monotonic() - self._began
        if self.term and self.past.attempt:
            return count < self.past.attempt.nodes - 1 and seconds < _SURVIVORS_SECONDS
        return count < self.cluster.nodes and seconds < _LAST_CALL_SECONDS

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Only the wait for nodes to come has a deadline, since a large data set may take an hour to read."""
        lacking_since = time.monotonic()
        notice_at = lacking_since + (0 if self.roster.has_begun else FIRST_NOTICE_SECONDS)
        reading_notice_at = lacking_since + NOTICE_SECONDS
        while self.cluster.nodes > 1:
            self.roster.poll()
            if signal := self._signals.received:
                raise Interrupted(f"Stopped by {signal} while waiting for the other nodes. Any checkpoint is whole.")
            if condition():
                return
            now = time.monotonic()
            nodes = self._door.nodes()
            if len(nodes) + 1 >= self.cluster.fewest:
                lacking_since = now
                busy = ", ".join(str(node) for node in nodes if not node.has_agreed)
                if busy and now > reading_notice_at:
                    reading_notice_at = now + NOTICE_SECONDS
                    self.roster.say(f"Waiting for {busy} to read its data.")
            else:
                left = lacking_since + self._timeout - now
                self._give_up_if_late(left, nodes)
                if now >= notice_at:
                    notice_at = now + NOTICE_SECONDS
                    self.roster.say(f"Waiting for {self._missing(nodes)} to start its command, for up to {left:.0f} s.")
            time.sleep(TICK_SECONDS)

    def _give_up_if_late(self, seconds_left: float, nodes: list[RemoteNode]) -> None:
        if self.roster.refusal and not self.roster.is_under_way:
            refused_at, why = self.roster.refusal
            if time.monotonic() > refused_at + _AFTER_REFUSAL_SECONDS:
                raise ConfigError(f"The job lacks {self._missing(nodes)}. {why}")
        if seconds_left < 0:
            remedy = GO_ON if self.past.run_id else "Check --nnodes, --node-rank and --master on each node."
            raise RunError(f"Gave up on {self._missing(nodes)} after {self._timeout:g} s (--node-timeout). {remedy}")

    def _missing(self, nodes: list[RemoteNode]) -> str:
        if self.cluster.may_change:
            lack = counted(self.cluster.fewest - 1 - len(nodes), "more node")
            return f"{lack} (--nnodes {self.cluster.size})"
        numbers = sorted({*range(1, self.cluster.nodes)} - {node.number for node in nodes})
        return f"{'node' if len(numbers) == 1 else 'nodes'} {', '.join(map(str, numbers))} of {self.cluster.nodes}"

    def _as_told(self, error: BaseException | None) -> PSENetError | None:
        if isinstance(error, PSENetError | None):
            return error
        signal = self._signals.received
        return Interrupted(f"Stopped by {signal} to node 0.") if signal else RunError(f"Node 0 raised {error!r}.")
