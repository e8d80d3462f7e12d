"""Decides which nodes take part in each attempt. With one node there are no others, and no port is open."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any

from psenet.errors import ConfigError, DataError, Interrupted, PSENetError, RunError
from psenet.launcher.runtime.accelerators import Resources
from psenet.launcher.runtime.rendezvous.door import Door
from psenet.launcher.runtime.rendezvous.master import Office
from psenet.launcher.runtime.rendezvous.remote import RemoteNode
from psenet.launcher.runtime.rendezvous.terms import (
    FIRST_NOTICE_SECONDS,
    GO_ON,
    NOTICE_SECONDS,
    TICK_SECONDS,
    Ending,
    Facts,
    Identity,
    Past,
)
from psenet.launcher.runtime.signals import StopSignals
from psenet.launcher.runtime.wire import Message, error_class
from psenet.system.logs import counted

_log = logging.getLogger(__name__)

#: At the start, a node that is refused was probably meant for the empty seat. So the wait for another is short.
_AFTER_REFUSAL_SECONDS = 15
#: Before its first attempt, a leader that has enough nodes waits this long for more to come, and then to get ready.
_LAST_CALL_SECONDS = 2
_SET_UP_SECONDS = 5
#: The survivors of a leader are looking for the next already.
_SURVIVORS_SECONDS = 0.5
#: Nodes change once all have spares, or have had this long for that.
_WARMING_SECONDS = 30
#: So many nodes of an attempt keep what they would need to go on in the place of an elected leader.
_DEPUTIES = 2


class Deposed(Exception):
    """This node leads no longer, and the job goes on."""


class Leader:
    def __init__(
        self,
        office: Office,
        identity: Identity,
        signals: StopSignals,
        timeout: float,
        past: Past | None = None,
        stored: Resources | None = None,
    ) -> None:
        self.cluster = office.cluster
        self.term = office.term
        self.identity = replace(identity, node_rank=0)
        self.past = past or Past()
        #: The other nodes of the present attempt.
        self.others: list[RemoteNode] = []
        #: The files that other nodes may fetch while they set up, by name.
        self.offered: Mapping[str, Path] = {}
        #: Set this before the end, for the other nodes to return. It is made of plain values.
        self.outcome: Any = None
        #: Whether a signal has stopped the run.
        self.was_interrupted = False
        self._server = office.server
        self._signals = signals
        self._timeout = timeout
        self._door = Door(self.cluster, self.identity, stored, self._refuse_at_the_door)
        self._is_new_to_the_job = office.is_inherited and not self.past.run_id
        self._began = time.monotonic()
        self._has_begun = False
        self._has_trained = False
        self._refusals: list[tuple[float, str]] = []
        self._misfit: str | None = None
        self._standing_by: set[RemoteNode] = set()
        self._setup: Any = None
        self._run: dict[str, Any] | None = None
        self._facts: Facts | None = None
        self._check_ranks: Callable[[int], None] = lambda ranks: None

    def __enter__(self) -> "Leader":
        if self._server:
            self._door.open(self._server)
        return self

    def __exit__(self, _: type | None, error: BaseException | None, __: TracebackType | None) -> None:
        self._door.close()
        nodes = self._door.nodes()
        for node in nodes:
            node.listen()
        is_deposed = isinstance(error, Exception) and not self._signals.received and not self._has_mandate()
        ending = Ending.of(self._as_told(error), self.outcome)
        staying = [node for node in nodes if not node.signal] if is_deposed or self._hands_over(error) else []
        for node in nodes:
            if node in staying:
                node.wire.send("resigned")
                node.wire.close()
            else:
                node.dismiss(Ending.of(_leaving(node)) if is_deposed else ending)
        if self.term:
            self.term.end(None if staying or is_deposed or self._fails_alone(error) else ending)
        deadline = time.monotonic() + 2
        for node in nodes:  # closing with its heartbeats unread could reset the line before it has heard
            node.wire.closed.wait(max(0, deadline - time.monotonic()))
        if is_deposed:
            raise Deposed from error

    @property
    def ranks(self) -> list[int]:
        """Of each node in the present attempt."""
        return [self.identity.ranks, *(node.identity.ranks for node in self.others)]

    def say(self, text: str) -> None:
        """Show a message on every node."""
        _log.warning(text)
        for node in self._door.nodes():
            node.wire.send("say", text=text)

    def run_ids(self) -> list[str | None]:
        """The runs that the nodes were in under an earlier leader. A named one must wait for them to learn that."""
        if self.term:
            return [self.past.run_id]
        self._wait_until(lambda: len(self._door.nodes()) + 1 >= self.cluster.fewest and not self._expects_nodes())
        return [node.run_id for node in self._door.nodes()]

    def name_run(self, run_id: str, place: Any = None) -> None:
        """`place` is where the run is saved, for nodes that may have to lead it."""
        self._run = {"run_id": run_id, "place": place if self.term else None}
        self.past.run_id = run_id
        if not self.cluster.may_change:
            self._door.run_id = run_id
        for node in self._door.nodes():
            node.wire.send("run", **self._run)

    def share(self, setup: Any) -> None:
        """What the other nodes need in order to look at their data, now and whenever one comes."""
        self._setup = {"setup": setup}
        self.poll()

    def expect(self, facts: Facts, check_ranks: Callable[[int], None] = lambda ranks: None) -> None:
        """What each node must see. `check_ranks` raises if the job has no work for so many."""
        self._facts = facts
        self._check_ranks = check_ranks

    def agree(self) -> None:
        """Wait for enough nodes that see the same, and make them the `others`."""
        enough_at = math.inf

        def has_team() -> bool:
            nonlocal enough_at
            for node in self.others:
                if node.signal and self.cluster.is_elastic and node.is_there:
                    self._let_go(node)
            if len(self._team()) + 1 < self.cluster.fewest:
                return False
            enough_at = min(enough_at, time.monotonic())
            is_setting_up = not all(node.has_agreed for node in self._door.nodes())
            is_early = self._expects_nodes() or (is_setting_up and time.monotonic() < enough_at + _SET_UP_SECONDS)
            return self._has_begun or not is_early

        self._wait_until(has_team)
        team = self._team()
        for node in team:
            if self._has_begun and node not in self.others:
                self.say(f"Node {node.number} on {node.host} {'joins' if self.cluster.is_elastic else 'is back'}.")
        self.others = team
        self._has_begun = True
        first = self.identity.ranks
        for node in team:
            node.ranks = range(first, first + node.identity.ranks)
            first = node.ranks.stop

    def poll(self) -> None:
        """See to the nodes that are on their way in or out. It never waits."""
        if self.term and self.term.is_lost:
            raise Deposed
        if self._misfit:
            raise ConfigError(self._misfit)
        for node in self._door.nodes():
            node.listen()
            if node.signal and not self.cluster.is_elastic:
                self._signals.note(f"{node.signal} to {node}")
            elif node.signal and node not in self.others:
                self._let_go(node)
            if self._setup and not node.is_set_up:
                node.is_set_up = True
                if self._run:
                    node.wire.send("run", **self._run)
                node.wire.send("setup", number=node.number, **self._setup)
            if self._facts is not None:
                if request := node.answer("fetch"):
                    node.hand_over(self.offered.get(request["name"]))
                if answer := node.answer("ready"):
                    self._judge(node, answer, self._facts)

    def leavers(self) -> list[RemoteNode]:
        """Those of the `others` that want to go, while the job goes on."""
        return [node for node in self.others if node.signal] if self.cluster.is_elastic else []

    def can_grow(self, is_warm: bool) -> bool:
        """Whether an attempt with more nodes could start at once. `is_warm` says that this node has its spares."""
        joining = [node for node in self._team() if node not in self.others]
        if not joining:
            return False
        is_overdue = time.monotonic() > min(node.agreed_at for node in joining) + _WARMING_SECONDS
        return is_overdue or (is_warm and all(node.is_warm for node in self.others))

    def brief(self, briefing: Any) -> None:
        """Tell the deputies what they need in order to save their ranks' states without this node."""
        for node in self.others[:_DEPUTIES] if self.term else ():
            node.wire.send("brief", briefing=briefing)

    def note_progress(self) -> None:
        self._has_trained = True
        for node in self.others:
            node.is_on_trial = False

    def refuse(self, node: RemoteNode, error: PSENetError) -> None:
        """Send one node away. Only a job that has yet to train gives up on its seat."""
        node.dismiss(Ending.of(error))
        self._refusals.append((time.monotonic(), str(error)))
        self.say(str(error))

    def await_mandate(self) -> None:
        """A leader that reaches neither its nodes nor etcd cannot tell who is cut off, and may have been replaced."""
        deadline = time.monotonic() + self._timeout
        while not self._has_mandate() and not self._signals.received:
            if time.monotonic() > deadline:
                raise Deposed
            self.poll()
            time.sleep(TICK_SECONDS)

    def _team(self) -> list[RemoteNode]:
        """The nodes for an attempt that starts now: those that have their seats, and any others that fit."""
        agreed = [node for node in self._door.nodes() if node.has_agreed]
        team = [node for node in agreed if node in self.others]
        for node in sorted(set(agreed) - set(team), key=lambda node: (not node.run_id, node.agreed_at)):
            is_ready = node.is_warm or not self._has_begun or time.monotonic() > node.agreed_at + _WARMING_SECONDS
            if len(team) + 1 >= self.cluster.nodes:
                self._stand_by(node)
            elif (is_ready or len(team) + 1 < self.cluster.fewest) and self._fits(node, team):
                team.append(node)
        return sorted(team, key=lambda node: node.number)

    def _fits(self, node: RemoteNode, team: list[RemoteNode]) -> bool:
        try:
            self._check_ranks(self.identity.ranks + sum(member.identity.ranks for member in (node, *team)))
        except ConfigError as error:
            if all(member.wire.heard_at > node.agreed_at for member in team):  # else it may replace a silent one
                self._turn_down(node, ConfigError(f"With {node}: {error}"))
            return False
        return True

    def _stand_by(self, node: RemoteNode) -> None:
        if node not in self._standing_by:
            self._standing_by.add(node)
            text = f"The job has all of its {self.cluster.nodes} nodes (--nnodes). Standing by until one goes."
            node.wire.send("say", text=text)

    def _let_go(self, node: RemoteNode) -> None:
        node.dismiss(Ending.of(_leaving(node)))
        self.say(f"Node {node.number} on {node.host} got {node.signal}, and has left.")

    def _judge(self, node: RemoteNode, answer: Message, facts: Facts) -> None:
        if answer["error"]:
            self._turn_down(node, error_class(answer["error"][0])(f"On {node}: {answer['error'][1]}"))
        elif names := [name for name in facts if facts[name] != answer["facts"].get(name, facts[name])]:
            text = f"The nodes see different data: {node} differs from {self.identity} in its {' and '.join(names)}."
            self._turn_down(node, DataError(f"{text} Give each node the same copy."))
        else:
            node.agreed_at = time.monotonic()
            node.is_on_trial = self._is_under_way and not node.run_id
            if self._has_begun:
                node.prepare_spares()

    def _turn_down(self, node: RemoteNode, error: PSENetError) -> None:
        """A job that is starting, and needs every node, ends at once."""
        needs_all = not self._is_under_way and not self.cluster.is_elastic
        if needs_all or self._yields_to(node):
            raise error
        self.refuse(node, error)

    def _refuse_at_the_door(self, node: RemoteNode, text: str) -> None:
        if self._yields_to(node):
            self._misfit = f"This node differs from those of the running job. {text}"
            node.wire.close()
        else:
            self.refuse(node, ConfigError(text))

    def _yields_to(self, node: RemoteNode) -> bool:
        """A newcomer may win an election. It then has no say against the nodes that were training."""
        return self._is_new_to_the_job and not self._has_begun and bool(node.run_id)

    @property
    def _is_under_way(self) -> bool:
        return self._has_trained or bool(self.term and self.past.attempt and not self._has_begun)

    def _expects_nodes(self) -> bool:
        before = self.past.attempt if self.term else None
        expected, seconds = (
            (before.nodes - 1, _SURVIVORS_SECONDS) if before else (self.cluster.nodes, _LAST_CALL_SECONDS)
        )
        return len(self._door.nodes()) + 1 < expected and time.monotonic() < self._began + seconds

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Only the wait for nodes to come has a deadline, since a large data set may take an hour to read."""
        lacking_since = time.monotonic()
        notice_at = lacking_since + (0 if self._has_begun else FIRST_NOTICE_SECONDS)
        reading_notice_at = lacking_since + NOTICE_SECONDS
        while True:
            self.poll()
            if signal := self._signals.received:
                if self.cluster.nodes == 1:
                    return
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
                    self.say(f"Waiting for {busy} to read its data.")
            else:
                left = lacking_since + self._timeout - now
                self._give_up_if_late(left, nodes)
                if now >= notice_at:
                    notice_at = now + NOTICE_SECONDS
                    self.say(f"Waiting for {self._missing(nodes)} to start its command, for up to {left:.0f} s.")
            time.sleep(TICK_SECONDS)

    def _give_up_if_late(self, seconds_left: float, nodes: list[RemoteNode]) -> None:
        if self._refusals and not self._is_under_way:
            refused_at, why = self._refusals[-1]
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

    def _has_mandate(self) -> bool:
        return self.term is None or self.term.is_confirmed()

    def _hands_over(self, error: BaseException | None) -> bool:
        """Whether the job goes on under another leader."""
        is_interrupted = self.was_interrupted or isinstance(self._as_told(error), Interrupted)
        is_leaving = is_interrupted and bool(self._signals.received) and self.cluster.outlasts_any_node
        return is_leaving or self._fails_alone(error)

    def _fails_alone(self, error: BaseException | None) -> bool:
        return error is not None and self._is_new_to_the_job and not self._has_begun

    def _as_told(self, error: BaseException | None) -> PSENetError | None:
        if isinstance(error, PSENetError | None):
            return error
        signal = self._signals.received
        return Interrupted(f"Stopped by {signal} to node 0.") if signal else RunError(f"Node 0 raised {error!r}.")


def _leaving(node: RemoteNode) -> Interrupted:
    return Interrupted(f"Stopped by {node.signal}. The job goes on without this node, which may join it again.")
