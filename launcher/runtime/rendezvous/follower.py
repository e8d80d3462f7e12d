"""Does as the leader says, for as long as that is there."""

import logging
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, Protocol

from psenet.errors import PSENetError
from psenet.launcher.runtime.cluster import Cluster
from psenet.launcher.runtime.link import DONATE_SECONDS, HOLD_SECONDS, Obeyed, Phase, Request
from psenet.launcher.runtime.node import LocalNode, Work
from psenet.launcher.runtime.placement import Placement, Resources
from psenet.launcher.runtime.rendezvous.addresses import interface_of, is_loopback
from psenet.launcher.runtime.rendezvous.terms import (
    FIRST_ATTEMPT,
    TICK_SECONDS,
    Attempt,
    Ending,
    Facts,
    Identity,
    Past,
    Witness,
)
from psenet.launcher.runtime.signals import StopSignals
from psenet.launcher.runtime.starter import Starter
from psenet.launcher.runtime.store import LOOPBACK, StoreAddress
from psenet.launcher.runtime.wire import SILENCE_SECONDS, Message, Wire, encode_report

_log = logging.getLogger(__name__)

#: A rank enters several phases in each step. The leader hears of the latest, with other reports or after this long.
_PHASE_SECONDS = 0.25


class Part(Protocol):
    """What a command does on a node that follows."""

    def introduce(self, before: Resources | None) -> tuple[Identity, Placement]:
        """Who this node is, and what it will train on. `before` is what the run has trained on."""

    def set_up(self, follower: "Follower", setup: Any, number: int) -> Facts:
        """Takes the leader's setup, and returns what this node sees."""

    def check_reach(self, location: str) -> None:
        """Raises unless this node could lead a run that is saved there."""

    def work(self, attempt: Attempt) -> Work: ...


