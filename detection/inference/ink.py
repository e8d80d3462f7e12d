"""Marks like letters on a plain ground. Finding them takes a fraction of the time of a pass of the network."""

from itertools import product

import cv2
import numpy as np

#: An image is of plain paper if this share of it lies within so many grey levels of its median.
_PAPER_SHARE, _PAPER_LEVELS = 0.6, 20
#: In grey levels: how far ink lies from its ground, and how little the ground itself varies.
_INK, _PLAIN = 50, 12
#: The ground is the median of so many samples each way, which lie so many pixels apart.
_SAMPLES, STEP = 11, 6
#: So many marks side by side are print. One alone may be dirt.
_IN_A_ROW = 4
#: The size of a page's print is told by at least so many marks, of at least this many pixels.
_FEWEST_MARKS, _LEAST_SIZE = 50, 4


def is_plain_paper(image: np.ndarray) -> bool:
    step = max(max(image.shape[:2]) // 256, 1)
    green = image[::step, ::step, 1]
    return bool(np.mean(np.abs(green - np.median(green)) <= _PAPER_LEVELS) >= _PAPER_SHARE)


def find_marks(image: np.ndarray) -> np.ndarray:
    """Their boxes (n, 4) in a uint8 RGB image, as left, top, width and height. Dots and level rules are left out."""
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    ground = cv2.medianBlur(np.ascontiguousarray(grey[::STEP, ::STEP]), _SAMPLES)
    contrast = cv2.absdiff(grey, cv2.resize(ground, grey.shape[::-1]))
    is_plain = cv2.blur((contrast[::STEP, ::STEP] < _PLAIN).astype(np.float32), (_SAMPLES, _SAMPLES)) > 0.5
    stats = cv2.connectedComponentsWithStats((contrast > _INK).view(np.uint8))[2][1:]
    marks, (width, height, area) = stats[:, :4], stats[:, 2:].T
    is_dot = (area > 0.75 * width * height) & (2 * width > height)
    return marks[(width < 8 * height) & ~is_dot & is_plain[cells_of(marks)]]


def cells_of(marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of their middles, in a map with a cell for each `STEP` pixels."""
    left, top, width, height = marks.T
    return (top + height // 2) // STEP, (left + width // 2) // STEP


def in_rows(marks: np.ndarray) -> np.ndarray:
    """Those that have several others close beside them, or above and below them."""
    crowded = np.zeros(len(marks), bool)
    if len(marks):
        centres = (marks[:, :2] + marks[:, 2:] / 2) / np.median(marks[:, 3])
        for shape, shift in product(((6, 2), (2, 6)), (0, 0.5)):
            cells = np.floor(centres / shape + shift) @ (1, 2**20)
            _, cell_of, counts = np.unique(cells, return_inverse=True, return_counts=True)
            crowded |= counts[cell_of] >= _IN_A_ROW
    return marks[crowded]


def letter_height(image: np.ndarray) -> float | None:
    """Of a page's taller letters, which broken strokes hardly change. None if the image is no printed page."""
    if not is_plain_paper(image):
        return None
    marks = find_marks(image)
    heights = in_rows(marks[marks[:, 2:].max(axis=1) >= _LEAST_SIZE])[:, 3]
    return float(np.percentile(heights, 75)) if len(heights) >= _FEWEST_MARKS else None
