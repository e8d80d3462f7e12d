"""The training split as a data set of augmented samples."""

from dataclasses import replace
from typing import Any

import numpy as np

from psenet.configs.schema import Config, ModelConfig, TrainData
from psenet.datasets.loading.order import Draw
from psenet.datasets.problems import giving_up, way_out
from psenet.datasets.records import Record
from psenet.datasets.sources import Reader, open_split
from psenet.datasets.sources.skipping import blame_record
from psenet.datasets.sources.with_generated import with_generated
from psenet.datasets.text_sizes import text_height
from psenet.datasets.transforms import augment, prepare, recycle_image_memory
from psenet.detection.inference.auto_scale import scale_for_labels
from psenet.detection.layout_targets import as_lines, draw_layout
from psenet.errors import DataError
from psenet.models import layout
from psenet.models.families import family_of

#: If this many fail in a row, nearly all do.
_MAX_REPLACEMENTS = 30


def make_sample(
    record: Record, config: TrainData, model: ModelConfig, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """With S = `img_size`, "image" is uint8 (S, S, 3) RGB, and "masks" the packed targets (planes, S, S)."""
    short_size = record.short_size or short_size_for(record, config.short_size)
    crop = augment(record, replace(config, short_size=short_size), rng)
    of_lines = model.unit == "lines"
    units = as_lines(crop, join=False) if of_lines else crop  # generated words are joined to match the labels
    masks = family_of(model).targets(units.polygons, units.ignore, crop.footprint, crop.image.shape[:2], config)
    if model.detection_head.layout is True:
        masks = np.concatenate([masks, draw_layout(crop, join=not of_lines)])
    return {"image": crop.image, "masks": masks}


def short_size_for(record: Record, setting: int | str) -> int:
    """With `per_image`, about the one that `auto` would choose."""
    if isinstance(setting, int):
        return setting
    heights = np.array([text_height(word.polygon) for word in record.instances if not word.ignore])
    return max(round(min(record.image.shape[:2]) * scale_for_labels(record.image, heights)), 1)


class TrainingSamples:
    """Maps a `Draw` to its sample. It is built from the config in each process that loads.

    For the last steps of a run, crops have their final size.
    """

    def __init__(self, config: Config, read: Reader | None = None) -> None:
        data, options = replace(config.data, train=prepare(config.data.train)), config.train_cfg
        own = open_split(data, "train", options.seed, read)
        self._records = with_generated(own, data.train)
        #: The user's records come first. Generated ones neither replace a bad one nor make bad ones seem few.
        self._own = len(own)
        self._config = data.train
        self._model = config.model
        self._seed = options.seed
        self._final = replace(data.train, img_size=data.train.final_crop)
        recycle_image_memory()

    def __len__(self) -> int:
        return len(self._records)

    def item_name(self, index: int) -> str:
        return self._records.name(index)

    def __getitem__(self, draw: Draw) -> dict[str, Any]:
        record, skipped = self._load(draw)
        sample = make_sample(
            record, self._final if draw.is_final else self._config, self._model, draw.generator(self._seed)
        )
        return {**sample, "name": record.name, "skipped": skipped}

    def _load(self, draw: Draw) -> tuple[Record, list[tuple[int, str, int]]]:
        """The record or its replacement, and of each that failed before it the index, the fault and the set's size."""
        if self._config.on_error == "raise":
            try:
                return self._records[draw.record], []
            except DataError as error:
                raise DataError(f"{error} {way_out('data.train')}") from error
        skipped: list[tuple[int, str, int]] = []
        for index in (draw.record, *draw.replacements(self._seed, self._own, _MAX_REPLACEMENTS)):
            try:
                return self._records[index], skipped
            except Exception as error:
                skipped.append((index, blame_record(self._records.name(index), error), self._own))
        bad = {index for index, _, _ in skipped}
        raise DataError(giving_up("data.train", len(bad), self._own, skipped[0][1], reads=len(skipped)))


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """`images` is uint8 (N, S, S, 3) RGB, and `masks` uint8 (N, planes, S, S) with a bit for each map."""
    return {
        "images": np.stack([sample["image"] for sample in samples]),
        "masks": np.stack([sample["masks"] for sample in samples]),
        "names": [sample["name"] for sample in samples],
        "skipped": [failure for sample in samples for failure in sample["skipped"]],
    }


def sample_bytes(config: Config) -> int:
    train = config.data.train
    targets = family_of(config.model).target_bytes(train)
    if config.model.detection_head.layout is True:
        targets += layout.TARGET_BYTES
    return train.final_crop**2 * (3 + targets)
