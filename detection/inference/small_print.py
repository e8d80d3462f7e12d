"""Where to look again in an image that was shrunk for the network: at marks like letters that nothing explains.

Running the network on all of a large image at its full size would cost many times the first pass, mostly for blank
paper or for leaves and gravel.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from psenet.datasets.text_sizes import text_height
from psenet.detection.inference import ink
from psenet.models.postprocess import Detection, Size

#: The heights of a letter, in the network's pixels, below which it is lost, and which a second look gives it.
_LOST_BELOW, _WELL_SEEN = 6.5, 10
#: An image that was shrunk less than to this scale has lost nothing.
_SHRUNK = 0.7
#: Below this height in the image's own pixels, no scale brings a letter back.
_LEAST_HEIGHT = 7
#: A letter has at least this share of its word's height. Around lower ones, a find is a blot of several words.
_LETTER = 0.35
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
    marks = _lost_marks(image, _LOST_BELOW / scale, found)
    in_rows = ink.in_rows(marks)
    if not len(in_rows):
        return None
    height = float(np.percentile(in_rows[:, 3], 30))
    wanted = _WELL_SEEN / height
    windows = _windows(marks, image.shape[:2], round(_CELL / wanted))
    allowed = math.sqrt(most_pixels / sum(width * height for _, _, width, height in windows))
    return Look(min(wanted, allowed), windows, is_limited=height * allowed < _LOST_BELOW)


def _lost_marks(image: np.ndarray, highest: float, found: Sequence[Detection]) -> np.ndarray:
    """The small ones that are no letters of the words that were `found`."""
    word_heights = np.full(image[:: ink.STEP, :: ink.STEP].shape[:2], np.inf, np.float32)
    for word in found:
        cv2.fillPoly(word_heights, [(word.polygon / ink.STEP).astype(np.int32)], float(text_height(word.polygon)))
    marks = ink.find_marks(image)
    heights = marks[:, 3]
    is_explained = heights > _LETTER * word_heights[ink.cells_of(marks)]
    return marks[(heights >= _LEAST_HEIGHT) & (heights < highest) & ~is_explained]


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
