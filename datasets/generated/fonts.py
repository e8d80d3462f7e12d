"""Sets lines of words in the typefaces that come with matplotlib and Pillow.

A face's glyphs are rendered once, at a few sizes, and kept as bytes column by column. So a line is a `join` of its
glyphs, and one warp gives it its size, width and slant.
"""

import math
import string
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

#: Left, top, right and bottom, with the edges of pixels at whole numbers.
Box = tuple[float, float, float, float]

#: Computer Modern has other signs in the places of the rest of ASCII.
ALPHABET = string.ascii_letters + string.digits + ".,:;!?()[]/-+=*#$%&@'\""
#: The heights of a capital, in pixels, at which glyphs are kept. Each is smooth when shrunk to the one before.
_LEVELS = (12, 16, 24, 36, 48)
#: The room above and below the baseline, in heights of a capital.
_ASCENT, _DESCENT = 1.25, 0.5


class Face(NamedTuple):
    #: One of matplotlib's files, or None for Pillow's Aileron.
    file: str | None
    #: How far an italic leans. Its glyphs are kept upright, so that they don't overhang each other.
    slant: float = 0
    #: Give every glyph this width, in heights of a capital, as a typewriter does.
    pitch: float | None = None


SANS = (Face(None), Face(None), Face("DejaVuSans"), Face("cmss10"))
SANS_BOLD = (Face("DejaVuSans-Bold"),)
SERIF = (Face("STIXGeneral"), Face("STIXGeneral"), Face("DejaVuSerif"), Face("cmr10"))
SERIF_BOLD = (Face("STIXGeneralBol"), Face("DejaVuSerif-Bold"), Face("cmb10"))
ITALIC = (
    Face("STIXGeneralItalic", slant=0.28),
    Face("STIXGeneralBolIta", slant=0.27),
    Face("DejaVuSerif-Italic", slant=0.19),
    Face("cmti10", slant=0.25),
)
TYPEWRITER = (
    Face("cmtt10", pitch=0.86),
    Face("cmtt10", pitch=0.98),
    Face("DejaVuSansMono", pitch=0.83),
    Face("DejaVuSansMono-Bold", pitch=0.83),
    Face("DejaVuSerif", pitch=0.92),
    Face("STIXGeneral", pitch=0.88),
    Face(None, pitch=0.8),
)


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
    #: Each word, with the box around its ink.
    words: list[tuple[str, Box]]


class _Glyphs(NamedTuple):
    """Each character's pixels, column by column, and how many blank ones lie on each side of its ink."""

    columns: dict[str, bytes]
    left: dict[str, int]
    top: dict[str, int]
    right: dict[str, int]
    bottom: dict[str, int]


