"""Which samples make up each batch. All follows from the seed and the position, never from the rank count."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psenet.system.logs import counted

_SHUFFLING, _SAMPLING, _WEIGHTING, _REPLACING = range(4)  # keep the random streams apart
#: The share of a run's batches that count as its final ones, whose samples a task may make differently.
FINAL_SHARE = 0.1


class Draw(NamedTuple):
    """One sample of a run: a record, and its place in an epoch, which seeds its augmentation."""

    record: int
    epoch: int
    slot: int

    def generator(self, seed: int) -> np.random.Generator:
        return np.random.default_rng((seed, _SAMPLING, self.epoch, self.slot))

    def replacements(self, seed: int, records: int, count: int) -> list[int]:
        """The records to try in turn, if its own cannot be loaded."""
        return np.random.default_rng((seed, _REPLACING, self.epoch, self.slot)).integers(records, size=count).tolist()


def batches_in(epochs: float, steps_per_epoch: int) -> int:
    """The length of a run."""
    return max(1, round(epochs * steps_per_epoch))


def final_batches_in(epochs: float, steps_per_epoch: int) -> int:
    return round(FINAL_SHARE * batches_in(epochs, steps_per_epoch))


def rank_share(batch_size: int, rank: int, ranks: int) -> range:
    """The positions in a global batch that belong to `rank`. Shares differ in size by one at most."""
    return range(batch_size * rank // ranks, batch_size * (rank + 1) // ranks)


@dataclass(frozen=True)
class SampleOrder:
    records: int
    batch_size: int
    seed: int
    #: Consecutive runs of the records: how long each is, and how often its items appear in an epoch.
    weights: tuple[tuple[int, float], ...] = ()

    @property
    def samples(self) -> int:
        """How many an epoch has."""
        return sum(round(length * weight) for length, weight in self.weights) if self.weights else self.records

    @property
    def steps_per_epoch(self) -> int:
        """An epoch drops its last partial batch."""
        return self.samples // self.batch_size

    def shortfall(self, noun: str) -> str | None:
        """What to tell the user if there is not even one batch."""
        if self.steps_per_epoch:
            return None
        some = counted(self.samples, noun.removesuffix("s"))
        return (
            f"data.batch_size is {self.batch_size}, but the training data has only {some}, which is "
            f"less than one batch. Add {noun}, or set -o data.batch_size={max(self.samples, 1)}."
        )

    def final_from(self, epochs: float) -> tuple[int, int]:
        """The epoch and slot at which the final batches of a run begin."""
        length = self.steps_per_epoch or 1
        epoch, batch = divmod(batches_in(epochs, length) - final_batches_in(epochs, length), length)
        return epoch, batch * self.batch_size

    def epoch(self, epoch: int) -> NDArray[np.int64]:
        return np.random.default_rng((self.seed, _SHUFFLING, epoch)).permutation(self._members(epoch))

    def _members(self, epoch: int) -> NDArray[np.int64]:
        """Each run as many whole times as its weight says, and a fresh subset of it for the fraction."""
        rng, members, start = np.random.default_rng((self.seed, _WEIGHTING, epoch)), [], 0
        for length, weight in self.weights or ((self.records, 1.0),):
            run = np.arange(start, start + length)
            whole, extra = divmod(round(length * weight), length)
            members += [np.tile(run, whole), rng.choice(run, extra, replace=False)]
            start += length
        return np.concatenate(members)

    def batches(self, positions: range, rank: int = 0, ranks: int = 1) -> Iterator[list[Draw]]:
        """A rank's share of each batch in `positions`, which count batches from the start of the run."""
        share = rank_share(self.batch_size, rank, ranks)
        order = None
        for position in positions:
            epoch, batch = divmod(position, self.steps_per_epoch)
            if order is None or batch == 0:
                order = self.epoch(epoch)
            slots = (batch * self.batch_size + offset for offset in share)
            yield [Draw(int(order[slot]), epoch, slot) for slot in slots]
