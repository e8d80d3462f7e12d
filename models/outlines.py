"""The polygon of one word, for each `test_cfg.bbox_type`.

A word is its horizontal runs of pixels: int32 (runs, first and last, x and y). Polygons are float32 and clockwise, and
rectangles start at their top left corner.
"""

import math

import cv2
import numpy as np

_FROM_CORNER = [np.roll(np.arange(4), -first) for first in range(4)]
#: Pixels that spread so many times as far one way as the other have a clear axis.
_ELONGATED = 2
#: The most that a fitted rectangle cuts off at a side, as a share of the word's height.
_MOST_CUT = 0.15


def enclosing_rectangle(runs: np.ndarray) -> np.ndarray:
    return from_top_left(cv2.boxPoints(cv2.minAreaRect(runs.reshape(-1, 2))))


def fitted_rectangle(runs: np.ndarray) -> np.ndarray:
    """It has the pixels' centre and spread. An enclosing one grows and tilts with every bump on their edge."""
    ends = runs.reshape(-1, 2)
    mask, corner = _mask(runs)
    moments = cv2.moments(mask, binaryImage=True)
    centre = np.array([moments["m10"], moments["m01"]]) / moments["m00"] + corner
    xx, xy, yy = (moments[key] / moments["m00"] for key in ("mu20", "mu11", "mu02"))

    mean, difference = (xx + yy) / 2, math.hypot((xx - yy) / 2, xy)
    has_axis = mean + difference > _ELONGATED**2 * (mean - difference)
    angle = math.atan2(2 * xy, xx - yy) / 2 if has_axis else math.radians(cv2.minAreaRect(ends)[2])
    axes = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])

    variances = (axes @ [[xx, xy], [xy, yy]] * axes).sum(axis=1)
    half = (np.sqrt(12 * variances + 1) - 1) / 2  # n pixels in a row have the variance (n² - 1) / 12
    places = (ends - centre) @ axes.T
    first, last = places.min(axis=0), places.max(axis=0)
    cut = _MOST_CUT * min(last - first)
    low, high = (-half).clip(first, first + cut), half.clip(last - cut, last)
    corners = np.array([low, (high[0], low[1]), high, (low[0], high[1])])
    return from_top_left((corners @ axes + centre).astype(np.float32))


def boundary(runs: np.ndarray) -> np.ndarray:
    mask, corner = _mask(runs)
    (contour,), _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE, offset=corner)
    if len(contour) < 3:  # a straight line, one pixel thick
        return enclosing_rectangle(runs)
    return contour[::-1, 0].astype(np.float32)


OUTLINES = {"rect": enclosing_rectangle, "fitted": fitted_rectangle, "poly": boundary}


def _mask(runs: np.ndarray) -> tuple[np.ndarray, tuple[int, int]]:
    """With the x and y of its corner."""
    left, top, width, height = cv2.boundingRect(runs.reshape(-1, 2))
    mask = cv2.polylines(np.zeros((height, width), np.uint8), runs - np.array([left, top], np.int32), False, 1)
    return mask, (left, top)


def from_top_left(corners: np.ndarray) -> np.ndarray:
    return corners.take(_FROM_CORNER[(corners[:, 0] + corners[:, 1]).argmin()], axis=0)
