"""Where to look again in an image that was shrunk for the network: at marks like letters that nothing explains.

Running the network on all of a large image at its full size would cost many times the first pass, mostly for blank
paper or for leaves and gravel. Finding marks costs a fraction of it.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np

from psenet.datasets.text_sizes import text_height
from psenet.models.postprocess import Detection, Size

#: The heights of a letter, in the network's pixels, below which it is lost, and which a second look gives it.
_LOST_BELOW, _WELL_SEEN = 6.5, 10
#: An image that was shrunk less than to this scale has lost nothing.
_SHRUNK = 0.7
#: Below this height in the image's own pixels, no scale brings a letter back.
_LEAST_HEIGHT = 7
#: In grey levels: how far ink lies from its ground, and how little the ground itself varies.
_INK, _PLAIN = 50, 12
#: The ground is the median of so many samples each way, which lie so many pixels apart.
_SAMPLES, _STEP = 11, 6
#: A letter has at least this share of its word's height. Around lower ones, a find is a blot of several words.
_LETTER = 0.35
#: So many marks side by side are print. One alone may be dirt.
_IN_A_ROW = 4
#: Windows are made of cells of this side, in the network's pixels.
_CELL = 96


class Look(NamedTuple):
    scale: float
    #: Each has its left, top, width and height in the image's pixels. They do not overlap.
    windows: list[tuple[int, int, int, int]]
    #: Whether `scale` is too low for the print, since the windows would have had too many pixels.
    is_limited: bool


def plan_look(image: np.ndarray, scale: float, found: Sequence[Detection], most_pixels: int) -> Look | None:
    """None if a pass at `scale` over the uint8 RGB `image` can have lost no print beside what it has `found`."""
    if scale > _SHRUNK:
        return None
    marks = _marks(image, _LOST_BELOW / scale, found)
    in_rows = marks[_in_rows(marks)]
    if not len(in_rows):
        return None
    height = float(np.percentile(in_rows[:, 3], 30))
    wanted = _WELL_SEEN / height
    windows = _windows(marks, image.shape[:2], round(_CELL / wanted))
    allowed = math.sqrt(most_pixels / sum(width * height for _, _, width, height in windows))
    return Look(min(wanted, allowed), windows, is_limited=height * allowed < _LOST_BELOW)


def _marks(image: np.ndarray, highest: float, found: Sequence[Detection]) -> np.ndarray:
    """The boxes (n, 4), as left, top, width and height, of small pieces of ink on a plain ground."""
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    ground = cv2.medianBlur(np.ascontiguousarray(grey[::_STEP, ::_STEP]), _SAMPLES)
    contrast = cv2.absdiff(grey, cv2.resize(ground, grey.shape[::-1]))
    is_plain = cv2.blur((contrast[::_STEP, ::_STEP] < _PLAIN).astype(np.float32), (_SAMPLES, _SAMPLES)) > 0.5
    word_heights = np.full(is_plain.shape, np.inf, np.float32)
    for word in found:
        cv2.fillPoly(word_heights, [(word.polygon / _STEP).astype(np.int32)], float(text_height(word.polygon)))

    stats = cv2.connectedComponentsWithStats((contrast > _INK).view(np.uint8))[2][1:]
    left, top, width, height, area = stats.T
    at = (top + height // 2) // _STEP, (left + width // 2) // _STEP
    is_small = (height >= _LEAST_HEIGHT) & (height < highest) & (width < 8 * height)
    is_dot = (area > 0.75 * width * height) & (2 * width > height)
    is_explained = height > _LETTER * word_heights[at]
    return stats[is_small & ~is_dot & is_plain[at] & ~is_explained, :4]


def _in_rows(marks: np.ndarray) -> np.ndarray:
    """For each mark, whether several others stand close beside it, or above and below it."""
    crowded = np.zeros(len(marks), bool)
    if len(marks):
        centres = (marks[:, :2] + marks[:, 2:] / 2) / np.median(marks[:, 3])
        for shape, shift in product(((6, 2), (2, 6)), (0, 0.5)):
            cells = np.floor(centres / shape + shift) @ (1, 2**20)
            _, cell_of, counts = np.unique(cells, return_inverse=True, return_counts=True)
            crowded |= counts[cell_of] >= _IN_A_ROW
    return crowded


def _windows(marks: np.ndarray, size: Size, cell: int) -> list[tuple[int, int, int, int]]:
    """Around all the marks, with a cell to spare on each side."""
    height, width = size
    cells = np.zeros((-(-height // cell), -(-width // cell)), np.uint8)
    cells[marks[:, 1] // cell, marks[:, 0] // cell] = 1
    cells = cv2.dilate(cells, np.ones((3, 3), np.uint8))
    while True:
        stats = cv2.connectedComponentsWithStats(cells)[2][1:]
        if (stats[:, 2] * stats[:, 3] == stats[:, 4]).all():
            boxes = (stats[:, :4] * cell).tolist()
            return [(x, y, min(across, width - x), min(down, height - y)) for x, y, across, down in boxes]
        for x, y, across, down, _ in stats:
            cells[y : y + down, x : x + across] = 1
