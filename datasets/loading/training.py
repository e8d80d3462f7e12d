"""The training split as a data set of augmented samples."""

from typing import Any

import numpy as np

from psenet.configs.schema import DataConfig, TrainData
from psenet.datasets.loading.order import Draw
from psenet.datasets.samples import make_sample
from psenet.datasets.sources import open_split


class TrainingSamples:
    """Maps a `Draw` to its sample. It is built from the config in each process that loads."""

    def __init__(self, data: DataConfig, seed: int) -> None:
        self._records = open_split(data, "train", seed)
        self._config, self._seed = data.train, seed

    def name(self, draw: Draw) -> str:
        return self._records.name(draw.record)

    def __getitem__(self, draw: Draw) -> dict[str, Any]:
        record = self._records[draw.record]
        return {**make_sample(record, self._config, draw.generator(self._seed)), "name": record.name}


def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """`images` is uint8 (N, S, S, 3) RGB, and `masks` uint8 (N, planes, S, S) with a bit for each map."""
    return {
        "images": np.stack([sample["image"] for sample in samples]),
        "masks": np.stack([sample["masks"] for sample in samples]),
        "names": [sample["name"] for sample in samples],
    }


def sample_bytes(config: TrainData) -> int:
    return config.img_size**2 * (3 + config.kernel_num // 8 + 1)
