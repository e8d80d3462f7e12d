"""The process that a user starts. It never trains: it finds the other nodes, and leads them or follows."""

import abc
import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from psenet.errors import ConfigError, Interrupted, RunError
from psenet.launcher.attempts import Attempts, stall_timeout
from psenet.launcher.engine.display import Display
from psenet.launcher.engine.session import Limits, Session
from psenet.launcher.runs.checkpoint import json_digest
from psenet.launcher.runs.deputy import Deputy
from psenet.launcher.runs.destination import Destination
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runs.inputs import as_stored
from psenet.launcher.runs.stores import Store
from psenet.launcher.runtime.cluster import Cluster
from psenet.launcher.runtime.environment import import_paddle
from psenet.launcher.runtime.launchers import launched_by_paddle
from psenet.launcher.runtime.node import Work
from psenet.launcher.runtime.placement import Placement, Resources, check_ranks, describe_change, place_as_before
from psenet.launcher.runtime.rendezvous.follower import Follower
from psenet.launcher.runtime.rendezvous.leader import Leader
from psenet.launcher.runtime.rendezvous.master import ElectedMaster, Master, Office
from psenet.launcher.runtime.rendezvous.terms import Attempt, Deposed, Ending, Facts, Identity, Past
from psenet.launcher.runtime.signals import StopSignals
from psenet.launcher.runtime.starter import Starter
from psenet.launcher.runtime.supervisor import Supervisor
from psenet.launcher.runtime.wire import Wire
from psenet.launcher.verify import verify
from psenet.system import files, processes
from psenet.system.logs import messages_to

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """How a command has ended well. Every node gets node 0's."""

    step: int
    #: The option or the signal that stopped the run before its end, if any.
    stopped_by: str | None
    #: The last line to show.
    summary: str
    #: The last evaluation of each split.
    metrics: dict[str, dict[str, Any]]


class Program(abc.ABC):
    """What a command trains, on the node that leads and on one that follows. A node may be each in turn."""

    def __init__(self, parent: "Parent", destination: Destination, settings: dict[str, Any]) -> None:
        """`settings` must be the same on all nodes."""
        self.parent = parent
        self.destination = destination
        self._settings = settings
        self._reaches_run = False

    @property
    def digest(self) -> str:
        """By which the same command is known, on any node."""
        return json_digest(as_stored(self._settings))

    @abc.abstractmethod
    def lead(self, leader: Leader, placement: Placement) -> Outcome: ...

    @abc.abstractmethod
    def set_up(self, follower: Follower, setup: Any, number: int) -> Facts: ...

    @abc.abstractmethod
    def work(self, attempt: Attempt) -> Work:
        """That of this node's ranks, once it leads or is set up."""

    def introduce(self, before: Resources | None) -> tuple[Identity, Placement]:
        parent = self.parent
        placement = place_as_before(parent.device, parent.nprocs, parent.cluster, before)
        if before and not parent.cluster.may_change and (change := describe_change(before, placement)):
            _log.warning(change)
        return Identity.of(parent.cluster, placement, self._settings), placement

    def check_reach(self, location: str) -> None:
        """`location` is the run's, as the leader has it."""
        etcd = self.parent.cluster.etcd
        if self._reaches_run or not etcd:
            return
        store = self.store_for(location)
        store.reach(is_known=False)
        if not store.is_held_for(etcd.job):
            raise ConfigError(
                f"{store.location} is not the run that node 0 saves in {location}. With etcd any node may have to "
                "lead, so give all the same --checkpoint: an s3:// address, or a folder that they share."
            )
        self._reaches_run = True

    def make_log_folder(self) -> Path:
        logs = self.destination.folder.logs
        files.retrying(logs, lambda: logs.mkdir(parents=True, exist_ok=True))
        return logs.absolute()

    def store_for(self, location: str) -> Store:
        """Where this node would save that run."""
        return self.destination.store


