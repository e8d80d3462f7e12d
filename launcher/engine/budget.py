"""How long the rest of a run takes, and so how long a run fits into `train_cfg.budget`."""

import bisect
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from psenet.configs.schema.training import TrainConfig
from psenet.datasets.loading.order import batches_in, final_batches_in
from psenet.launcher.engine.schedule import Position
from psenet.launcher.runs.metrics import Row

#: Of a budget: what the timing may take, and what is left unplanned, since no two minutes of a machine are alike.
_TIMING_SHARE, _SPARE_SHARE = 0.025, 0.03
_MOST_TIMING_SECONDS = 60
#: For the imports before the clock starts, the dashboards and the exit.
_SPARE_SECONDS = 2
#: An `auto` `eval_every` gives this many evaluations, unless those before the last take more than this share.
EVALUATIONS, _EVALUATING_SHARE = 3, 0.05
#: A run ends with a whole epoch if that costs no more than this share of its steps.
_ROUNDING_SHARE = 0.02
#: What the steps get of a budget that the start and the evaluations have used up.
_LEAST_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class Timing:
    """What the parts of a run take, in seconds."""

    step: float
    #: One of the last tenth.
    final_step: float
    #: How long a save holds up the steps, and how long it goes on beside them.
    save: float = 0
    saving: float = 0
    #: By the names in the task's plan.
    evaluations: Mapping[str, float] = field(default_factory=dict)

    def seconds_left(
        self, position: Position, options: TrainConfig, evaluations: Sequence[str], final_evaluations: Sequence[str]
    ) -> float:
        length, steps = position.steps_per_epoch, position.steps_left(options.epoch)
        final = min(steps, final_batches_in(options.epoch, length))
        stepping = (steps - final) * self.step + final * self.final_step
        last_epoch = math.ceil(batches_in(options.epoch, length) / length)
        saves = max(0, last_epoch - 1 - position.epoch) + (steps // options.save_every if options.save_every else 0)
        seconds = max(stepping + saves * self.save, saves * self.saving) + self.saving
        if every := options.eval_every:
            rounds = max(0, (last_epoch - 1) // every - position.epoch // every)
            seconds += rounds * self.of(evaluations) + self.of(final_evaluations)
        return seconds

    def of(self, evaluations: Iterable[str]) -> float:
        return sum(self.evaluations.get(name, 0) for name in evaluations)


def timing_seconds(budget: float) -> float:
    return min(_TIMING_SHARE * budget, _MOST_TIMING_SECONDS)


def seconds_to_plan(budget: float, spent: float) -> float:
    return budget * (1 - _SPARE_SHARE) - _SPARE_SECONDS - spent


def seconds_spent(rows: Iterable[Row], step: int) -> float:
    """What a run has taken up to a step, without the pauses before its resumes."""
    seconds, before = 0.0, None
    for row in (row for row in rows if row["step"] <= step):
        seconds += row.get("seconds", 0) if before is None or row["event"] == "resume" else max(0, row["time"] - before)
        before = row["time"]
    return seconds


def fit_length(
    seconds: float,
    timing: Timing,
    start: Position,
    options: TrainConfig,
    evaluations: Sequence[str],
    final_evaluations: Sequence[str],
    *,
    fit_eval_every: bool,
) -> TrainConfig:
    """`options` with the most epochs that take no more than `seconds` from `start` on."""
    length = start.steps_per_epoch
    rounds = min(EVALUATIONS, 1 + int(_EVALUATING_SHARE * max(0, seconds) / (timing.of(evaluations) or 1e-9)))

    def ending_at(batches: int) -> TrainConfig:
        epochs = round(batches / length, len(str(length))) if batches % length else batches // length
        every = math.ceil(epochs / rounds) if fit_eval_every else options.eval_every
        return replace(options, epoch=epochs, eval_every=every)

    def cost(steps: int) -> float:
        return timing.seconds_left(start, ending_at(start.batch + steps), evaluations, final_evaluations)

    most = int(max(0, seconds) / min(timing.step, timing.final_step))
    least = max(1, int(_LEAST_SHARE * (options.budget_seconds or 0) / timing.final_step)) if not start.step else 1
    steps = bisect.bisect_right(range(1, most + 1), seconds, key=cost) or least
    rest = (start.batch + steps) % length
    return ending_at(start.batch + steps - (rest if rest <= _ROUNDING_SHARE * steps else 0))
