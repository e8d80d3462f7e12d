"""Reading order: rows from the text's top to its bottom, and each from left to right, however the page lies."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import ArrayLike

from psenet.models.postprocess import Detection

#: Text runs downwards if more shapes are so many times as high as wide than are so many times as wide as high.
_TALL, _WIDE = 3, 1.5


def in_reading_order(detections: Sequence[Detection]) -> list[Detection]:
    """Rows may slant, as in a scan that is askew. Columns of running text are not told apart: `lines` does that."""
    level = levelling(reading_angle(detections))
    return [detections[index] for index in by_rows(boxes_of([found.polygon @ level for found in detections]))]


def reading_angle(detections: Sequence[Detection], pixel: ArrayLike = (1, 1)) -> float:
    """In radians, the way in which most of the text runs. Turned level by it, columns of characters are rows.

    `pixel` has the width and the height of one.
    """
    polygons = [found.polygon * np.asarray(pixel, np.float32) for found in detections]
    angle = upright_angle(detections, page_slant(polygons))
    level = levelling(angle)
    left, top, right, bottom = boxes_of([polygon @ level for polygon in polygons]).T
    width, height = right - left, bottom - top
    is_tall = height > _TALL * width
    if not is_tall.all():  # a 1 is as thin as a column, but no higher than its neighbours
        is_tall &= height > _WIDE * np.median(height[~is_tall])
    runs_down = np.sum(is_tall) > np.sum(width > _WIDE * height)
    return angle + math.pi / 2 if runs_down else angle


def upright_angle(detections: Sequence[Detection], slant: float) -> float:
    """The `slant`, plus the quarter turns by which most letters are turned, as far as the model tells."""
    up = sum((found.up for found in detections if found.up is not None), np.array([0, -0.01]))
    return nearest_upright(slant, up)


def nearest_upright(angle: float, up: np.ndarray) -> float:
    """`angle` plus so many quarter turns that the top of text at that angle is nearest to the vector `up`."""
    return angle + round((math.atan2(up[0], -up[1]) - angle) / (math.pi / 2)) * math.pi / 2


def boxes_of(polygons: Sequence[np.ndarray]) -> np.ndarray:
    """Float64 (n, 4): left, top, right and bottom."""
    return np.array([[*polygon.min(axis=0), *polygon.max(axis=0)] for polygon in polygons], float).reshape(-1, 4)


def by_rows(boxes: np.ndarray) -> list[int]:
    lefts, bands = boxes[:, 0].tolist(), boxes[:, 1::2].tolist()
    rows: list[list[int]] = []
    # A row is as high as its lowest word, so that a tall one does not join the rows beside it.
    row_top = row_bottom = -math.inf
    for index in sorted(range(len(bands)), key=lambda index: sum(bands[index])):
        top, bottom = bands[index]
        joins = min(bottom, row_bottom) - max(top, row_top) > min(bottom - top, row_bottom - row_top) / 2
        if not joins:
            rows.append([])
        if not joins or bottom - top < row_bottom - row_top:
            row_top, row_bottom = top, bottom
        rows[-1].append(index)
    return [index for row in rows for index in sorted(row, key=lefts.__getitem__)]


def levelling(angle: float) -> np.ndarray:
    """`points @ levelling(angle)` makes what ran at that angle horizontal."""
    return np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])


def page_slant(polygons: Sequence[np.ndarray]) -> float:
    """The words' median angle to the horizontal in radians, within an eighth of a turn. Long words count more."""
    if not polygons:
        return 0.0
    rectangles = [cv2.minAreaRect(np.asarray(polygon, np.float32)) for polygon in polygons]
    angles = np.array([(angle + 45) % 90 - 45 for _, _, angle in rectangles])
    order = angles.argsort()
    lengths = np.cumsum([max(rectangles[index][1]) for index in order])
    return math.radians(angles[order[np.searchsorted(lengths, lengths[-1] / 2)]])