@dataclass(frozen=True)
class Parent:
    cluster: Cluster
    limits: Limits
    signals: StopSignals
    display: Display
    device: str
    nprocs: int | None
    #: These last from one leader to the next.
    past: Past = field(default_factory=Past)
    deputy: Deputy = field(default_factory=Deputy)
    starter: Starter = field(default_factory=Starter)

    @staticmethod
    @contextlib.contextmanager
    def started(cluster: Cluster, limits: Limits, device: str, nprocs: int | None) -> Iterator["Parent"]:
        check_ranks(nprocs)
        if limits.debug and (cluster.nodes > 1 or cluster.etcd or (nprocs or 1) > 1):
            raise ConfigError("--debug runs one rank in this process. Leave out --nprocs and --nnodes.")
        if launched_by_paddle():  # the launcher's own death would leave this process running
            processes.signal_on_parent_death("SIGKILL")
        with StopSignals() as signals, Display(animates=not limits.debug) as display, messages_to(display.say):
            try:
                yield Parent(cluster, limits, signals, display, device, 1 if limits.debug else nprocs)
            except RunError as error:
                display.record(str(error))
                raise

    def take_part(self, program: Program) -> Outcome:
        seeker = self.cluster, self.signals, self._node_timeout, self.past
        master = ElectedMaster(*seeker, self.deputy, program.digest) if self.cluster.etcd else Master(*seeker)
        if self.cluster.nodes > 1:
            import_paddle()  # which would hold up the heartbeats
        with contextlib.closing(self.starter):
            while True:
                found = master.find()
                if isinstance(found, Office):
                    outcome = self._lead(program, found)
                else:
                    ending = self._follow(program, found) if isinstance(found, Wire) else found
                    outcome = Outcome(**ending.result()) if ending else None
                if outcome:
                    return outcome

    @contextlib.contextmanager
    def claimed(self, destination: Destination, leader: Leader, run_ids: Sequence[str | None]) -> Iterator[Destination]:
        with destination.claimed(leader.cluster, run_ids, leader.term) as claimed:
            if leader.term and destination.overwrite and not claimed.overwrite and not self.past.attempt:
                _log.warning("This job has begun that run, so it goes on. To overwrite it, give the job another name.")
            if claimed.in_place:
                self.deputy.hand_down(claimed.folder)
            yield claimed

    def run(self, program: Program, session: Session, leader: Leader, supervisor: Supervisor, samples: int = 0) -> Any:
        """Returns rank 0's result. `samples` is as for `Attempts`."""
        supervisor = replace(supervisor, starter=self.starter)
        return Attempts(leader, session, supervisor, self.limits, samples).run(program.work)

    def verify(self, program: Callable[["Parent", Destination], Program], destination: Destination) -> None:
        if self.cluster.nodes > 1 or self.cluster.etcd or destination.resume:
            raise ConfigError("--verify starts a new run on one machine. Leave out --resume and --nnodes.")

        def train(folder: Path, stop_after: int) -> None:
            limits = replace(self.limits, stop_after=stop_after, time_limit=None, max_restarts=0, traces=True)
            with Display(animates=False) as display:
                trial = replace(self, limits=limits, display=display, past=Past())
                outcome = trial.take_part(program(trial, Destination(RunFolder(folder), resume=True)))
            if outcome.stopped_by == "signal":
                raise Interrupted(f"Stopped by {self.signals.received or 'a signal'}.")

        verify(train)

    def conclude(self, outcome: Outcome) -> None:
        self.display.pause()
        if outcome.stopped_by == "signal":
            raise Interrupted(outcome.summary)
        if outcome.summary:
            _log.info(outcome.summary)

    def describe_stop(self, reason: str, step: int, folder: object) -> str:
        cause = (self.signals.received or "a signal") if reason == "signal" else reason
        if reason == "signal" and self.cluster.outlasts_any_node:
            return (
                f"Stopped by {cause} at step {step}, which is saved in {folder}. Any other node takes over the lead. "
                "To join again, run the same command with --resume."
            )
        further = " and a later --stop-after, or none" if reason == "--stop-after" else ""
        return (
            f"Stopped by {cause} at step {step}, which is saved in {folder}. "
            f"To go on, run the same command with --resume{further}."
        )

    def _lead(self, program: Program, office: Office) -> Outcome | None:
        """None if the job goes on under another leader."""
        try:
            with contextlib.closing(office):
                program.destination.check(is_under_way=self.past.run_id is not None)
                before = program.destination.resources()
                identity, placement = program.introduce(before)
                with Leader(office, identity, self.signals, self._node_timeout, self.past, before) as leader:
                    outcome = program.lead(leader, placement)
                    leader.outcome = vars(outcome)
                return outcome
        except Deposed:
            self.display.end()
            self.past.loss = None
            _log.warning("This node has lost its lease in etcd, so it leads no longer. Looking for the job's leader.")
            return None

    def _follow(self, program: Program, wire: Wire) -> Ending | None:
        return Follower(wire, self.cluster, program, self.signals, self.past, self.starter, self.deputy).follow()

    @property
    def _node_timeout(self) -> float:
        return self.limits.node_timeout or min(300, (stall_timeout(self.limits) or 300) + 30)