class Follower:
    def __init__(
        self,
        wire: Wire,
        cluster: Cluster,
        part: Part,
        signals: StopSignals,
        past: Past,
        starter: Starter,
        witness: Witness,
    ) -> None:
        self._wire = wire
        self._cluster = cluster
        self._part = part
        self._signals = signals
        self._past = past
        self._starter = starter
        self._witness = witness
        self._leaders_host = wire.peer_address
        self._node: LocalNode | None = None
        self._outbox = Outbox(wire)
        self._run_id: str | None = None
        self._has_signalled = False
        self._is_warming = False
        #: What came during a `fetch`.
        self._unheeded: list[Message] = []

    def follow(self) -> Ending | None:
        """None if the leader has gone, and the job has not ended."""
        self._signals.defer()
        try:
            while (message := self._next_message())["kind"] not in ("exit", "resigned", "closed"):
                self._obey(message)
            if message["kind"] == "exit":
                return Ending(message["error"], message["outcome"])
            news = f"Node 0 on {self._leaders_host} {'is gone' if message['kind'] == 'closed' else 'leads no longer'}."
            _log.warning(news)
            self._past.loss = news if message["kind"] == "closed" else None
            self._past.lost_at = time.time() - (time.monotonic() - self._wire.heard_at)
            self._rescue()
            return None
        finally:
            self._end_ranks()
            self._wire.close()

    def fetch(self, name: str) -> bytes | None:
        """While setting up: a file of the leader's, if it offers one by that name."""
        self._wire.send("fetch", name=name)
        pieces = []
        while True:
            match message := self._wire.receive(SILENCE_SECONDS) or {}:
                case {"kind": "piece", "content": content}:
                    pieces.append(content)
                case {"kind": "fetched", "whole": whole}:
                    return b"".join(pieces) if whole else None
                case {"kind": kind}:
                    self._unheeded.append(message)
                    if kind in ("exit", "resigned", "closed"):
                        return None

    def _next_message(self) -> Message:
        while True:
            if self._signals.received and not self._has_signalled:
                self._has_signalled = True
                self._wire.send("signal", name=self._signals.received)
            if self._is_warming and self._starter.is_warm:
                self._is_warming = False
                self._wire.send("warm", attempt=self._outbox.attempt)
            if self._unheeded:
                return self._unheeded.pop(0)
            if message := self._wire.receive(0 if self._node else TICK_SECONDS):
                return message
            if self._node:
                self._outbox.send(self._hear_ranks(self._node))

    def _obey(self, message: Message) -> None:
        match message:
            case {"kind": "welcome", "stored": stored, "host": host}:
                self._leaders_host = host
                identity, self.placement = self._part.introduce(stored and Resources(**stored))
                self._wire.send("hello", identity=asdict(identity), run_id=self._past.run_id)
            case {"kind": "run", "run_id": run_id, "location": location}:
                self._run_id = run_id
                if self._node:
                    self._past.run_id = run_id
                if location is not None:
                    self._answering_errors(lambda: self._part.check_reach(location))
            case {"kind": "setup", "setup": setup, "number": number}:
                self._answering_errors(lambda: self._wire.send("ready", facts=self._part.set_up(self, setup, number)))
            case {"kind": "say", "text": text}:
                _log.warning(text)
            case {"kind": "spares"}:
                self._answering_errors(self._prepare_spares)
            case {"kind": "start"}:
                self._start(message)
            case {"kind": "brief", "briefing": briefing}:
                self._witness.brief(briefing)
            case {"kind": "tell", "request": request, "rank": rank} if self._node:
                self._node.tell(Request[request], rank)
                if Request[request] is Request.STOP and not self._cluster.outlasts_any_node:
                    self._signals.note("a signal to another node")  # so it knows why, if the leader is killed next
            case {"kind": "inspect", "gently": gently}:
                self._wire.send("inspected", suspended=self._node.inspect(gently) if self._node else {})
            case {"kind": "end"}:
                self._end_ranks()

    def _answering_errors(self, action: Callable[[], None]) -> None:
        try:
            action()
        except PSENetError as error:
            self._wire.send("unfit", error=Ending.of(error).error)

    def _prepare_spares(self) -> None:
        if self._node:
            self._node.prepare_spares()
        else:
            self._starter.prepare_spares(self.placement, self._part.work(FIRST_ATTEMPT).runs_main)
        self._is_warming = True

    def _start(self, message: Message) -> None:
        attempt = Attempt(**message["attempt"])
        self._past.attempt = attempt
        self._past.loss = None
        self._past.run_id = self._run_id or self._past.run_id
        self._outbox = Outbox(self._wire, attempt.number)
        self._is_warming = False
        self._witness.begin(attempt.ranks)
        placement = replace(self.placement, ranks=attempt.ranks, nodes=attempt.nodes)
        self._node = LocalNode(self._part.work(attempt), placement, message["first_rank"], self._starter)
        _log.info("Starting this node's ranks. Node 0 shows the progress.")
        # On the leader's machine the line may be loopback, where the ranks of other machines cannot come.
        own_address = self._wire.own_address
        interface = message["interface"] if is_loopback(own_address) else interface_of([own_address])
        host = LOOPBACK if message["store"]["private"] else self._wire.peer_address
        self._node.start(StoreAddress(**message["store"] | {"host": host}), interface)

    def _hear_ranks(self, node: LocalNode) -> list[tuple[int, Any]]:
        reports = node.receive(TICK_SECONDS)
        for rank, report in reports:
            if rank == node.ranks[0]:
                self._witness.hear(report)
        return reports

    def _rescue(self) -> None:
        """The witness gets the states that the node's first rank holds."""
        node = self._node
        if not (node and self._witness.is_briefed and node.is_alive(node.ranks[0])):
            return
        for request, seconds in ((Request.HOLD, HOLD_SECONDS), (Request.DONATE, DONATE_SECONDS)):
            node.tell(request, node.ranks[0])
            deadline = time.monotonic() + seconds
            while (node.ranks[0], Obeyed) not in [(rank, type(report)) for rank, report in self._hear_ranks(node)]:
                if time.monotonic() > deadline or not node.is_alive(node.ranks[0]):
                    return

    def _end_ranks(self) -> None:
        if self._node:
            self._node.end()
            self._node = None


class Outbox:
    """Passes the ranks' reports on in few messages, since one leader hears all nodes."""

    def __init__(self, wire: Wire, attempt: int = -1) -> None:
        self.attempt = attempt
        self._wire = wire
        self._phases: dict[int, Phase] = {}
        self._sent_at = 0.0

    def send(self, reports: list[tuple[int, Any]]) -> None:
        self._phases |= {rank: report for rank, report in reports if isinstance(report, Phase)}
        urgent = [(rank, report) for rank, report in reports if not isinstance(report, Phase)]
        if urgent or (self._phases and time.monotonic() > self._sent_at + _PHASE_SECONDS):
            encoded = [(rank, encode_report(report)) for rank, report in (*self._phases.items(), *urgent)]
            self._wire.send("reports", attempt=self.attempt, reports=encoded)
            self._phases = {}
            self._sent_at = time.monotonic()
