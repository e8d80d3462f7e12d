"""Where a run stands, and the rate and evaluations that follow from that, whatever the number of ranks."""

from dataclasses import dataclass
from typing import Literal

from psenet.configs.schema import Config, TrainConfig

Split = Literal["val", "test"]
#: An evaluation on a split, or the tuning of the thresholds on `val`.
Due = Literal["val", "tune", "test"]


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

    def steps_left(self, epochs: int) -> int:
        return max(0, epochs * self.steps_per_epoch - self.batch)


def learning_rate(config: TrainConfig, position: Position) -> float:
    """The rate of the step that starts at `position`."""
    if isinstance(config.schedule, str):
        decay = (1 - position.batch / (config.epoch * position.steps_per_epoch)) ** 0.9
    else:
        decay = 0.1 ** sum(position.epoch >= epoch for epoch in config.schedule)
    warmth = min(1.0, (position.step + 1) / config.warmup_steps) if config.warmup_steps else 1.0
    return config.lr * decay * warmth


def splits_due(config: Config, position: Position) -> list[Due]:
    """The evaluations that follow the step which ends at `position`."""
    every, last = config.train_cfg.eval_every, not position.steps_left(config.train_cfg.epoch)
    if not every or not position.step or position.iter or (position.epoch % every and not last):
        return []
    splits: list[Due] = ["val"] if config.data.val else []
    if splits and last and config.train_cfg.tune_thresholds:
        splits.append("tune")
    return [*splits, "test"] if config.data.test and (last or not splits) else splits
