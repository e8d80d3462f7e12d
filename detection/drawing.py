"""Pictures of what training sees: the labels on the whole image, an augmented sample, and its kernels."""

import re
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from psenet.configs.schema import Config, ModelConfig, TrainData
from psenet.datasets.formats.labels import image_stem
from psenet.datasets.images import encode_png
from psenet.datasets.loading.order import Draw
from psenet.datasets.records import Record, Records
from psenet.detection.samples import make_sample
from psenet.errors import StorageError
from psenet.models.families import family_of

_WORD, _IGNORED = (0, 230, 0), (255, 60, 60)
_MIN_SIDE = 512


def draw_samples(records: Records, config: Config, folder: Path, count: int) -> int:
    """Saves pictures of `count` records, spread evenly, and returns how many could be loaded."""
    drawn = 0
    for index in np.unique(np.linspace(0, len(records) - 1, min(count, len(records)), dtype=int)).tolist():
        try:
            record = records[index]
        except Exception:  # the check has reported it
            continue
        picture = _picture(
            record, config.data.train, config.model, Draw(index, 0, index).generator(config.train_cfg.seed)
        )
        stem = re.sub(r"[^\w-]+", "_", image_stem(record.name))[:60]  # a name comes from the labels, and is no path
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{index:06d}_{stem}.png").write_bytes(encode_png(picture))
        except OSError as error:
            raise StorageError(
                f"--draw {folder}: cannot write there ({error.strerror}). Choose another folder."
            ) from error
        drawn += 1
    return drawn


def _picture(record: Record, config: TrainData, model: ModelConfig, rng: np.random.Generator) -> NDArray[np.uint8]:
    side = max(config.img_size, _MIN_SIDE)
    sample = make_sample(record, config, model, rng)
    image = cv2.resize(sample["image"], (side, side))
    planes = [cv2.resize(plane, (side, side), interpolation=cv2.INTER_NEAREST) for plane in sample["masks"]]
    counted, text, *kernels = family_of(model).regions(np.array(planes), config)

    for mask, colour in ((text & counted, _WORD), (text & (1 - counted), _IGNORED)):
        cv2.drawContours(image, cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0], -1, colour, 2)
    depth = np.mean([text, *kernels], axis=0)  # brightest in the smallest kernel
    maps = depth[..., None] * np.where(counted[..., None], (255, 255, 255), _IGNORED)
    return np.hstack([_labelled(record, side), image, maps.astype(np.uint8)])


def _labelled(record: Record, side: int) -> NDArray[np.uint8]:
    height, width = record.image.shape[:2]
    scale = min(side / height, 2 * side / width)
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    image = cv2.resize(record.image, size, interpolation=cv2.INTER_AREA)
    for word in record.instances:
        points = np.rint(word.polygon * scale).astype(np.int32)
        cv2.polylines(image, [points], True, _IGNORED if word.ignore else _WORD, 2)
    return np.pad(image, ((0, side - size[1]), (0, 0), (0, 0)))
