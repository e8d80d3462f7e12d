"""A real leader and recorder, with simulated nodes of eight ranks that report steps over real connections."""

import contextlib
import logging
import multiprocessing
import os
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from psenet.launcher.engine.display import Display, Outline
from psenet.launcher.engine.session import Limits, Session
from psenet.launcher.runs import messages
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runs.heading import Heading
from psenet.launcher.runs.position import Position
from psenet.launcher.runtime.cluster import Cluster
from psenet.launcher.runtime.link import Phase, Result
from psenet.launcher.runtime.node import Work
from psenet.launcher.runtime.placement import Placement
from psenet.launcher.runtime.rendezvous import addresses
from psenet.launcher.runtime.rendezvous.follower import Outbox
from psenet.launcher.runtime.rendezvous.leader import Leader
from psenet.launcher.runtime.rendezvous.master import Office
from psenet.launcher.runtime.rendezvous.terms import FIRST_ATTEMPT, Identity, Past
from psenet.launcher.runtime.signals import StopSignals
from psenet.launcher.runtime.store import StoreAddress
from psenet.launcher.runtime.supervisor import Supervisor, Watch
from psenet.launcher.runtime.wire import Wire

RANKS = 8
STEPS = 20
STEP_SECONDS = 1.0
_KEY = "of the benchmark"


def report(counts: list[int]) -> None:
    os.environ["PSENET_JOB_KEY"] = _KEY
    logging.disable(logging.WARNING)
    print("| Nodes | Ranks | To seat them all | The leader's processor time for each step |\n|---|---|---|---|")
    for count in counts:
        seating, step = _lead(count)
        print(f"| {count} | {count * RANKS:,} | {seating:.2f} s | {step * 1000:.0f} ms |")


def _identity(count: int) -> Identity:
    return Identity(nodes=f"{count - 1}:{count}", node_rank=None, job_id="", device="cpu", ranks=RANKS, settings={})


def _reports(ranks: range, step: int) -> list[tuple[int, Any]]:
    if step > STEPS:
        return [(rank, Result(None)) for rank in ranks]
    position = tuple(Position(step, 0, step, 1000, 0, "batch"))
    seconds = {"seconds": STEP_SECONDS, "data_seconds": 0.0, "compute_seconds": STEP_SECONDS, "wait_seconds": 0.0}
    same: dict[str, Any] = {
        "steps": 1000,
        "epochs": 1,
        "fingerprint": "",
        "is_held": True,
        "own": None,
        "digests": None,
    }
    same |= {"number": step, "position": position, "items": 4, "seconds": seconds, "save_every": 0}
    commits = [(rank, messages.Commit(rank=rank, values={"lr": 0.1, "loss": 1 / step}, **same)) for rank in ranks]
    return [*((rank, Phase(f"computing step {step}")) for rank in ranks), *commits]


def _follow(count: int, port: int, ready: Any) -> None:
    """All other nodes, in one process."""

    def next_of(wire: Wire, kind: str) -> dict[str, Any]:
        while (message := wire.receive(60) or {})["kind"] != kind:
            pass
        return message

    ready.wait()
    wires = [Wire(addresses.connect("127.0.0.1", port, 10), _KEY.encode(), leads=False) for _ in range(count - 1)]
    for wire in wires:
        wire.send("hello", identity=asdict(_identity(count)), run_id=None)
    for wire in wires:
        next_of(wire, "setup")
        wire.send("ready", facts={})
    firsts = [next_of(wire, "start")["first_rank"] for wire in wires]
    outboxes = [Outbox(wire, FIRST_ATTEMPT.number) for wire in wires]
    began = time.monotonic()
    for step in range(1, STEPS + 2):
        for outbox, first in zip(outboxes, firsts, strict=True):
            outbox.send(_reports(range(first, first + RANKS), step))
        time.sleep(max(0, began + step * STEP_SECONDS - time.monotonic()))


class _OwnRanks:
    """In the place of the leader's `LocalNode`."""

    ranks = range(RANKS)

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._step = 0

    def receive(self, seconds: float) -> list[tuple[int, Any]]:
        time.sleep(seconds)
        if self._step > STEPS or time.monotonic() < self._began + self._step * STEP_SECONDS:
            return []
        self._step += 1
        return _reports(self.ranks, self._step)

    def prepare_spares(self) -> None:
        pass


def _lead(count: int) -> tuple[float, float]:
    cluster = Cluster(nodes=count, min_nodes=count - 1)
    server = addresses.listen("127.0.0.1", 0)
    context = multiprocessing.get_context("spawn")
    ready = context.Barrier(2)
    context.Process(target=_follow, args=(count, server.getsockname()[1], ready), daemon=True).start()
    placement = Placement("cpu", count * RANKS, RANKS, 1)
    signals = StopSignals()
    with contextlib.ExitStack() as stack:
        folder = RunFolder(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        stack.enter_context(contextlib.redirect_stdout(None))
        session = stack.enter_context(Session(stack.enter_context(Display()), Limits(), placement))
        heading = Heading(lineage=["run"], config={}, dashboards=())
        session.open(folder, heading, Outline(), lambda _: messages.Start(folder=folder.path), None)
        ready.wait()
        began = time.monotonic()
        leader = stack.enter_context(Leader(Office(cluster, server), _identity(count), signals, 60, Past()))
        roster = leader.roster
        roster.share(None)
        roster.expect({})
        leader.agree()
        seating = time.monotonic() - began
        assert len(roster.ranks) == count

        session.seat(["host"] * count, roster.ranks)
        session.begin(lambda request: None)
        session.hear(messages.Open(None, False, False))
        for node in roster.others:
            node.start(FIRST_ATTEMPT, StoreAddress("", 0, True, ""), None)
        began = time.process_time()
        own_ranks: Any = _OwnRanks()
        Watch(
            Supervisor(placement=placement, signals=signals, listener=session), Work(print), own_ranks, roster
        ).watch()
        assert session.recorder
        assert session.recorder.status.step == STEPS
        return seating, (time.process_time() - began) / STEPS
