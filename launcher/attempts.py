"""The leader's loop: it starts the ranks, and again after a failure or a change of nodes, until they end well."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from psenet.errors import InputError, Interrupted, NonFiniteError, PSENetError, RunError, StorageError
from psenet.launcher.engine.session import Limits, Session
from psenet.launcher.runtime.in_process import run_here
from psenet.launcher.runtime.link import REGROUPING, DeviceMemoryError, NodeLost, OutOfMemory
from psenet.launcher.runtime.node import Work
from psenet.launcher.runtime.rendezvous.leader import Leader
from psenet.launcher.runtime.rendezvous.terms import Attempt, Deposed
from psenet.launcher.runtime.supervisor import Supervisor
from psenet.system.logs import counted

_log = logging.getLogger(__name__)

STALL_SECONDS = 900
RESTARTS = 3
#: These would only happen again.
_LASTING = (NonFiniteError, StorageError, DeviceMemoryError)


class Attempts:
    def __init__(self, leader: Leader, session: Session, supervisor: Supervisor, limits: Limits, samples: int) -> None:
        """`samples` is the size of a batch that may be computed in as many passes as memory needs, or else 0."""
        self._leader = leader
        self._roster = leader.roster
        self._session = session
        self._supervisor = replace(supervisor, listener=session, stall_timeout=stall_timeout(limits))
        self._signals = supervisor.signals
        self._limits = limits
        self._samples = samples
        before = leader.past.attempt
        if before:  # the checkpoint's time covers this command's time as a follower
            session.counts_from = time.monotonic()
        self._attempt = replace(before, number=before.number + 1) if before else Attempt()
        self._has_announced = False
        #: Since the last new step.
        self._restarts = 0

    def run(self, work: Callable[[Attempt], Work]) -> Any:
        """Returns rank 0's result."""
        session = self._session
        session.on_briefing = self._roster.brief
        if self._leader.term and self._leader.past.loss:
            session.note_restart(self._leader.past.loss, since=self._leader.past.lost_at)
        while True:
            step = session.step
            supervisor = self._seat_nodes()
            try:
                run = run_here if self._limits.debug else Supervisor.run
                result = run(supervisor, work(self._attempt), self._roster, self._attempt)[0]
                self._save()
                if not self._regroups():
                    self._leader.was_interrupted = session.stopped_by == "signal"
                    return result
                self._restarts = 0
            except Deposed:
                raise
            except Exception as error:
                self._save(after=error)
                self._restarts = 0 if session.step > step else self._restarts
                self._recover(error, has_progressed=session.step > step)
            session.prepare_restart()
            self._attempt = replace(self._attempt, number=self._attempt.number + 1)

    def _seat_nodes(self) -> Supervisor:
        self._leader.agree()
        roster = self._roster
        ranks = roster.ranks
        self._attempt = replace(self._attempt, nodes=len(ranks), ranks=sum(ranks))
        self._leader.past.attempt = self._attempt
        self._session.seat([roster.identity.host, *(node.host for node in roster.others)], ranks)
        if roster.cluster.may_change or (roster.others and not self._has_announced):
            self._has_announced = True
            start = f", from step {self._session.step}" if self._session.step else ""
            roster.say(f"Training on {counted(len(ranks), 'node')} with {counted(sum(ranks), 'rank')}{start}.")
        placement = replace(self._supervisor.placement, ranks=sum(ranks), nodes=len(ranks))
        return replace(self._supervisor, placement=placement)

    def _regroups(self) -> bool:
        """A signal to all processes of a node that is leaving reaches its ranks too, and they stop the others."""
        reason = self._session.stopped_by
        self._roster.poll()
        return reason == REGROUPING or (
            reason == "signal" and not self._signals.received and bool(self._roster.leavers())
        )

    def _save(self, after: Exception | None = None) -> None:
        """What the ranks have handed over."""
        self._leader.await_mandate()
        try:
            self._session.flush()
        except PSENetError as obstacle:
            if after is None or obstacle is after:
                raise
            raise type(obstacle)(f"{obstacle}\nSo the run cannot restart after this:\n{after}") from None

    def _recover(self, error: Exception, has_progressed: bool) -> None:
        """Raises unless another attempt may help."""
        may_pass = isinstance(error, RunError) and not isinstance(error, _LASTING)
        if not self._signals.received:
            if self._goes_on_without(error) or self._sends_newcomers_away(error) or self._spreads_further(error):
                self._session.note_restart(str(error))
                return
            if may_pass and self._restarts_allowed:
                self._count_restart(error)
                return
        if has_progressed:
            _log.warning(f"The finished steps are saved, up to step {self._session.step}.")
        if may_pass and self._signals.received:  # a scheduler's SIGKILL follows its SIGTERM, and it must requeue us
            resume = " Any checkpoint is whole. To go on, run the same command with --resume."
            stop = f"{error}\nStopped by {self._signals.received}."
            raise Interrupted(stop + resume if self._session.recorder else stop) from None
        raise error

    def _goes_on_without(self, error: Exception) -> bool:
        """Losing a node is part of an elastic job's life, and no restart that counts."""
        has_run = self._session.recorder or self._leader.past.run_id
        if not (isinstance(error, NodeLost) and self._leader.cluster.is_elastic and has_run):
            return False
        self._roster.say(str(error))
        return True

    def _sends_newcomers_away(self, error: Exception) -> bool:
        """Some faults show only once a node's ranks run, such as a script's data. They must not end the job."""
        newcomers = [node for node in self._roster.others if node.is_on_trial and node.is_there]
        can_spare_them = self._leader.cluster.is_elastic and not isinstance(error, NodeLost | NonFiniteError)
        if not (newcomers and isinstance(error, PSENetError) and (can_spare_them or isinstance(error, InputError))):
            return False
        for node in newcomers:
            text = f"The job could make no step with {node}, and goes on without it.\n{error}"
            self._roster.refuse(node, type(error)(text))
        self._restarts = 0
        return True

    def _spreads_further(self, error: Exception) -> bool:
        """An elastic job must hold its batch on whichever nodes are left."""
        spread = max(self._attempt.spread, self._attempt.ranks)
        if not (isinstance(error, OutOfMemory) and self._leader.cluster.is_elastic and spread < self._samples):
            return False
        self._attempt = replace(self._attempt, spread=2 * spread)
        most = -(-self._samples // self._attempt.spread)
        self._roster.say(f"A rank ran out of memory. From here on, each accumulates passes of {most} or fewer samples.")
        return True

    def _count_restart(self, error: Exception) -> None:
        allowed = self._restarts_allowed
        self._restarts += 1
        if self._restarts > allowed:
            raise RunError(
                f"Giving up after {counted(allowed, 'restart')} without progress (--max-restarts).\n{error}"
            ) from None
        self._session.note_restart(str(error))
        start = f" from step {self._session.step}" if self._session.recorder else ""
        self._roster.say(f"{error}\nRestarting{start} (restart {self._restarts} of {allowed}).")

    @property
    def _restarts_allowed(self) -> int:
        """A script without a run may start over, so it is restarted only on request."""
        if self._limits.debug:
            return 0
        if self._limits.max_restarts is not None:
            return self._limits.max_restarts
        return RESTARTS if self._session.recorder else 0


def stall_timeout(limits: Limits) -> float:
    return STALL_SECONDS if limits.stall_timeout is None else limits.stall_timeout
