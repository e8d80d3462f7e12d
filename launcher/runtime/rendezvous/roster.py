"""The nodes that have come to a leader: whether each sees the same as it does, and which of them have a seat."""

import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from psenet.errors import ConfigError, DataError, Interrupted, PSENetError
from psenet.launcher.runtime.placement import Resources
from psenet.launcher.runtime.rendezvous.door import Door
from psenet.launcher.runtime.rendezvous.master import Office
from psenet.launcher.runtime.rendezvous.remote import RemoteNode
from psenet.launcher.runtime.rendezvous.terms import Deposed, Ending, Facts, Identity, Past
from psenet.launcher.runtime.signals import StopSignals
from psenet.launcher.runtime.wire import error_class

_log = logging.getLogger(__name__)

#: Nodes change once all have spares, or have had this long for that.
_WARMING_SECONDS = 30
#: So many nodes of an attempt keep what they would need to go on in the place of an elected leader.
_DEPUTIES = 2


class Roster:
    """Nothing here waits, so it can be called beside an attempt."""

    def __init__(
        self, office: Office, identity: Identity, signals: StopSignals, past: Past, stored: Resources | None
    ) -> None:
        self.cluster = office.cluster
        self.identity = identity
        self.door = Door(self.cluster, identity, stored, self._refuse_at_the_door)
        #: The other nodes of the present attempt.
        self.others: list[RemoteNode] = []
        #: The files that other nodes may fetch while they set up, by name.
        self.offered: Mapping[str, Path] = {}
        #: Whether this leader has given out seats, and whether the job has made a step, under it or an earlier one.
        self.has_begun = False
        self.is_under_way = bool(office.term and past.attempt)
        #: Whether this node has won the election of a job that it had no part in.
        self.is_led_by_newcomer = office.is_inherited and not past.attempt
        #: When the last node was refused, and why.
        self.refusal: tuple[float, str] | None = None
        self._term = office.term
        self._signals = signals
        self._past = past
        self._misfit: str | None = None
        self._setup: dict[str, Any] | None = None
        self._run: dict[str, Any] | None = None
        self._facts: Facts | None = None
        self._check_ranks: Callable[[int], None] = lambda ranks: None

    @property
    def ranks(self) -> list[int]:
        """Of each node in the present attempt."""
        return [self.identity.ranks, *(node.identity.ranks for node in self.others)]

    def say(self, text: str) -> None:
        """Show a message on every node."""
        _log.warning(text)
        for node in self.door.nodes():
            node.wire.send("say", text=text)

    def share(self, setup: Any) -> None:
        """What the other nodes need in order to look at their data, now and whenever one comes."""
        self._setup = {"setup": setup}
        self.poll()

    def expect(self, facts: Facts, check_ranks: Callable[[int], None] = lambda ranks: None) -> None:
        """What each node must see. `check_ranks` raises if the job has no work for so many."""
        self._facts = facts
        self._check_ranks = check_ranks

    def name_run(self, run_id: str, location: str) -> None:
        """With etcd, each node must reach the `location` where the run is saved."""
        self._run = {"run_id": run_id, "location": location if self._term else None}
        self._past.run_id = run_id
        if not self.cluster.may_change:
            self.door.run_id = run_id
        for node in self.door.nodes():
            node.wire.send("run", **self._run)

    def brief(self, briefing: Any) -> None:
        """Tell the deputies what they need in order to save their ranks' states without this node."""
        for node in self.others[:_DEPUTIES] if self._term else ():
            node.wire.send("brief", briefing=briefing)

    def poll(self) -> None:
        """See to the nodes that are on their way in or out."""
        if self._term and self._term.is_lost:
            raise Deposed
        if self._misfit:
            raise ConfigError(self._misfit)
        for node in self.door.nodes():
            node.listen()
            if node.signal and self.cluster.may_change and not node.is_seated:
                self._let_go(node)
            elif node.signal and not self.cluster.is_elastic:
                self._signals.note(f"{node.signal} to {node}")
            if self._setup and not node.is_set_up:
                node.is_set_up = True
                if self._run:
                    node.wire.send("run", **self._run)
                node.wire.send("setup", number=node.number, **self._setup)
            if self._facts is not None:
                if request := node.answer("fetch"):
                    node.hand_over(self.offered.get(request["name"]))
                if answer := node.answer("unfit"):
                    kind, text = answer["error"]
                    self._turn_down(node, error_class(kind)(f"On {node}: {text}"))
                elif answer := node.answer("ready"):
                    self._judge(node, answer["facts"], self._facts)

    def team(self) -> list[RemoteNode]:
        """The nodes for an attempt that starts now: those that have their seats, and any others that fit."""
        agreed = [node for node in self.door.nodes() if node.has_agreed]
        team = [node for node in agreed if node.is_seated]
        waiting = [node for node in agreed if not node.is_seated]
        for node in sorted(waiting, key=lambda node: (not node.run_id, node.agreed_at)):
            is_ready = node.is_warm or not self.has_begun or _is_overdue(node)
            if len(team) + 1 >= self.cluster.nodes:
                self._stand_by(node)
            elif (is_ready or len(team) + 1 < self.cluster.fewest) and self._fits(node, team):
                team.append(node)
        return sorted(team, key=lambda node: node.number)

    def seat(self, team: list[RemoteNode]) -> None:
        """Make them the `others`, and number their ranks."""
        first = self.identity.ranks
        for node in team:
            if self.has_begun and not node.is_seated:
                self.say(f"Node {node.number} on {node.host} {'joins' if self.cluster.may_change else 'is back'}.")
            node.ranks = range(first, first + node.identity.ranks)
            first = node.ranks.stop
        for node in () if self.has_begun else self.door.nodes():
            if node.has_agreed and not node.is_seated:
                node.prepare_spares()
        self.others = team
        self.has_begun = True

    def can_grow(self, is_warm: bool) -> bool:
        """Whether an attempt with more nodes could start at once. `is_warm` says that this node has its spares."""
        joining = [node for node in self.team() if not node.is_seated]
        are_warm = is_warm and all(node.is_warm for node in self.others)
        return any(are_warm or _is_overdue(node) for node in joining) and self.has_mandate()

    def has_mandate(self) -> bool:
        return self._term is None or self._term.is_confirmed()

    def leavers(self) -> list[RemoteNode]:
        """Those of the `others` that want to go, while the job goes on."""
        return [node for node in self.others if node.signal] if self.cluster.is_elastic else []

    def release_leavers(self) -> None:
        """Between two attempts."""
        for node in self.leavers():
            if node.is_there:
                self._let_go(node)

    def note_progress(self) -> None:
        self.is_under_way = True
        for node in self.others:
            node.is_on_trial = False

    def refuse(self, node: RemoteNode, error: PSENetError) -> None:
        node.dismiss(Ending.of(error))
        self.refusal = time.monotonic(), str(error)
        self.say(str(error))

    def _fits(self, node: RemoteNode, team: list[RemoteNode]) -> bool:
        try:
            self._check_ranks(self.identity.ranks + sum(member.identity.ranks for member in (node, *team)))
        except ConfigError as error:
            if all(member.wire.heard_at > node.agreed_at for member in team):  # else it may replace a silent one
                self._turn_down(node, ConfigError(f"With {node}: {error}"))
            return False
        return True

    def _stand_by(self, node: RemoteNode) -> None:
        if not node.is_standing_by:
            node.is_standing_by = True
            text = f"The job has all of its {self.cluster.nodes} nodes (--nnodes). Standing by until one goes."
            node.wire.send("say", text=text)

    def _let_go(self, node: RemoteNode) -> None:
        node.dismiss(leaving(node))
        self.say(f"Node {node.number} on {node.host} got {node.signal}, and has left.")

    def _judge(self, node: RemoteNode, theirs: Facts, ours: Facts) -> None:
        if names := [name for name in ours if ours[name] != theirs.get(name, ours[name])]:
            text = f"The nodes see different data: {node} differs from {self.identity} in its {' and '.join(names)}."
            self._turn_down(node, DataError(f"{text} Give each node the same copy."))
        else:
            node.agreed_at = time.monotonic()
            node.is_on_trial = self.is_under_way and not node.run_id
            if self.has_begun:
                node.prepare_spares()

    def _turn_down(self, node: RemoteNode, error: PSENetError) -> None:
        """A job that is starting, and needs every node, ends at once."""
        needs_all = not self.is_under_way and not self.cluster.is_elastic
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
        """A newcomer that leads has no say against the nodes that were training."""
        return self.is_led_by_newcomer and not self.has_begun and bool(node.run_id)


def leaving(node: RemoteNode) -> Ending:
    return Ending.of(
        Interrupted(f"Stopped by {node.signal}. The job goes on without this node, which may join it again.")
    )


def _is_overdue(node: RemoteNode) -> bool:
    return time.monotonic() > node.agreed_at + _WARMING_SECONDS
