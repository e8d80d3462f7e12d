"""The original's augmentation, with scale, flip, rotation and crop composed into one affine map.

A map is a (2, 3) matrix from the image's x, y to the crop's, with pixel centres at whole numbers. Warping
once touches only the crop's pixels, and polygons go through the same matrix instead of being resampled.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from psenet.configs.schema.data import TrainData
from psenet.datasets.records import Instance, Record

Affine = NDArray[np.float64]

SCALES = (0.7, 1.3)
ASPECTS = (0.9, 1.1)
MAX_DEGREES = 10.0
AIMED_CROPS = 5 / 8
MAX_BRIGHTNESS_CHANGE = 32 / 255
MAX_SATURATION_CHANGE = 0.5

_LUMA = np.array([0.299, 0.587, 0.114])


def recycle_image_memory() -> None:
    """Have glibc reuse the memory of images. Else faulting in fresh pages takes a third of a sample's time.

    It keeps freed blocks up to the size of the largest that it has unmapped, which can be 32 MiB at most.
    """
    np.empty(31 * 2**20, np.uint8)


class Crop(NamedTuple):
    """An augmented square of a record, with S = `img_size`. Points are x, y in the crop's pixels."""

    #: (S, S, 3) RGB.
    image: NDArray[np.uint8]
    #: (points, 2) for each word, whether it lies in the crop or not, and whether it is ignored.
    polygons: list[NDArray[np.float32]]
    ignore: list[bool]
    #: The corners (4, 2) of the record's image. What lies outside is padding.
    footprint: NDArray[np.float64]


def augment(record: Record, config: TrainData, rng: np.random.Generator) -> Crop:
    """Crops and augments a record, with no randomness but `rng`'s."""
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

    corners = np.array([(0, 0), (width - 1, 0), (width - 1, height - 1), (0, height - 1)])
    polygons = [transform(word.polygon, affine).astype(np.float32) for word in record.instances]
    return Crop(image, polygons, [word.ignore for word in record.instances], transform(corners, affine))


def transform(points: NDArray, affine: Affine) -> NDArray[np.float64]:
    """Maps (points, 2) as x, y."""
    return points @ affine[:, :2].T + affine[:, 2]


def central_view(size: tuple[int, int], short_size: int, crop: int) -> Affine:
    """Scales an image of `size` (width, height) to `short_size`, and crops its middle."""
    canvas = np.round(np.multiply(size, short_size / min(size)))
    return _cropped(_resized(size, canvas), np.maximum(canvas - crop, 0) // 2)


def random_view(
    size: tuple[int, int],
    instances: Sequence[Instance],
    rng: np.random.Generator,
    *,
    short_size: int,
    crop: int,
    flip: bool,
    word_crops: float,
) -> Affine:
    """Scales, flips and rotates an image of `size` (width, height) onto a canvas, and crops a square."""
    scale = rng.uniform(*SCALES) * short_size / min(size)
    stretch = np.sqrt(rng.uniform(*ASPECTS))
    canvas = np.round(np.multiply(size, (scale / stretch, scale * stretch)))
    affine = _resized(size, canvas)
    if flip and rng.random() < 0.5:
        affine = _then(affine, np.array([[-1, 0, canvas[0] - 1], [0, 1, 0]]))
    degrees = rng.uniform(-MAX_DEGREES, MAX_DEGREES)
    affine = _then(affine, cv2.getRotationMatrix2D(((canvas - 1) / 2).tolist(), degrees, 1))

    slack = np.maximum(canvas - crop, 0)
    # Only what lies in the image can be aimed at.
    visible = [word for word in instances if _touches(word.polygon, size)]
    legible = [word for word in visible if not word.ignore]
    if legible and rng.random() < word_crops:
        points = legible[rng.integers(len(legible))].polygon
        low, high = _corners_around(transform(points.clip(0, size), affine), crop, slack)
    elif visible and rng.random() < AIMED_CROPS:
        points = np.concatenate([word.polygon for word in visible])
        low, high = _corners_towards(transform(points.clip(0, size), affine), crop, slack)
    else:
        low, high = np.zeros(2), slack
    return _cropped(affine, low + rng.random(2) * (high - low))


def warp(image: NDArray[np.uint8], affine: Affine, crop: int) -> NDArray[np.uint8]:
    """Returns (crop, crop, 3), black where the image does not reach."""
    return cv2.warpAffine(image, affine, (crop, crop), flags=cv2.INTER_LINEAR)


def jitter_colours(image: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Changes the brightness and saturation of an RGB image. Both are linear, so one matrix does it."""
    brightness = 1 + rng.uniform(-MAX_BRIGHTNESS_CHANGE, MAX_BRIGHTNESS_CHANGE)
    saturation = 1 + rng.uniform(-MAX_SATURATION_CHANGE, MAX_SATURATION_CHANGE)
    return cv2.transform(image, brightness * (saturation * np.eye(3) + (1 - saturation) * _LUMA))


def _corners_towards(text: NDArray, crop: int, slack: NDArray) -> tuple[NDArray, NDArray]:
    """The range of top left corners whose crop ends inside the box around all text, as in the original."""
    return (text.min(axis=0) - crop).clip(0, slack), (text.max(axis=0) - crop).clip(0, slack)


def _corners_around(word: NDArray, crop: int, slack: NDArray) -> tuple[NDArray, NDArray]:
    """The range of top left corners whose crop holds the word, or lies within a word that is larger."""
    low, high = np.sort([word.min(axis=0), word.max(axis=0) - (crop - 1)], axis=0)
    # Stay on the canvas where that is possible. Rotation can carry a word off it.
    return np.clip(0, low, high), np.clip(slack, low, high)


def _touches(polygon: NDArray, size: tuple[int, int]) -> bool:
    left, top, width, height = cv2.boundingRect(np.asarray(polygon, np.float32))
    return -width < left < size[0] and -height < top < size[1]


def _resized(size: tuple[int, int], canvas: NDArray) -> Affine:
    scales = canvas / size
    return np.column_stack([np.diag(scales), (scales - 1) / 2])


def _cropped(affine: Affine, corner: NDArray) -> Affine:
    return _then(affine, np.column_stack([np.eye(2), -corner]))


def _then(first: Affine, second: Affine) -> Affine:
    return second @ np.vstack([first, (0, 0, 1)])
