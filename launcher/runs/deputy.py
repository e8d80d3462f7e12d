"""Keeps a run's finished steps through the death of its leader.

A deputy is a node that notes its first rank's commits. When the leader is lost it takes that rank's states, and if it
is elected, it saves them and adds the rows that the store lacks. All else, such as a validation or the best weights,
only the leader had. So the deputy is briefed on the last step at which there was such a thing, and its states serve
only if the store holds a later row. Else the run goes on from its checkpoint, and does that work again.
"""

import collections
import logging
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

from psenet.launcher.runs import messages, snapshot
from psenet.launcher.runs.best import read_best
from psenet.launcher.runs.commits import Joint
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runs.heading import Heading
from psenet.launcher.runs.metrics import MetricsLog, Row, last_trained_step
from psenet.system import files

_log = logging.getLogger(__name__)

#: The store is seconds behind, unless it is down.
_KEPT_STEPS = 20_000


@dataclass(frozen=True)
class Briefing:
    heading: Heading
    #: How long the run has taken.
    seconds: float
    #: The last step after which the leader had more to record than a step's row.
    landmark: int | None
    #: That of the best weights.
    best_step: int | None = None

    def to_plain(self) -> dict[str, Any]:
        return asdict(self)


class Deputy:
    def __init__(self) -> None:
        self.begin(1)

    def begin(self, ranks: int) -> None:
        """For each attempt."""
        self._ranks = ranks
        self._briefing: Briefing | None = None
        self._briefed_at = 0.0
        self._steps: collections.deque[Joint] = collections.deque(maxlen=_KEPT_STEPS)
        #: The leader's, which have the values of all ranks. It may not have made the last.
        self._rows: collections.deque[Row] = collections.deque(maxlen=_KEPT_STEPS)
        self._last: Joint | None = None

    @property
    def is_briefed(self) -> bool:
        return self._briefing is not None

    @property
    def holds_states(self) -> bool:
        return bool(self._briefing and self._last and self._last.shared and self._last.own)

    def brief(self, briefing: dict[str, Any]) -> None:
        """Takes a `Briefing`, or a row under the key `row`."""
        if "row" in briefing:
            self._rows.append(briefing["row"])
            return
        self._briefing = replace(Briefing(**briefing), heading=Heading(**briefing["heading"]))
        self._briefed_at = time.time()

    def hear(self, report: Any) -> None:
        last = self._last
        match report:
            case messages.Commit(items=items):
                self._last = Joint({0: replace(report, own=None, items=items and items * self._ranks)})
                if items is not None:
                    self._steps.append(self._last)
            case messages.Own(number=number, has_shared=True) if last and number == last.commits[0].number:
                last.own = {0: report.states}
            case messages.Shared(number=number) if last and number == last.commits[0].number:
                last.shared = report.states

    def hand_down(self, folder: RunFolder) -> None:
        """Make the states that it holds the newest checkpoint, if they follow on from what the folder has."""
        try:
            if self._briefing and self._last and self.holds_states:
                self._hand_down(folder, self._briefing, self._last)
        finally:
            self.begin(1)

    def _hand_down(self, folder: RunFolder, briefing: Briefing, last: Joint) -> None:
        newest = folder.newest()
        recorded = last_trained_step(folder.metrics)
        missing = [joint for joint in self._steps if joint.position.step > recorded]
        state = snapshot.pack(last.shared or {}, last.own_of(1))
        is_this_run = newest.run_id == briefing.heading.lineage[-1] if newest else briefing.landmark is None
        is_news = last.position.step > (newest.manifest.step if newest else 0)
        has_no_gap = recorded + len(missing) == last.position.step
        has_landmark = briefing.landmark is None or recorded > briefing.landmark
        kept = read_best(folder.path)
        has_best = briefing.best_step in (None, kept and kept.step)
        if not (is_this_run and is_news and has_no_gap and has_landmark and has_best) or state.first_not_finite():
            return
        size = folder.metrics.stat().st_size if recorded else None
        metrics = files.retrying(folder.path, lambda: MetricsLog(folder.metrics, recorded, size))
        rows = {row["step"]: row for row in self._rows if row["event"] == "train"}
        for joint in missing:
            metrics.append(rows.get(joint.position.step) or joint.row() | {"time": joint.time})
        metrics.sync()
        seconds = briefing.seconds + last.time - self._briefed_at
        folder.save(briefing.heading.manifest(last.commits[0], metrics.size, seconds), state, folder.steps()[-1:])
        _log.info(f"Saved step {last.position.step}, which this node's ranks held.")
