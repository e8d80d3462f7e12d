"""`GeneratedText`: words on cluttered backgrounds, drawn on demand, for training with no download."""

import hashlib
import string
from dataclasses import dataclass
from functools import cache, cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from psenet.datasets.records import Entry, Instance, Records
from psenet.system.logs import counted

SIDE = 256
DEFAULT_LENGTHS = {"train": 2000, "val": 64, "test": 128}
WORD_HEIGHTS = (14, 40)
MAX_DEGREES = 30
#: The share of words that are set right beside or below the one before, as kernels exist to tell apart.
CLOSE_WORDS = 0.4

_ALPHABET = string.ascii_uppercase + "23456789"
_FONTS = (cv2.FONT_HERSHEY_SIMPLEX, cv2.FONT_HERSHEY_DUPLEX, cv2.FONT_HERSHEY_TRIPLEX)
_GLYPH_HEIGHT = 40
#: The range of each colour channel. Ink has one tone and its ground the other, so every word is legible.
_DARK, _LIGHT = (0, 100), (156, 256)
_UNIT_SQUARE = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])


class GeneratedText(Records):
    """Records that are a pure function of the split and the index."""

    format = "GeneratedText"

    def __init__(self, split: str, length: int | None = None) -> None:
        self._split = split
        self._indices = range(length or DEFAULT_LENGTHS[split])

    def __len__(self) -> int:
        return len(self._indices)

    def entry(self, index: int) -> Entry:
        rng = np.random.default_rng((list(DEFAULT_LENGTHS).index(self._split), self._indices[index]))
        return Entry(self.name(index), *_draw_scene(rng))

    def name(self, index: int) -> str:
        return f"{self._split}_{self._indices[index]}"

    def describe(self) -> str:
        return f"{counted(len(self), 'generated image')} ({self._split} split)"

    def fingerprint(self) -> str:
        return hashlib.sha256(f"GeneratedText {self._split} {len(self)}".encode()).hexdigest()


@dataclass(frozen=True)
class _Word:
    """A word's box: its top left corner as x, y, and its height in pixels."""

    text: str
    font: int
    corner: NDArray[np.float64]
    height: float
    radians: float

    @cached_property
    def width(self) -> float:
        return sum(_glyph(letter, self.font).shape[1] for letter in self.text) * self.height / _GLYPH_HEIGHT

    @cached_property
    def axes(self) -> NDArray[np.float64]:
        """Unit vectors along the line of text, and down from it."""
        cos, sin = np.cos(self.radians), np.sin(self.radians)
        return np.array([(cos, sin), (-sin, cos)])

    def outline(self, margin: float = 0) -> NDArray[np.float32]:
        box = _UNIT_SQUARE * (self.width + 2 * margin, self.height + 2 * margin) - margin
        return (self.corner + box @ self.axes).astype(np.float32)


def _draw_scene(rng: np.random.Generator) -> tuple[NDArray[np.uint8], tuple[Instance, ...]]:
    ground, ink = (_LIGHT, _DARK) if rng.random() < 0.5 else (_DARK, _LIGHT)
    image = _draw_background(rng, ground, ink)
    words = _lay_out(rng)
    for word in words:
        _draw_word(image, word, rng.integers(*ink, 3))
    grain = np.frombuffer(rng.bytes(image.size), np.uint8).reshape(image.shape)
    image = cv2.addWeighted(image, 0.93, grain, 0.07, 0)
    # A person's box leaves a little room around the ink.
    return image, tuple(Instance(word.outline(margin=1), text=word.text) for word in words)


