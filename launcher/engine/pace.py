"""Times each step, keeps the time limit, and says once what holds the run back."""

import collections
import statistics
import time

from psenet.launcher.engine.events import Notice
from psenet.launcher.engine.job import Job
from psenet.launcher.runtime.group import Group
from psenet.launcher.runtime.link import Link

_WINDOW_STEPS = 50
_NOTABLE_SHARE = 0.3


class Pace:
    def __init__(self, job: Job, link: Link, group: Group) -> None:
        self._job, self._link, self._group = job, link, group
        self._began = self._arrived = self._waited_before = self._last_step_seconds = 0.0
        self._shares: collections.deque[tuple[float, float]] = collections.deque(maxlen=_WINDOW_STEPS)
        self._advised = False

    def must_stop(self, after_saving: float = 0) -> bool:
        """Whether a signal came, or another step after this one and a save would pass the time limit."""
        deadline = self._job.request.deadline
        late = deadline is not None and time.time() + 2 * self._last_step_seconds + after_saving > deadline
        return late or self._link.stop_requested

    def begin_step(self) -> None:
        self._began, self._waited_before = time.perf_counter(), self._group.waited

    def batch_arrived(self) -> None:
        self._arrived = time.perf_counter()

    def end_step(self) -> dict[str, float]:
        """The step's times on this rank, for `metrics.jsonl`."""
        total, data = time.perf_counter() - self._began, self._arrived - self._began
        peers = self._group.waited - self._waited_before
        self._last_step_seconds = total if self._shares else total - data  # the first waits for workers to start
        self._shares.append((data / total, peers / total))
        if len(self._shares) == _WINDOW_STEPS and not self._advised:
            self._advise()
        times = {
            "seconds": total,
            "data_seconds": data,
            "compute_seconds": total - data - peers,
            "wait_seconds": peers,
            "images_per_second": self._job.config.data.batch_size / total,
        }
        return {key: round(value, 5) for key, value in times.items()}

    def _advise(self) -> None:
        data, peers = (statistics.mean(shares) for shares in zip(*self._shares, strict=True))
        batch_size, ranks = self._job.config.data.batch_size, self._group.size
        if data > _NOTABLE_SHARE:
            advice = "Loading holds the run back. Raise data.num_workers, or move the data to a faster disk."
        elif peers > _NOTABLE_SHARE and batch_size % ranks:
            advice = f"Ranks with a larger share hold the run back. Make data.batch_size a multiple of {ranks}."
        elif peers > _NOTABLE_SHARE:
            advice = "A slow rank holds the run back. See what else uses its cores, or its GPU, or lower --nprocs."
        else:
            return
        self._advised = True
        self._link.send(Notice(advice))
