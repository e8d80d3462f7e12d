"""Turns a record into a training sample."""

import numpy as np
from numpy.typing import NDArray

from psenet.configs.schema.data import TrainData
from psenet.datasets.augmentation import central_view, jitter_colours, random_view, transform, warp
from psenet.datasets.records import Instance, Record
from psenet.datasets.targets import draw_targets


def recycle_image_memory() -> None:
    """Have glibc reuse the memory of images. Else faulting in fresh pages takes a third of a sample's time.

    It keeps freed blocks up to the size of the largest that it has unmapped, which can be 32 MiB at most.
    """
    np.empty(31 * 2**20, np.uint8)


def make_sample(record: Record, config: TrainData, rng: np.random.Generator) -> dict[str, NDArray[np.uint8]]:
    """Crops and augments a record, with no randomness but `rng`'s.

    With S = `img_size`, "image" is (S, S, 3) RGB, and "masks" is (planes, S, S), packed as
    `psenet.datasets.targets` describes.
    """
    height, width = record.image.shape[:2]
    crop = config.img_size
    if config.is_transform:
        affine = random_view(
            (width, height),
            record.instances,
            rng,
            short_size=config.short_size,
            crop=crop,
            flip=config.flip,
            word_crops=config.word_crops,
        )
        image = jitter_colours(warp(record.image, affine, crop), rng)
    else:
        affine = central_view((width, height), config.short_size, crop)
        image = warp(record.image, affine, crop)

    words = [Instance(transform(word.polygon, affine).astype(np.float32), word.ignore) for word in record.instances]
    corners = np.array([(0, 0), (width - 1, 0), (width - 1, height - 1), (0, height - 1)])
    masks = draw_targets(words, transform(corners, affine), (crop, crop), config.kernel_num, config.min_scale)
    return {"image": image, "masks": masks}
