"""`generated_pages` and `generated_signs`: made-up images beside a run's own, as shares of each epoch."""

from psenet.configs.schema.data import TrainData
from psenet.configs.schema.training import AUTO
from psenet.datasets.generated import GeneratedPages, GeneratedSigns
from psenet.datasets.records import Records
from psenet.datasets.sources.combined import Mix

#: The short sides that give their words the heights that a model sees in use.
_PAGE_SIDE, _SIGN_SIDE = 400, 288


def with_generated(records: Records, train: TrainData) -> Records:
    """What a run trains on, if `records` are its training split. A share that is still `auto` counts as none."""
    wanted: list[tuple[Records, float, int]] = [
        (GeneratedPages("train"), train.generated_pages, _PAGE_SIDE),
        (GeneratedSigns("train", photographs=records), train.generated_signs, _SIGN_SIDE),
    ]
    extras = [(source, share, side) for source, share, side in wanted if share and share != AUTO]
    return _WithGenerated(records, extras) if extras and len(records) else records


class _WithGenerated(Mix):
    def __init__(self, records: Records, extras: list[tuple[Records, float, int]]) -> None:
        own_samples = sum(length * weight for length, weight in records.weights())
        samples = own_samples / (1 - sum(share for _, share, _ in extras))
        parts = [(source, share * samples / len(source)) for source, share, _ in extras]
        super().__init__([(records, 1), *parts], [None, *(side for _, _, side in extras)])
        self._weights = (*records.weights(), *((len(source), weight) for source, weight in parts))
        self._shares = [(source, share) for source, share, _ in extras]

    def weights(self) -> tuple[tuple[int, float], ...]:
        return self._weights

    def describe(self) -> str:
        return ", and ".join(f"{share:.0%} of the samples come from {part.describe()}" for part, share in self._shares)
