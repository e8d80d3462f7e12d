"""Ink on a piece of a page, and the boxes of the words in it."""

from collections.abc import Iterable, Sequence
from random import Random

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from psenet.datasets.generated import noise
from psenet.datasets.generated.fonts import Box, Line, Style, typeset

#: The side of a record, in pixels.
SIDE = 320
#: Ink is drawn this many times as fine, as a scanner sees it before the page is shrunk.
ZOOM = 2


class Sheet:
    """Positions are in the record's pixels, and may lie outside it. Only `ink` is at `ZOOM`."""

    def __init__(self, rng: Random, width: int = SIDE, height: int = SIDE) -> None:
        self.rng, self.width, self.height = rng, width, height
        #: Coverage from 0 to 255.
        self.ink = np.zeros((height * ZOOM, width * ZOOM), np.uint8)
        self.texts: list[str] = []
        self.boxes: list[Box] = []

    def write(
        self, words: Iterable[str], style: Style, left: float, right: float, baseline: float, align: float = 0
    ) -> tuple[float, float]:
        """Writes the words that fit, and returns where they start and end. `align` is 0.5 to centre them."""
        if (line := typeset(words, style, right - left, ZOOM)) is None:
            return left, left
        if style.by_hand:
            line = _wavering(line, style.height, self.rng)
        x = round(left * ZOOM + align * ((right - left) * ZOOM - line.ink.shape[1]))
        y = round(baseline * ZOOM) - line.baseline
        self._press(line.ink, x, y)
        # As in word-level document sets, a box has a margin, and is not much lower than a capital.
        beside, around = 0.85 + 0.07 * style.height, 1.15 + 0.08 * style.height
        highest, lowest = line.baseline - 0.85 * style.height * ZOOM, line.baseline
        for text, (x0, y0, x1, y1) in line.words:
            y0, y1 = (y + min(y0, highest)) / ZOOM, (y + max(y1, lowest)) / ZOOM
            self.texts.append(text)
            self.boxes.append(((x + x0) / ZOOM - beside, y0 - around, (x + x1) / ZOOM + beside, y1 + around))
        return x / ZOOM, (x + line.ink.shape[1]) / ZOOM

    def rule(self, left: float, top: float, right: float, bottom: float, thickness: float, dash: float = 0) -> None:
        """A level or upright line. `dash` is the length of its dashes and of their gaps."""
        area = self.area((left, top, right + thickness, bottom + thickness))
        if dash:
            area = area if right - left > bottom - top else area.T
            area[:, np.arange(area.shape[1]) // max(round(dash * ZOOM), 2) % 2 == 0] = 255
        else:
            area[:] = 255

    def frame(self, box: Box, thickness: float) -> None:
        left, top, right, bottom = box
        for y in (top, bottom):
            self.rule(left, y, right, y, thickness)
        for x in (left, right):
            self.rule(x, top, x, bottom, thickness)

    def stroke(self, points: ArrayLike, thickness: float, closed: bool = False) -> None:
        cv2.polylines(self.ink, [_fine(points)], closed, 255, max(round(thickness * ZOOM), 1))

    def fill(self, points: ArrayLike, coverage: int = 255) -> None:
        cv2.fillPoly(self.ink, [_fine(points)], coverage)

    def invert(self, box: Box) -> None:
        """Makes it white on black. Strokes are thickened, or a photocopy would close them."""
        if (area := self.area(box)).size:
            area[:] = ~cv2.dilate(area, np.ones((2, 2), np.uint8))

    def area(self, box: Box) -> NDArray[np.uint8]:
        """A view of the ink in `box`, as far as that is on the sheet."""
        return window(self.ink, box, ZOOM)

    def paste(self, other: "Sheet", left: int, top: int, turns: int = 0) -> None:
        """Adds the ink and words of `other`, after so many quarter turns anticlockwise."""
        boxes, width, height = other.boxes, other.width, other.height
        for _ in range(turns):
            boxes, width, height = [(y0, width - x1, y1, width - x0) for x0, y0, x1, y1 in boxes], height, width
        self._press(np.rot90(other.ink, turns), left * ZOOM, top * ZOOM)
        self.texts += other.texts
        self.boxes += [(x0 + left, y0 + top, x1 + left, y1 + top) for x0, y0, x1, y1 in boxes]

    def trim(self, width: int) -> None:
        self.width, self.ink = width, self.ink[:, : width * ZOOM].copy()

    def corners(self) -> NDArray[np.float64]:
        """(words, 4, 2) as x, y, clockwise from the top left, with the centres of pixels at whole numbers."""
        return np.array(self.boxes).reshape(-1, 4)[:, [(0, 1), (2, 1), (2, 3), (0, 3)]] - 0.5

    def coverage(self) -> NDArray[np.uint8]:
        """The ink at the record's resolution."""
        return cv2.resize(self.ink, (self.width, self.height), interpolation=cv2.INTER_AREA)

    def _press(self, ink: NDArray[np.uint8], x: int, y: int) -> None:
        area = self.ink[max(y, 0) : max(y + ink.shape[0], 0), max(x, 0) : max(x + ink.shape[1], 0)]
        np.maximum(area, ink[max(-y, 0) :, max(-x, 0) :][: area.shape[0], : area.shape[1]], out=area)


def window(image: NDArray[np.uint8], box: Sequence[float], zoom: int = 1) -> NDArray[np.uint8]:
    left, top, right, bottom = (max(round(edge * zoom), 0) for edge in box)
    return image[top:bottom, left:right]


def _fine(points: ArrayLike) -> NDArray[np.int32]:
    return np.multiply(points, ZOOM).astype(np.int32)


def _wavering(line: Line, height: float, rng: Random) -> Line:
    """Bends each letter in its own way, and finds the boxes again."""
    pad = round(height / 2)
    ink = cv2.copyMakeBorder(line.ink, pad, pad, pad, pad, cv2.BORDER_CONSTANT)
    gain = np.float32(height * rng.uniform(0.1, 0.2) / noise.DEVIATION)
    ys, xs = np.indices(ink.shape, np.float32)
    across, down = ((noise.field(rng, ink.shape, 16) - np.float32(128)) * gain for _ in range(2))
    ink = cv2.remap(ink, xs + across, ys + down, cv2.INTER_LINEAR)
    words: list[tuple[str, Box]] = []
    for text, (left, _, right, _) in line.words:
        start = max(round(left + pad / 2), 0)
        x, y, width, tall = cv2.boundingRect(ink[:, start : round(right + 1.5 * pad)])
        if width:
            words.append((text, (start + x, y, start + x + width, y + tall)))
    return Line(ink, line.baseline + pad, words)