def typeset(words: Iterable[str], style: Style, room: float, zoom: int) -> Line | None:
    """As many of `words` as fit into `room` pixels, drawn `zoom` times as large. None if the first does not fit."""
    height = style.height * zoom
    level = next((level for level in _LEVELS if level >= height), _LEVELS[-1])
    glyphs, rows = _glyphs(style.face, level), _rows(level)
    down = height / level
    across, slant = down * style.stretch, style.slant + style.face.slant
    spread = round(style.weight * height)
    baseline, indent = math.ceil(_ASCENT * height), math.ceil(max(slant, 0) * _DESCENT * height) + 1
    top = baseline - _ASCENT * height

    tracking, space = bytes(rows * round(style.tracking * level)), round((style.space + 2 * style.tracking) * level)
    pieces, boxes, start = [], [], 0
    for word in map(str.upper, words) if style.capitals else words:
        piece = tracking.join(map(glyphs.columns.__getitem__, word))
        end = start + len(piece) // rows
        if end * across > room * zoom:
            break
        first, last = word[0], word[-1]
        box = (
            indent + (start + glyphs.left[first]) * across + slant * (glyphs.bottom[first] * down - _DESCENT * height),
            top + min(map(glyphs.top.__getitem__, word)) * down,
            indent
            + (end - glyphs.right[last]) * across
            + slant * (_ASCENT * height - glyphs.top[last] * down)
            + spread,
            top + (rows - min(map(glyphs.bottom.__getitem__, word))) * down + spread // 2,
        )
        pieces.append(piece)
        boxes.append((word, box))
        start = end + space + round(spread / across)
    if not pieces:
        return None

    columns = np.frombuffer(bytes(rows * (space + round(spread / across))).join(pieces), np.uint8).reshape(-1, rows)
    shift = indent + (across - 1) / 2 + slant * (_ASCENT * height - down / 2)
    matrix = np.array([(-slant * down, across, shift), (down, 0, top + (down - 1) / 2)])
    ink = cv2.warpAffine(columns, matrix, (math.ceil(boxes[-1][1][2]) + 2, baseline + math.ceil(_DESCENT * height) + 1))
    if spread:
        ink = cv2.dilate(ink, np.ones((spread // 2 + 1, spread + 1), np.uint8), anchor=(spread, spread // 2))
    return Line(ink, baseline, boxes)


def _rows(level: int) -> int:
    return round((_ASCENT + _DESCENT) * level)


@cache
def _glyphs(face: Face, level: int) -> _Glyphs:
    glyphs, rows = _Glyphs({}, {}, {}, {}, {}), _rows(level)
    for character, master in _masters(face).items():
        width = max(round(master.shape[1] * level / _LEVELS[-1]), 1)
        ink = cv2.resize(master, (width, rows), interpolation=cv2.INTER_AREA)
        left, top, across, down = cv2.boundingRect((ink > ink.max() // 4).view(np.uint8))
        glyphs.columns[character] = ink.T.tobytes()
        glyphs.left[character], glyphs.right[character] = left, width - left - across
        glyphs.top[character], glyphs.bottom[character] = top, rows - top - down
    return glyphs


@cache
def _masters(face: Face) -> dict[str, NDArray[np.uint8]]:
    """Each character at the largest level, as wide as its advance or its ink."""
    level = _LEVELS[-1]
    font = _font(face, 100 * level / -_font(face, 100).getbbox("H", anchor="ls")[1])
    baseline, masters = round(_ASCENT * level), {}
    for character in ALPHABET:
        canvas = Image.new("L", (3 * level, _rows(level)))
        ImageDraw.Draw(canvas).text((level // 2, baseline), character, 255, font, anchor="ls")
        ink = np.asarray(canvas)
        if face.slant:  # about the middle of a small letter, which so stays in its place
            ink = cv2.warpAffine(
                ink, np.array([(1, face.slant, face.slant * (level / 3 - baseline)), (0, 1, 0)]), canvas.size
            )
        left, _, width, _ = cv2.boundingRect(ink)
        ink = ink[:, min(left, level // 2) : max(left + width, level // 2 + round(font.getlength(character)))]
        masters[character] = _to_width(ink, round(face.pitch * level)) if face.pitch else ink.copy()
    return masters


def _to_width(ink: NDArray[np.uint8], width: int) -> NDArray[np.uint8]:
    own = min(width, round(ink.shape[1] * 1.15))
    ink = cv2.resize(ink, (own, len(ink)), interpolation=cv2.INTER_AREA)
    return np.pad(ink, ((0, 0), ((width - own) // 2, (width - own + 1) // 2)))


def _font(face: Face, size: float) -> ImageFont.FreeTypeFont:
    import matplotlib  # takes a tenth of a second, which only this source should pay

    if face.file is None:
        font = ImageFont.load_default(round(size))
        assert isinstance(font, ImageFont.FreeTypeFont)
        return font
    path = Path(matplotlib.get_data_path(), "fonts", "ttf", f"{face.file}.ttf")
    return ImageFont.truetype(path, round(size), layout_engine=ImageFont.Layout.BASIC)
