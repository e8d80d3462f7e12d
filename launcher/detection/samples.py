"""The training split as a data set of augmented samples."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from psenet.configs.schema import DataConfig, TrainData
from psenet.datasets.loading.order import Draw
from psenet.datasets.problems import giving_up, way_out
from psenet.datasets.records import Record
from psenet.datasets.sources import open_split
from psenet.datasets.sources.skipping import Failures, describe_failure
from psenet.datasets.transforms import augment, prepare, recycle_image_memory
from psenet.errors import DataError
from psenet.models.pse.targets import draw_targets

#: If this many fail in a row, nearly all do.
_MAX_REPLACEMENTS = 30


def make_sample(record: Record, config: TrainData, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """With S = `img_size`, "image" is uint8 (S, S, 3) RGB, and "masks" the packed targets (planes, S, S)."""
    image, polygons, ignore, footprint = augment(record, config, rng)
    masks = draw_targets(polygons, ignore, footprint, image.shape[:2], config.kernel_num, config.min_scale)
    return {"image": image, "masks": masks}


class TrainingSamples:
    """Maps a `Draw` to its sample. It is built from the config in each process that loads.

    From the epoch and slot `final_from` on, crops have their final size.
    """

    def __init__(self, data: DataConfig, seed: int, final_from: tuple[int, int] | None = None) -> None:
        data = replace(data, train=prepare(data.train))
        self._records = open_split(data, "train", seed)
        self._config, self._seed = data.train, seed
        self._final, self._final_from = replace(data.train, img_size=data.train.final_crop), final_from
        recycle_image_memory()

    def name(self, draw: Draw) -> str:
        return self._records.name(draw.record)

    def __getitem__(self, draw: Draw) -> dict[str, Any]:
        record, skipped = self._load(draw)
        final = self._final_from and (draw.epoch, draw.slot) >= self._final_from
        sample = make_sample(record, self._final if final else self._config, draw.generator(self._seed))
        return {**sample, "name": record.name, "skipped": skipped}

    def _load(self, draw: Draw) -> tuple[Record, list[tuple[int, str]]]:
        """The record or its replacement, and the index and the fault of each that failed before it."""
        if self._config.on_error == "raise":
            try:
                return self._records[draw.record], []
            except DataError as error:
                raise DataError(f"{error} {way_out('data.train')}") from error
        skipped: list[tuple[int, str]] = []
        for index in (draw.record, *draw.replacements(self._seed, len(self._records), _MAX_REPLACEMENTS)):
            try:
                return self._records[index], skipped
            except Exception as error:
                skipped.append((index, describe_failure(self._records.name(index), error)))
        raise DataError(giving_up("data.train", len(skipped), len(skipped), skipped[0][1]))


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """`images` is uint8 (N, S, S, 3) RGB, and `masks` uint8 (N, planes, S, S) with a bit for each map."""
    return {
        "images": np.stack([sample["image"] for sample in samples]),
        "masks": np.stack([sample["masks"] for sample in samples]),
        "names": [sample["name"] for sample in samples],
        "skipped": [failure for sample in samples for failure in sample["skipped"]],
    }


def reporting_skips(batches: Iterable[dict[str, Any]], records: int) -> Iterator[dict[str, Any]]:
    """Passes batches on, tells of each skipped record once, and raises `DataError` when there are too many."""
    failures, loaded = Failures("data.train"), 0
    for batch in batches:
        loaded += len(batch["names"])
        for index, fault in batch["skipped"]:
            failures.add(index, fault, among=min(records, max(loaded, 100)))  # a few batches say little
        yield batch


def sample_bytes(config: TrainData) -> int:
    return config.final_crop**2 * (3 + config.kernel_num // 8 + 1)
