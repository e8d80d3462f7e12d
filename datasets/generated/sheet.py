"""Ink on a piece of a page, and the words and lines in it."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from random import Random
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from psenet.datasets.generated import noise
from psenet.datasets.generated.fonts import Box, Line, Style, typeset
from psenet.datasets.generated.scripts import JOINED, Lettering

#: The side of a record, in pixels.
SIDE = 320
#: Ink is drawn this many times as fine, as a scanner sees it before the page is shrunk.
ZOOM = 2
#: Text on one baseline is one line, unless a rule parts it, or a gap of so many heights of a capital.
_WIDEST_SPACE = 1.6
#: On a sheet in another script, the share of the texts that are in Latin letters all the same.
_LATIN_TEXTS = 0.15


class Word(NamedTuple):
    text: str
    box: Box
    #: The number of the text that it was written with. `Sheet.lines` joins those.
    part: int
    #: By how many quarters its letters are turned anticlockwise.
    turns: int = 0


class _Part(NamedTuple):
    """Where the ink of one text lies."""

    left: float
    right: float
    baseline: float
    height: float


class Sheet:
    """Positions are in the record's pixels, and may lie outside it. Only `ink` is at `ZOOM`."""

    def __init__(self, rng: Random, width: int = SIDE, height: int = SIDE, lettering: Lettering | None = None) -> None:
        self.rng = rng
        self.width = width
        self.height = height
        self.lettering = lettering
        #: Coverage from 0 to 255.
        self.ink = np.zeros((height * ZOOM, width * ZOOM), np.uint8)
        self.words: list[Word] = []
        #: None for a line that was pasted, which nothing joins.
        self._parts: list[_Part | None] = []
        self._upright_rules: list[Box] = []

    @property
    def has_squares(self) -> bool:
        return self.lettering is not None and self.lettering.script.is_square

    def another(self, width: int, height: int, for_columns: bool = False) -> "Sheet":
        """A blank one in the same script. One `for_columns` is to be pasted after three turns."""
        return Sheet(self.rng, width, height, self.lettering and replace(self.lettering, for_columns=for_columns))

    def write(
        self, words: Iterable[str], style: Style, left: float, right: float, baseline: float, align: float = 0
    ) -> tuple[float, float]:
        """Writes the words that fit, and returns where they start and end. `align` is 0.5 to centre them."""
        in_columns = self.lettering is not None and self.lettering.for_columns
        if self.lettering and (in_columns or self.rng.random() > _LATIN_TEXTS):
            words = self.lettering.script.respell(words, self.rng)
            style = self._adapted(style)
        line = typeset(words, style, right - left, ZOOM, self.lettering)
        if line is None:
            return left, left
        if style.by_hand:
            line = _wavering(line, style.height, self.rng)
        x = round(left * ZOOM + align * ((right - left) * ZOOM - line.ink.shape[1]))
        y = round(baseline * ZOOM) - line.baseline
        self._press(line.ink, x, y)
        for text, box in line.words:
            ink = (np.add(box, (x, y, x, y)) / ZOOM).tolist()
            turns = int(in_columns and not text.isascii())
            self.words.append(Word(text, _with_margin(ink, baseline, style.height), len(self._parts), turns))
        start, end = x / ZOOM, (x + line.ink.shape[1]) / ZOOM
        self._parts.append(_Part(start, end, baseline, style.height))
        return start, end

    def decorate(self, signs: str, style: Style, left: float, right: float, baseline: float) -> None:
        """A row of typed signs that stands for a rule, and so is no text."""
        line = typeset(itertools.repeat(JOINED + signs), style, right - left, ZOOM)
        if line:
            self._press(line.ink, round(left * ZOOM), round(baseline * ZOOM) - line.baseline)

    def lines(self) -> list[int]:
        """For each word, a number that it shares with the others on its line."""
        line_of = list(range(len(self._parts)))
        written = sorted((part, number) for number, part in enumerate(self._parts) if part)
        for position, (part, number) in enumerate(written):
            for before, its_number in written[:position]:
                if self._are_one_line(before, part):
                    line_of[number] = line_of[its_number]
        return [line_of[word.part] for word in self.words]

    def rule(self, left: float, top: float, right: float, bottom: float, thickness: float, dash: float = 0) -> None:
        """A level or upright line. `dash` is the length of its dashes and of their gaps."""
        area = self.area((left, top, right + thickness, bottom + thickness))
        if bottom > top:
            self._upright_rules.append((left, top, right, bottom))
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
        self._press(np.rot90(other.ink, turns), left * ZOOM, top * ZOOM)
        for word, line in zip(other.words, other.lines(), strict=True):
            x0, y0, x1, y1 = word.box
            for width in (other.width, other.height, other.width)[:turns]:
                x0, y0, x1, y1 = y0, width - x1, y1, width - x0
            box = (x0 + left, y0 + top, x1 + left, y1 + top)
            self.words.append(Word(word.text, box, len(self._parts) + line, (word.turns + turns) % 4))
        self._parts += [None] * len(other._parts)

    def trim(self, width: int) -> None:
        self.width, self.ink = width, self.ink[:, : width * ZOOM].copy()

    def corners(self) -> NDArray[np.float64]:
        """(words, 4, 2) as x, y, clockwise from the letters' top left, with the centres of pixels at whole numbers."""
        boxes = np.array([word.box for word in self.words]).reshape(-1, 4)
        corners = boxes[:, [(0, 1), (2, 1), (2, 3), (0, 3)]] - 0.5
        order = (np.arange(4) - np.array([word.turns for word in self.words], int)[:, None]) % 4
        return np.take_along_axis(corners, order[..., None], axis=1)

    def coverage(self) -> NDArray[np.uint8]:
        """The ink at the record's resolution."""
        return cv2.resize(self.ink, (self.width, self.height), interpolation=cv2.INTER_AREA)

    def _adapted(self, style: Style) -> Style:
        """Thicker strokes would clog a square character, and those are often set far apart. Other letters join."""
        if not self.has_squares:
            return replace(style, tracking=0)
        is_upright = self.rng.random() < 0.9 or bool(self.lettering and self.lettering.for_columns)
        return replace(
            style,
            weight=0.3 * style.weight,
            tracking=3.5 * style.tracking,
            space=max(style.space, 0.8),
            stretch=max(style.stretch, 0.8),
            slant=-style.face.slant if is_upright else style.slant,
        )

    def _are_one_line(self, first: _Part, second: _Part) -> bool:
        lower, higher = sorted((first.height, second.height))
        if abs(first.baseline - second.baseline) > 0.45 * lower or higher > 1.7 * lower:
            return False
        if second.left - first.right > _WIDEST_SPACE * higher:
            return False
        y = first.baseline - first.height / 2
        return not any(
            first.right - 2 <= x <= second.left + 2 and top < y < bottom for x, top, _, bottom in self._upright_rules
        )

    def _press(self, ink: NDArray[np.uint8], x: int, y: int) -> None:
        area = self.ink[max(y, 0) : max(y + ink.shape[0], 0), max(x, 0) : max(x + ink.shape[1], 0)]
        np.maximum(area, ink[max(-y, 0) :, max(-x, 0) :][: area.shape[0], : area.shape[1]], out=area)


def window(image: NDArray[np.uint8], box: Sequence[float], zoom: int = 1) -> NDArray[np.uint8]:
    left, top, right, bottom = (max(round(edge * zoom), 0) for edge in box)
    return image[top:bottom, left:right]


def _with_margin(ink: Sequence[float], baseline: float, height: float) -> Box:
    """As in word-level document sets, a box has a margin, and is not much lower or narrower than a capital."""
    left, top, right, bottom = ink
    beside = 0.85 + 0.07 * height + max(0.5 * height - (right - left), 0) / 2
    around = 1.15 + 0.08 * height
    return left - beside, min(top, baseline - 0.85 * height) - around, right + beside, max(bottom, baseline) + around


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
