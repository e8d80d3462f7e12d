"""Augmentation: the user's transforms, and then the original's scale, flip, rotation and crop as one affine map.

A map is a (2, 3) matrix from the image's x, y to the crop's, with pixel centres at whole numbers. Warping
once touches only the crop's pixels, and polygons go through the same matrix instead of being resampled.
"""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from psenet.configs.loader.draft import Draft
from psenet.configs.loader.typed import build_section
from psenet.configs.schema.data import Augmentation, TrainData
from psenet.datasets.limits import MAX_COORDINATE
from psenet.datasets.records import Instance, Record
from psenet.datasets.sources.custom import import_class
from psenet.errors import ConfigError
from psenet.system.logs import counted
from psenet.system.user_code import import_function

Affine = NDArray[np.float64]

AIMED_CROPS = 5 / 8
_KEY = "data.train.transforms"
_LUMA = np.array([0.299, 0.587, 0.114])
#: Of the samples that are recoloured: the share that become negatives, and the share whose channels change places.
_INVERTED = 0.2
_SHUFFLED = 0.5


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
    #: Each word's `Instance.text_line`.
    text_lines: list[int | None]


def prepare(train: TrainData) -> TrainData:
    """The section as `augment` needs it, with the user's transforms checked. Calling it twice changes nothing.

    A `module:Class` section is loaded with its augmentation keys among the class's arguments. This takes back
    those that the constructor has no use for.
    """
    if ":" in train.type:
        _, theirs = import_class(train, "data.train")
        ours = {name: value for name, value in train.arguments if name not in theirs}
        checked = build_section(Augmentation, ours, "data.train.", Draft({}, "config"))
        train = replace(train, arguments=tuple(theirs.items()), **{name: getattr(checked, name) for name in ours})
    for name in train.transforms:
        signature = inspect.signature(import_function(name, _KEY))
        try:
            signature.bind("image", "polygons", "rng")
        except TypeError:
            raise ConfigError(f"{_KEY}: {name} takes {signature}. Have it take (image, polygons, rng).") from None
    return train


def augment(record: Record, config: TrainData, rng: np.random.Generator) -> Crop:
    """Crops and augments a record, with no randomness but `rng`'s."""
    for name in config.transforms:
        record = _apply_transform(name, record, rng)
    height, width = record.image.shape[:2]
    crop = config.img_size
    if config.is_transform:
        affine = random_view((width, height), record.instances, config, rng)
        image = jitter_colours(warp(record.image, affine, crop), config, rng)
        if config.recolour and rng.random() < config.recolour:
            image = recolour(image, rng)
    else:
        affine = central_view((width, height), int(config.short_size), crop)
        image = warp(record.image, affine, crop)

    corners = np.array([(0, 0), (width - 1, 0), (width - 1, height - 1), (0, height - 1)])
    polygons = [transform(word.polygon, affine).astype(np.float32) for word in record.instances]
    ignore = [word.ignore for word in record.instances]
    return Crop(image, polygons, ignore, transform(corners, affine), [word.text_line for word in record.instances])


def _apply_transform(name: str, record: Record, rng: np.random.Generator) -> Record:
    # Copies, since a source may keep its arrays and a transform may work in place.
    given = [np.array(word.polygon, np.float32) for word in record.instances]
    result = import_function(name, _KEY)(record.image.copy(), list(given), rng)
    place = f"{_KEY}: for {record.name}, {name} returned"
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ConfigError(f"{place} a {type(result).__name__}. Return the pair (image, polygons).")
    image, polygons = result
    if not (isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.shape[2:] == (3,) and image.size):
        found = f"{image.dtype} of shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
        raise ConfigError(f"{place} an image that is {found}. Return a uint8 array of shape (height, width, 3).")
    try:
        polygons = list(polygons)
        shapes = [None if polygon is None else _points(polygon) for polygon in polygons]
    except (TypeError, ValueError):
        raise ConfigError(
            f"{place} the polygons {polygons!r:.200}. "
            f"Return a list of arrays of shape (points, 2), with coordinates within {MAX_COORDINATE:,} pixels."
        ) from None
    flags = _ignore_flags(given, [word.ignore for word in record.instances], polygons)
    if flags is None:
        raise ConfigError(
            f"{place} {counted(len(polygons), 'polygon')} for {len(given)}, "
            "and there is no telling which of them are ignored "
            "words. Return one for each that it is given, in the same order, with None for one to drop."
        )
    words = tuple(Instance(shape, flag) for shape, flag in zip(shapes, flags, strict=True) if shape is not None)
    return Record(record.name, np.ascontiguousarray(image), words)


def _points(polygon: Any) -> NDArray[np.float32]:
    points = np.array(polygon, np.float32)
    if points.shape[1:] != (2,) or not np.abs(points).max() <= MAX_COORDINATE:
        raise ValueError
    return points


