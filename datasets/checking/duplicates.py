"""Finds the evaluation images that are training images too, even if renamed, resized or saved again.

Pages with a few words on white all look alike from afar. So thumbnails only pick the suspects, which are then
compared closely enough to tell one word from another.
"""

from collections.abc import Iterator
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from psenet.datasets.problems import Problem
from psenet.datasets.records import Records

#: Between thumbnails. The roughest resizing of small print leaves about 0.95.
_MIN_CORRELATION = 0.9
#: For each evaluation image, so that a set of like pages costs only so much more decoding.
_SUSPECTS = 3
_CLOSE_UP_PIXELS = 2048
_BLUR_PIXELS = 1.5
#: Shares of the contrast by which a copy may differ in any one spot. JPEG at quality 20 takes 0.08, and resizing
#: with no smoothing 0.21. Another number in 12-pixel print takes 0.2 or more.
_SAVED_AGAIN, _RESIZED = 0.14, 0.25
_MIN_CONTRAST = 64


def thumbnail(image: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Of an RGB image. The dot product of two is their correlation, or 0 if one is blank."""
    small = _shrunk(_shrunk(_grey(image), (256, 256)), (32, 32)).ravel()
    small -= small.mean()
    return small / max(float(np.linalg.norm(small)), 0.01)


class Duplicates:
    """Of one evaluation split. `remember` all its images, then `compare` each training image, and then `confirm`."""

    def __init__(self, records: Records, train: Records) -> None:
        self._records, self._train = records, train
        self._indices, self._thumbnails = list[int](), list[NDArray[np.float32]]()

    def remember(self, index: int, thumbnail: NDArray[np.float32]) -> None:
        self._indices.append(index)
        self._thumbnails.append(thumbnail)

    def compare(self, index: int, thumbnail: NDArray[np.float32]) -> None:
        thumbnails, suspects, correlations = self._table
        new = thumbnails @ thumbnail
        rows = np.flatnonzero(new > correlations.min(axis=1))
        weakest = rows, correlations[rows].argmin(axis=1)
        suspects[weakest], correlations[weakest] = index, new[rows]

    def confirm(self) -> Iterator[Problem]:
        for index, row in zip(self._indices, self._table[1], strict=True):
            if not (suspects := row[row >= 0].tolist()):
                continue
            image = _grey(self._records[index].image)
            distance, other = min((_distance(image, _grey(self._train[other].image)), other) for other in suspects)
            if distance <= 1:
                original = _place(self._train, other)
                message = f"it duplicates the training image {original}, which flatters the score. Remove one."
                yield Problem(_place(self._records, index), None, message, fatal=False)

    @cached_property
    def _table(self) -> tuple[NDArray[np.float32], NDArray[np.int64], NDArray[np.float64]]:
        """A row for each image: its thumbnail, the training images most like it, and how like it they are."""
        shape = len(self._indices), _SUSPECTS
        thumbnails = np.array(self._thumbnails, np.float32).reshape(-1, 32 * 32)
        return thumbnails, np.full(shape, -1), np.full(shape, _MIN_CORRELATION)


def _distance(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> float:
    """At most 1 for a copy."""
    sides = np.minimum(first.shape, second.shape)
    height, width = np.ceil(sides * min(1, _CLOSE_UP_PIXELS / sides.max())).astype(int).tolist()
    difference = _shrunk(first, (width, height)) - _shrunk(second, (width, height))
    contrast = max(int(np.ptp(first)), int(np.ptp(second)), _MIN_CONTRAST)
    tolerance = _SAVED_AGAIN if first.shape == second.shape else _RESIZED
    return float(np.abs(cv2.GaussianBlur(difference, (0, 0), _BLUR_PIXELS)).max()) / (tolerance * contrast)


def _grey(image: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def _shrunk(image: NDArray, size: tuple[int, int]) -> NDArray[np.float32]:
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA).astype(np.float32)


def _place(records: Records, index: int) -> str:
    return str(records.image_file(index) or records.name(index))
