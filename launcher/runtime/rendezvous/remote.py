"""The leader's handle on another node."""

import contextlib
import math
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from psenet.launcher.runtime.link import Cause, Failure, Request
from psenet.launcher.runtime.rendezvous.terms import TICK_SECONDS, Attempt, Ending, Identity
from psenet.launcher.runtime.store import StoreAddress
from psenet.launcher.runtime.wire import SILENCE_SECONDS, Message, Wire, decode_report

_PIECE_BYTES = 2**22


class RemoteNode:
    """During an attempt it offers what `LocalNode` does."""

    def __init__(self, wire: Wire, identity: Identity, run_id: str | None) -> None:
        self.wire = wire
        self.identity = identity
        self.host = identity.host
        #: The run that it took part in under an earlier leader, if any.
        self.run_id = run_id
        self.is_set_up = False
        #: When it turned out to see what the leader sees.
        self.agreed_at = math.inf
        #: Whether it has processes that could become its ranks at once.
        self.is_warm = False
        #: Whether it has come to a job that was training, and has yet to make a step itself.
        self.is_on_trial = False
        self.is_standing_by = False
        #: The name of the stop signal that it has had.
        self.signal: str | None = None
        #: In its latest attempt.
        self.ranks = range(0)
        self._attempt = -1
        self._reports: list[tuple[int, Any]] = []
        self._answers: dict[str, Message] = {}

    def __str__(self) -> str:
        return str(self.identity)

    @property
    def number(self) -> int:
        return self.identity.node_rank or 0

    @property
    def has_agreed(self) -> bool:
        return self.agreed_at < math.inf

    @property
    def is_seated(self) -> bool:
        """A node keeps its seat for as long as it is there."""
        return bool(self.ranks)

    @property
    def is_there(self) -> bool:
        return self.wire.is_open

    def take_number(self, number: int) -> None:
        self.identity = replace(self.identity, node_rank=number)

    def start(self, attempt: Attempt, store: StoreAddress, interface: str | None) -> None:
        self._attempt = attempt.number
        self._reports = []
        self.is_warm = False
        self.wire.send(
            "start", attempt=asdict(attempt), first_rank=self.ranks[0], store=asdict(store), interface=interface
        )

    def prepare_spares(self) -> None:
        self.wire.send("spares")

    def receive(self) -> list[tuple[int, Any]]:
        if not self.listen():
            lost = Failure(Cause.NODE_LOST, f"Node {self.number} on {self.host} is gone.")
            self._reports.append((self.ranks[0], lost))
        reports, self._reports = self._reports, []
        return reports

    def tell(self, request: Request, rank: int | None = None) -> None:
        self.wire.send("tell", request=request.name, rank=rank)

    def inspect(self, gently: bool = False) -> dict[int, str]:
        self.wire.send("inspect", gently=gently)
        deadline = time.monotonic() + SILENCE_SECONDS
        while self.listen() and "inspected" not in self._answers and time.monotonic() < deadline:
            time.sleep(TICK_SECONDS)
        answer = self.answer("inspected")
        return dict(answer["suspended"]) if answer else {}

    def end(self) -> None:
        self.wire.send("end")

    def answer(self, kind: str) -> Message | None:
        return self._answers.pop(kind, None)

    def listen(self) -> bool:
        """Take in what it has sent. False once it is gone."""
        while message := self.wire.receive():
            match message:
                case {"kind": "closed"}:
                    return False
                case {"kind": "signal", "name": name}:
                    self.signal = name
                case {"kind": "warm", "attempt": attempt}:
                    self.is_warm = attempt == self._attempt
                case {"kind": "reports", "attempt": attempt, "reports": reports}:
                    if attempt == self._attempt:
                        self._reports += [(rank, decode_report(*report)) for rank, report in reports]
                case {"kind": kind}:
                    self._answers[kind] = message
        return True

    def hand_over(self, path: Path | None) -> None:
        """The answer to `Follower.fetch`."""
        whole = False
        if path:
            with contextlib.suppress(OSError), path.open("rb") as file:
                while piece := file.read(_PIECE_BYTES):
                    self.wire.send("piece", content=piece)
                whole = True
        self.wire.send("fetched", whole=whole)

    def dismiss(self, ending: Ending) -> None:
        self.wire.send("exit", **vars(ending))
        self.wire.close()
