"""Times each step on one rank, keeps the time limit, and says once what holds a run back."""

import logging
import time

from psenet.launcher.runtime.process_group import ProcessGroup

_log = logging.getLogger(__name__)

_WINDOW_STEPS = 50
#: Slow steps get their advice sooner.
_WINDOW_SECONDS = 60
_LEAST_WINDOW_STEPS = 3
_NOTABLE_SHARE = 0.3
#: What the last save is given, before the time limit.
_SAVING_SECONDS = 2
#: Advice on steps that are quicker than this would save nobody any time.
_LEAST_WINDOW_SECONDS = 0.1


class Pace:
    def __init__(self, group: ProcessGroup, seconds_left: float | None) -> None:
        self._group = group
        self._deadline = None if seconds_left is None else time.monotonic() + seconds_left
        self._last_step_seconds = 0.0
        self._window: list[tuple[float, float, float, float]] = []
        self._has_advised = False
        self.begin_step()

    @property
    def is_late(self) -> bool:
        """Whether another step and a save would pass the time limit."""
        needed = self._last_step_seconds + _SAVING_SECONDS
        return self._deadline is not None and time.monotonic() + needed > self._deadline

    def begin_step(self) -> None:
        self._began = time.perf_counter()
        self._waited_before = self._group.waited
        self._transferred_before = self._group.transferred
        self._data_seconds = 0.0

    def note_loading(self, seconds: float) -> None:
        self._data_seconds += seconds

    def leave_out(self, seconds: float, waited: float) -> None:
        """Of a validation within a step."""
        self._began += seconds
        self._waited_before += waited

    def end_step(self, share: float) -> dict[str, float]:
        total = time.perf_counter() - self._began
        data = self._data_seconds
        peers = self._group.waited - self._waited_before
        self._last_step_seconds = total if self._last_step_seconds else total - data  # the first starts the workers
        self._window.append((total, data, peers, self._group.transferred - self._transferred_before))
        is_long = len(self._window) > _LEAST_WINDOW_STEPS and total * len(self._window) > _WINDOW_SECONDS
        if is_long or len(self._window) == _WINDOW_STEPS:
            self._advise(is_even=share == 1 / self._group.size)
        self.begin_step()
        return {"seconds": total, "data_seconds": data, "compute_seconds": total - data - peers, "wait_seconds": peers}

    def _advise(self, is_even: bool) -> None:
        total, data, peers, link = map(sum, zip(*self._window[1:], strict=True))
        self._window.clear()
        if self._has_advised or total < _LEAST_WINDOW_SECONDS:
            return
        if data > _NOTABLE_SHARE * total:
            advice = "Loading holds the run back. Raise num_workers, or move the data to a faster disk."
        elif link > _NOTABLE_SHARE * total and self._group.placement.local_ranks < self._group.size:
            advice = (
                f"The link between the nodes is slow: exchanging gradients takes {link / total:.0%} of the time. "
                "Name a faster interface in GLOO_SOCKET_IFNAME, or take fewer steps with a larger batch."
            )
        elif peers > _NOTABLE_SHARE * total and not is_even:
            advice = (
                "Ranks with a larger share hold the run back. "
                f"If their number is to stay, make batch_size, and any data.shards, a multiple of {self._group.size}."
            )
        elif peers > _NOTABLE_SHARE * total:
            advice = "A slow rank holds the run back. See what else uses its cores, or its GPU, or lower --nprocs."
        else:
            return
        self._has_advised = True
        _log.warning(advice)
