"""A page with the words that were found on it, their lines, and their crops."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import cv2
import numpy as np

from psenet.configs.schema import TestConfig
from psenet.detection.inference.documents import Picture
from psenet.detection.inference.lines import Line, as_rows, find_lines
from psenet.detection.inference.logits import Logits
from psenet.detection.inference.reading_order import levelling, page_slant, upright_angle
from psenet.detection.inference.strips import fit_strip, stand_strip, unroll
from psenet.models.postprocess import Detection

#: In heights of the text. A polygon often clips the tips of letters, which a recogniser needs.
_CROP_MARGIN = 0.1
#: How much the page's direction counts beside a word's own. It decides where the word is in doubt, as `0` or `X` is.
_PAGE_WEIGHT = 0.3
#: Words are often on their sides, but seldom upside down. One must point so clearly to the page's bottom to count so.
_SURELY_INVERTED = 0.9
TOO_SMALL = (
    "some print is too small to be found, since a closer look at all of it would take more than 40 million pixels. "
    "Cut the image into parts."
)


@dataclass(frozen=True, eq=False)
class Page:
    """One page of a document, or a plain image."""

    #: The page's number, from 1.
    number: int
    #: The words, by row and then along it. Their polygons are in the pixels of `image`.
    words: list[Detection] = field(repr=False)
    _picture: Picture = field(repr=False)
    #: The outlines of the lines that the model has found. Without them, rules join the words.
    _outlines: list[Detection] | None = field(default=None, repr=False)
    #: Whether it has print that a limit on the pixels kept too small to be found.
    is_incomplete: bool = False
    _read_lines: list[Line] | None = field(default=None, repr=False)

    @property
    def image(self) -> np.ndarray:
        """The page's pixels, as uint8 (height, width, 3) RGB."""
        return self._picture.image

    @property
    def width(self) -> int:
        return self.image.shape[1]

    @property
    def height(self) -> int:
        return self.image.shape[0]

    @property
    def dpi(self) -> float | None:
        """The resolution that a PDF's page was rendered at: a pixel is 72 / dpi points. None for other files."""
        return self._picture.dpi

    @cached_property
    def lines(self) -> list[Line]:
        """In reading order: column by column in running text, and else row by row."""
        size = self.height, self.width
        return self._read_lines or find_lines(self.words, size, self._picture.pixel_aspect, self._outlines)

    @property
    def text(self) -> str | None:
        """A line for each row, with tabs between the parts of a row. None if it has words that were not read."""
        if any(line.text is None for line in self.lines):
            return None
        rows = as_rows([line for line in self.lines if line.text], self._picture.pixel_aspect)
        return "\n".join("\t".join(line.text or "" for line in row) for row in rows)

    def crop(self, found: Detection) -> np.ndarray:
        """A word or a line as uint8 (height, width, 3) RGB: upright, straightened, and with a small margin."""
        polygon, margin = self._unsquashed(found), _CROP_MARGIN
        if found.up is None:
            strip = fit_strip(polygon, *self._slant_and_text_height)
        else:
            strip = stand_strip(polygon, self._likely_up(found.up), self._slant_and_text_height[0])
            margin *= min(strip.length / max(strip.height, 1), 1)  # a column is as high as many characters
        return unroll(self.image, strip, margin, self._picture.pixel_aspect)

    def with_text(self, words: Sequence[str], lines: Sequence[str]) -> "Page":
        """The same page, where each of its words and lines has its text."""
        read = {word: replace(word, text=text) for word, text in zip(self.words, words, strict=True)}
        read_lines = [
            replace(line, words=tuple(read[word] for word in line.words), text=text)
            for line, text in zip(self.lines, lines, strict=True)
        ]
        return replace(self, words=list(read.values()), _read_lines=read_lines)

    @cached_property
    def _slant_and_text_height(self) -> tuple[float, float]:
        polygons = list(map(self._unsquashed, self.words))
        heights = [min(cv2.minAreaRect(polygon)[1]) for polygon in polygons]
        return page_slant(polygons), float(np.median(heights or [0]))

    @cached_property
    def _up(self) -> np.ndarray:
        return -levelling(upright_angle(self.words, self._slant_and_text_height[0]))[:, 1]

    def _likely_up(self, own: np.ndarray) -> np.ndarray:
        against = -float(own @ self._up)
        return own + self._up * (_PAGE_WEIGHT + (against if 0 < against < _SURELY_INVERTED else 0))

    def _unsquashed(self, found: Detection) -> np.ndarray:
        return ((found.polygon + 0.5) * (1, self._picture.pixel_aspect) - 0.5).astype(np.float32)


def with_square_pixels(picture: Picture) -> np.ndarray:
    """What the network is shown, since it knows no letters that are squashed as in a fax."""
    if picture.pixel_aspect == 1:
        return picture.image
    height, width = picture.image.shape[:2]
    return cv2.resize(picture.image, (width, max(1, round(height * picture.pixel_aspect))))


def to_page(number: int, picture: Picture, logits: Logits, config: TestConfig) -> Page:
    """`logits` are those of `with_square_pixels(picture)`. The page does not keep them, since they are large."""
    words = _squashed(logits.decode(config), picture)
    outlines = _squashed(logits.learnt_lines(config), picture) if logits.knows_lines else None
    return Page(number, words, picture, outlines, logits.is_limited)


def _squashed(found: list[Detection], picture: Picture) -> list[Detection]:
    if picture.pixel_aspect == 1:
        return found
    scale = np.array([1, picture.pixel_aspect], np.float32)
    last = np.array(picture.image.shape[1::-1], np.float32) - 1
    return [replace(one, polygon=np.rint((one.polygon + 0.5) / scale - 0.5).clip(0, last)) for one in found]