def _draw_background(rng: np.random.Generator, ground: tuple[int, int], ink: tuple[int, int]) -> NDArray[np.uint8]:
    """Gradients and patches, under strokes in the colours of ink: colour alone must not give text away."""
    image = cv2.resize(rng.integers(*ground, (4, 4, 3), dtype=np.uint8), (SIDE, SIDE))
    for _ in range(rng.integers(2, 6)):
        cv2.fillPoly(image, [rng.integers(0, SIDE, (3, 2), dtype=np.int32)], rng.integers(*ground, 3).tolist())
    for _ in range(rng.integers(3, 8)):
        start, end = rng.integers(0, SIDE, (2, 2)).tolist()
        colour, thickness = rng.integers(*ink, 3).tolist(), int(rng.integers(1, 3))
        match rng.integers(3):
            case 0:
                cv2.line(image, start, end, colour, thickness)
            case 1:
                cv2.rectangle(image, start, end, colour, thickness)
            case _:
                cv2.circle(image, start, int(rng.integers(8, 60)), colour, thickness)
    return image


def _lay_out(rng: np.random.Generator) -> list[_Word]:
    """Three to seven words, or as many as fit, that lie in the image and do not overlap."""
    wanted = rng.integers(3, 8)
    words: list[_Word] = []
    taken: list[NDArray[np.float32]] = []
    attempts = 0
    while len(words) < wanted and (attempts < 20 or not words):
        attempts += 1
        word = _next_to(words[-1], rng) if words and rng.random() < CLOSE_WORDS else _anywhere(rng)
        room = word.outline(margin=2)
        inside = room.min() >= 0 and room.max() <= SIDE - 1
        if inside and not any(cv2.intersectConvexConvex(room, other)[0] > 0 for other in taken):
            words.append(word)
            taken.append(room)
    return words


def _anywhere(rng: np.random.Generator) -> _Word:
    return _Word(
        text=_random_text(rng),
        font=_FONTS[rng.integers(len(_FONTS))],
        corner=rng.uniform(0, (0.7 * SIDE, 0.9 * SIDE)),
        height=rng.uniform(*WORD_HEIGHTS),
        radians=np.radians(rng.triangular(-MAX_DEGREES, 0, MAX_DEGREES)),
    )


def _next_to(word: _Word, rng: np.random.Generator) -> _Word:
    if rng.random() < 0.5:
        step = (word.width + word.height * rng.uniform(0.6, 1.0), 0.0)
    else:
        step = (word.height * rng.uniform(-1, 1), word.height + rng.uniform(5, 9))
    return _Word(_random_text(rng), word.font, word.corner + step @ word.axes, word.height, word.radians)


def _random_text(rng: np.random.Generator) -> str:
    return "".join(_ALPHABET[index] for index in rng.integers(len(_ALPHABET), size=rng.integers(3, 7)))


def _draw_word(image: NDArray[np.uint8], word: _Word, colour: NDArray) -> None:
    ink = np.hstack([_glyph(letter, word.font) for letter in word.text])
    ink = cv2.resize(ink, (round(word.width), round(word.height)), interpolation=cv2.INTER_AREA)
    left, top, width, height = cv2.boundingRect(word.outline(margin=1))
    first_pixel = word.corner + word.axes.sum(axis=0) / 2 - (left, top)
    coverage = cv2.warpAffine(ink, np.column_stack([word.axes.T, first_pixel]), (width, height))
    alpha = coverage.astype(np.float32) / 255
    patch = image[top : top + height, left : left + width]
    patch[:] = cv2.blendLinear(patch, np.full_like(patch, colour), 1 - alpha, alpha)


@cache
def _glyph(letter: str, font: int) -> NDArray[np.uint8]:
    """A letter's coverage, (_GLYPH_HEIGHT, width).

    It is cut to its ink and scaled, because OpenCV 4 and 5 draw the same font at different sizes.
    """
    canvas = np.zeros((160, 160), np.uint8)
    cv2.putText(canvas, letter, (30, 110), font, 2, 255, 5, cv2.LINE_AA)
    left, top, width, height = cv2.boundingRect(canvas)
    size = (round(width * _GLYPH_HEIGHT / height), _GLYPH_HEIGHT)
    ink = cv2.resize(canvas[top : top + height, left : left + width], size, interpolation=cv2.INTER_AREA)
    return np.pad(ink, ((0, 0), (2, 2)))
