"""Where a run stands, its learning rate there, and when it ends. None of it depends on the number of ranks."""

import math
from dataclasses import dataclass

from psenet.configs.schema.training import TrainConfig
from psenet.datasets.loading.order import batches_in
from psenet.launcher.runs.best import merit
from psenet.launcher.runs.metrics import Row

#: From the share of the run that is done to the share of `lr` that is left.
_DECAYS = {
    "polylr": lambda done: (1 - done) ** 0.9,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "constant": lambda done: 1.0,
}


@dataclass(frozen=True)
class Position:
    #: Finished optimizer steps. It never goes back.
    step: int
    #: Finished batches of the present size. It equals `step` unless the batch or the data changed at a resume.
    batch: int
    steps_per_epoch: int

    @property
    def epoch(self) -> int:
        """Finished epochs."""
        return self.batch // self.steps_per_epoch

    @property
    def iter(self) -> int:
        """Finished batches of the next epoch."""
        return self.batch % self.steps_per_epoch

    def next(self) -> "Position":
        return Position(self.step + 1, self.batch + 1, self.steps_per_epoch)

    def rescaled(self, steps_per_epoch: int) -> "Position":
        """The same fraction of the run, in epochs of another length."""
        return Position(self.step, self.batch * steps_per_epoch // self.steps_per_epoch, steps_per_epoch)

    def steps_left(self, epochs: float) -> int:
        return max(0, batches_in(epochs, self.steps_per_epoch) - self.batch)

    def share_of(self, epochs: float) -> float:
        """How much of a run is done."""
        return self.batch / batches_in(epochs, self.steps_per_epoch)


def learning_rate(config: TrainConfig, position: Position) -> float:
    """Of the step that starts at `position`."""
    if isinstance(config.schedule, str):
        decay = _DECAYS[config.schedule](position.share_of(config.epoch))
    else:
        decay = 0.1 ** sum(position.epoch >= epoch for epoch in config.schedule)
    warmth = min(1.0, (position.step + 1) / config.warmup_steps) if config.warmup_steps else 1.0
    return config.lr * decay * warmth


class EarlyStopping:
    """Counts the validations since the last new best. Fed the rows of `metrics.jsonl`, it needs no saved state."""

    def __init__(self, metric: str, patience: int | None) -> None:
        self._metric, self._patience = metric, patience
        self._best, self._since_best = -math.inf, 0

    def update(self, row: Row) -> bool:
        """Whether the run ends at this row."""
        if not self._patience or (row.get("event"), row.get("split")) != ("eval", "val"):
            return False
        score = merit(row, self._metric)
        # The best weights also change for a lower score, when the validation data has changed.
        if score > self._best or (row.get("best") and score != self._best):
            self._best, self._since_best = score, 0
        else:
            self._since_best += 1
        return self._since_best >= self._patience
