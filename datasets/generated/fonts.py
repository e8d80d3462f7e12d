"""Sets lines of words.

A glyph is rendered when it is first needed, and kept as bytes column by column. So a line is a `join` of its
glyphs, and one warp gives it its size, width and slant.
"""

import math
import string
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from psenet.datasets.generated.scripts import JOINED, Lettering
from psenet.datasets.generated.typefaces import Face, open_font

#: Left, top, right and bottom, with the edges of pixels at whole numbers.
Box = tuple[float, float, float, float]

#: Computer Modern has other signs in the places of the rest of ASCII.
ALPHABET = string.ascii_letters + string.digits + ".,:;!?()[]/-+=*#$%&@'\""
#: The heights of a capital, in pixels, at which glyphs are kept. Each is smooth when shrunk to the one before.
_LEVELS = (12, 16, 24, 36, 48, 96)
#: Those up to this one are shrunk from it, since a font's hints would distort them.
_MASTER_LEVEL = 48
#: The room above and below the baseline, in heights of a capital.
_ASCENT, _DESCENT = 1.25, 0.5
#: The em of a script that has no capitals, and how far above the baseline a square character has its middle.
_EM, _MIDDLE = 1.25, 0.46


@dataclass(frozen=True)
class Style:
    face: Face
    #: Of a capital, in pixels. `space` and `tracking` are in such heights, before the stretch.
    height: float
    space: float = 0.45
    tracking: float = 0
    stretch: float = 1
    slant: float = 0
    #: How much thicker strokes become, in heights of a capital.
    weight: float = 0
    capitals: bool = False
    #: Whether the line wavers as handwriting does.
    by_hand: bool = False


class Line(NamedTuple):
    #: Coverage from 0 to 255, (height, width).
    ink: NDArray[np.uint8]
    baseline: int
    #: Each word, or each run of text without spaces, with the box around its ink.
    words: list[tuple[str, Box]]


class _Glyph(NamedTuple):
    """Its pixels, column by column, and how many blank ones lie on each side of its ink."""

    columns: bytes
    left: int
    top: int
    right: int
    bottom: int


def typeset(
    words: Iterable[str], style: Style, room: float, zoom: int, lettering: Lettering | None = None
) -> Line | None:
    """As many of `words` as fit into `room` pixels, drawn `zoom` times as large. None if the first does not fit.

    What is not ASCII is set in the `lettering`.
    """
    height = style.height * zoom
    level = next((level for level in _LEVELS if level >= height), _LEVELS[-1])
    rows = _rows(level)
    down = height / level
    across = down * style.stretch
    slant = style.slant + style.face.slant
    spread = round(style.weight * height)
    baseline = math.ceil(_ASCENT * height)
    indent = math.ceil(max(slant, 0) * _DESCENT * height) + 1
    top = baseline - _ASCENT * height
    tracking = round(style.tracking * level)
    space = round((style.space + style.tracking + min(style.tracking, 0.4)) * level + spread / across)

    def glyph(character: str) -> _Glyph:
        if lettering is None or character.isascii():
            return _glyph(style.face, character, level, False)
        return _glyph(lettering.face, character, level, lettering.for_columns)

    pieces: list[bytes] = []
    boxes: list[tuple[str, Box]] = []
    end = 0
    for word in map(str.upper, words) if style.capitals else words:
        is_joined = word.startswith(JOINED) and bool(boxes)
        text = word.removeprefix(JOINED)
        glyphs = list(map(glyph, text))
        piece = bytes(rows * tracking).join(glyph.columns for glyph in glyphs)
        gap = 0
        if boxes:
            gap = tracking if is_joined else space
        start = end + gap
        end = start + len(piece) // rows
        if end * across > room * zoom:
            break
        first, last = glyphs[0], glyphs[-1]
        box = (
            indent + (start + first.left) * across + slant * (first.bottom * down - _DESCENT * height),
            top + min(glyph.top for glyph in glyphs) * down,
            indent + (end - last.right) * across + slant * (_ASCENT * height - last.top * down) + spread,
            top + (rows - min(glyph.bottom for glyph in glyphs)) * down + spread // 2,
        )
        pieces += [bytes(rows * gap), piece]
        boxes.append(_run(boxes.pop(), (text, box)) if is_joined else (text, box))
    if not pieces:
        return None

    columns = np.frombuffer(b"".join(pieces), np.uint8).reshape(-1, rows)
    shift = indent + (across - 1) / 2 + slant * (_ASCENT * height - down / 2)
    matrix = np.array([(-slant * down, across, shift), (down, 0, top + (down - 1) / 2)])
    ink = cv2.warpAffine(columns, matrix, (math.ceil(boxes[-1][1][2]) + 2, baseline + math.ceil(_DESCENT * height) + 1))
    if spread:
        ink = cv2.dilate(ink, np.ones((spread // 2 + 1, spread + 1), np.uint8), anchor=(spread, spread // 2))
    return Line(ink, baseline, boxes)


def _run(first: tuple[str, Box], second: tuple[str, Box]) -> tuple[str, Box]:
    (text, (left, top, _, bottom)), (more, (_, its_top, right, its_bottom)) = first, second
    return text + more, (left, min(top, its_top), right, max(bottom, its_bottom))


def _rows(level: int) -> int:
    return round((_ASCENT + _DESCENT) * level)


@cache
def _glyph(face: Face, character: str, level: int, on_its_side: bool) -> _Glyph:
    drawn_at = max(level, _MASTER_LEVEL)
    master = _master(face, character, drawn_at)
    if on_its_side:
        middle = ((master.shape[1] - 1) / 2, (_ASCENT - _MIDDLE) * drawn_at)
        master = cv2.warpAffine(master, cv2.getRotationMatrix2D(middle, 90, 1), master.shape[::-1])
    width, rows = max(round(master.shape[1] * level / drawn_at), 1), _rows(level)
    ink = cv2.resize(master, (width, rows), interpolation=cv2.INTER_AREA)
    left, top, across, down = cv2.boundingRect((ink > ink.max() // 4).view(np.uint8))
    return _Glyph(ink.T.tobytes(), left, top, width - left - across, rows - top - down)


@cache
def _master(face: Face, character: str, level: int) -> NDArray[np.uint8]:
    """As wide as its advance or its ink."""
    size = _EM * level
    if character.isascii():
        size = 100 * level / -open_font(face, 100).getbbox("H", anchor="ls")[1]
    font, baseline = open_font(face, round(size)), round(_ASCENT * level)
    canvas = Image.new("L", (3 * level, _rows(level)))
    ImageDraw.Draw(canvas).text((level // 2, baseline), character, 255, font, anchor="ls")
    ink = np.asarray(canvas)
    if face.slant:  # about the middle of a small letter, which so stays in its place
        upright = np.array([(1, face.slant, face.slant * (level / 3 - baseline)), (0, 1, 0)])
        ink = cv2.warpAffine(ink, upright, canvas.size)
    left, _, width, _ = cv2.boundingRect(ink)
    ink = ink[:, min(left, level // 2) : max(left + width, level // 2 + round(font.getlength(character)))]
    return _to_width(ink, round(face.pitch * level)) if face.pitch else ink.copy()


def _to_width(ink: NDArray[np.uint8], width: int) -> NDArray[np.uint8]:
    own = min(width, round(ink.shape[1] * 1.15))
    ink = cv2.resize(ink, (own, len(ink)), interpolation=cv2.INTER_AREA)
    return np.pad(ink, ((0, 0), ((width - own) // 2, (width - own + 1) // 2)))