def _ignore_flags(given: list[NDArray], flags: list[bool], returned: list[Any]) -> list[bool] | None:
    """The flags of the polygons that a transform returned, or None where they would be a guess."""
    if not any(flags):
        return [False] * len(returned)
    positions = {id(polygon): position for position, polygon in enumerate(given)}
    if all(id(polygon) in positions for polygon in returned):
        return [flags[positions[id(polygon)]] for polygon in returned]
    in_order = all(positions.get(id(polygon), position) == position for position, polygon in enumerate(returned))
    return flags if in_order and len(returned) == len(given) else None


def transform(points: NDArray, affine: Affine) -> NDArray[np.float64]:
    """Maps (points, 2) as x, y."""
    return points @ affine[:, :2].T + affine[:, 2]


def central_view(size: tuple[int, int], short_size: int, crop: int) -> Affine:
    """Scales an image of `size` (width, height) to `short_size`, and crops its middle."""
    canvas = np.round(np.multiply(size, short_size / min(size)))
    return _cropped(_resized(size, canvas), np.maximum(canvas - crop, 0) // 2)


def random_view(
    size: tuple[int, int], instances: Sequence[Instance], config: TrainData, rng: np.random.Generator
) -> Affine:
    """Scales, flips and rotates an image of `size` (width, height) onto a canvas, and crops a square."""
    crop = config.img_size
    scale = _draw(config.scale, rng, around=1) * int(config.short_size) / min(size)
    stretch = np.sqrt(_draw(config.aspect, rng, around=1))
    canvas = np.round(np.multiply(size, (scale / stretch, scale * stretch))).clip(min=1)
    affine = _resized(size, canvas)
    if config.flip and rng.random() < 0.5:
        affine = _then(affine, np.array([[-1, 0, canvas[0] - 1], [0, 1, 0]]))
    degrees = _draw(config.rotate, rng, around=0)
    affine = _then(affine, cv2.getRotationMatrix2D(((canvas - 1) / 2).tolist(), degrees, 1))

    slack = np.maximum(canvas - crop, 0)
    # Only what lies in the image can be aimed at.
    visible = [word for word in instances if _touches(word.polygon, size)]
    legible = [word for word in visible if not word.ignore]
    if config.random_crops and rng.random() < config.random_crops:
        low, high = np.zeros(2), slack
    elif legible and rng.random() < config.word_crops:
        points = legible[rng.integers(len(legible))].polygon
        low, high = _corners_around(transform(points.clip(0, size), affine), crop, slack)
    elif visible and rng.random() < AIMED_CROPS:
        points = np.concatenate([word.polygon for word in visible])
        low, high = _corners_towards(transform(points.clip(0, size), affine), crop, slack)
    else:
        low, high = np.zeros(2), slack
    affine = _cropped(affine, low + rng.random(2) * (high - low))
    if config.quarter_turns and rng.random() < config.quarter_turns:
        middle = (crop - 1) / 2
        affine = _then(affine, cv2.getRotationMatrix2D((middle, middle), 90 * int(rng.integers(1, 4)), 1))
    return affine


def warp(image: NDArray[np.uint8], affine: Affine, crop: int) -> NDArray[np.uint8]:
    """Returns (crop, crop, 3), black where the image does not reach."""
    return cv2.warpAffine(image, affine, (crop, crop), flags=cv2.INTER_LINEAR)


def jitter_colours(image: NDArray[np.uint8], config: Augmentation, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Changes the brightness and saturation of an RGB image. Both are linear, so one matrix does it."""
    brightness = _draw(config.brightness, rng, around=1)
    saturation = _draw(config.saturation, rng, around=1)
    return cv2.transform(image, brightness * (saturation * np.eye(3) + (1 - saturation) * _LUMA))


def recolour(image: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.uint8]:
    """Gives an RGB image other tones and hues, so that a model cannot know words by the colours of its few signs."""
    tones = np.linspace(0, 1, 256) ** np.exp(rng.uniform(-0.45, 0.45))
    tones = 0.5 + (tones - 0.5) * rng.uniform(0.6, 1.3)
    if rng.random() < _INVERTED:
        tones = 1 - tones
    channels = rng.permutation(3) if rng.random() < _SHUFFLED else np.arange(3)
    return cv2.transform(cv2.LUT(image, np.rint(255 * tones.clip(0, 1)).astype(np.uint8)), np.eye(3)[channels])


def _draw(spread: float | tuple[float, ...], rng: np.random.Generator, around: float) -> float:
    """It draws even from an empty range, so that turning one step off leaves the others as they were."""
    return rng.uniform(spread[0], spread[1]) if isinstance(spread, tuple) else around + rng.uniform(-spread, spread)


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
