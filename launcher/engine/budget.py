"""Fits a run's length to `train_cfg.budget`, by the time that its first steps take.

Until then the learning rate does not decay, which so early it hardly would.
"""

import datetime
import itertools
import logging
import math
import statistics
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from psenet.configs.schema.training import TrainConfig
from psenet.datasets.loading.order import FINAL_SHARE
from psenet.launcher.engine.schedule import Progress
from psenet.launcher.engine.task import Plan
from psenet.launcher.runs.position import Position

_log = logging.getLogger(__name__)

#: Of a budget: the steps that are timed, and what is left unplanned, for saves and since no two minutes are alike.
_TIMED_SHARE, _SPARE_SHARE = 0.1, 0.04
_MOST_TIMED_SECONDS = 60
#: For the imports before the clock starts, the dashboards and the exit.
_SPARE_SECONDS = 2
#: The first is always slower.
FEWEST_TIMED = 3
#: An `auto` `eval_every` gives this many evaluations, unless those before the last take more than this share.
EVALUATIONS, _EVALUATING_SHARE = 3, 0.05
#: A run ends with a whole epoch if that costs no more than this share of its steps.
_ROUNDING_SHARE = 0.02
#: What the steps get of a budget that the start and the evaluations have used up.
_LEAST_SHARE = 0.1


def timed_seconds(budget: float) -> float:
    return min(_TIMED_SHARE * budget, _MOST_TIMED_SECONDS)


class StepTimer:
    def __init__(self, budget: float) -> None:
        self._seconds = timed_seconds(budget)
        self._ends: list[float] = []

    def end_step(self) -> float | None:
        """The time of a step, once enough have gone by. The first half choose kernels and fill caches."""
        self._ends.append(time.perf_counter())
        if len(self._ends) < FEWEST_TIMED or self._ends[-1] - self._ends[0] < self._seconds:
            return None
        settled = self._ends[(len(self._ends) - 1) // 2 :]
        return statistics.fmean(later - earlier for earlier, later in itertools.pairwise(settled))


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    step: float
    #: By the names in the task's plan.
    evaluations: Mapping[str, float]

    def of(self, names: Iterable[str]) -> float:
        return sum(self.evaluations.get(name, 0) for name in names)


def fit(progress: Progress, options: TrainConfig, plan: Plan, timing: Timing, at: Position, spent: float) -> Progress:
    """With the longest length that the rest of the budget holds. `at` is the end of the last step that was timed."""
    budget = options.budget_seconds
    length = at.steps_per_epoch
    validation = timing.of(plan.evaluations)
    seconds = budget * (1 - _SPARE_SHARE) - _SPARE_SECONDS - spent - timing.of(plan.final_evaluations)
    step = timing.step * (1 + FINAL_SHARE * (plan.final_work - 1))
    rounds = min(EVALUATIONS, 1 + int(_EVALUATING_SHARE * max(0, seconds) / (validation or 1e-9)))
    if options.eval_steps:
        step += validation / options.eval_steps
    elif options.eval_every == "auto":
        seconds -= (rounds - 1) * validation
    elif options.eval_every and length:
        step += validation / (int(options.eval_every) * length)
    steps = max(int(seconds / step), int(_LEAST_SHARE * budget / step) - at.step, 1)
    if plan.length is None:
        return replace(progress, budget=budget, steps=at.step + steps, eval_every=1)
    batches = at.batch + steps
    if batches % length <= _ROUNDING_SHARE * steps:
        batches -= batches % length
    epochs = round(batches / length, len(str(length))) if batches % length else batches // length
    return replace(progress, budget=budget, epochs=epochs, eval_every=math.ceil(epochs / rounds))


def announce(progress: Progress, options: TrainConfig, plan: Plan, timing: Timing, steps: int, spent: float) -> None:
    at_the_end = timing.of(plan.final_evaluations)
    left = steps * timing.step * (1 + FINAL_SHARE * (plan.final_work - 1)) + at_the_end
    settings = f"train_cfg.max_steps={progress.steps}" if progress.steps else f"train_cfg.epoch={progress.epochs}"
    if options.eval_every == "auto":
        settings += f" train_cfg.eval_every={progress.eval_every}"
    _log.warning(
        f"Fitted to the budget: {settings}. "
        f"That leaves {steps:,} steps of {timing.step:.3g} s, and about {clock(left)}."
    )
    if spent + left > options.budget_seconds:
        _log.warning(
            f"Warning: train_cfg.budget is {options.budget}, which is too short, so the run will take about "
            f"{clock(spent + left)}. It has taken {clock(spent)}, and needs {clock(at_the_end)} for the "
            "last evaluations. Raise the budget, or evaluate on less data."
        )
    if not isinstance(options.schedule, str) and max(options.schedule, default=0) >= (progress.epochs or math.inf):
        _log.warning(
            f"Warning: train_cfg.schedule lowers the learning rate after epoch {max(options.schedule)}, which this run "
            "does not reach. polylr and cosine adapt to a budget."
        )


def clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
