"""Hangs signs in a picture: a few words each, straight or on an arc, on a board or painted on what is there."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from psenet.datasets.generated import colours, marks, noise, scripts, styles, views, wear, words
from psenet.datasets.generated.sheet import SIDE, Sheet
from psenet.datasets.generated.views import Points
from psenet.datasets.records import Instance

#: Shares of the signs: in Latin letters, on an arc, and of those in square characters, in a column, and spread out.
_LATIN, _CURVED, _COLUMNS, _SPREAD = 0.55, 0.1, 0.2, 0.15
_LINES_OF_A_SIGN = 3
#: Along the top of a curved word, and as many along its bottom.
_ARC_POINTS = 5
#: The least difference in grey levels between letters and what is around them.
_CONTRAST = 45


class _Sign(NamedTuple):
    #: Coverage from 0 to 255, (height, width).
    ink: NDArray[np.uint8]
    #: Of a capital, in pixels.
    height: float
    texts: list[str]
    lines: list[int]
    #: (words, points, 2), and (points, 2) for the board's edge.
    polygons: Points
    edge: Points


def hang_signs(rng: Random, image: NDArray[np.uint8], labelled: Sequence[Instance]) -> list[Instance]:
    """Draws on `image`, clear of the `labelled` words and of each other. Returns the new words."""
    taken = [cv2.convexHull(word.polygon) for word in labelled]
    added: list[Instance] = []
    for _ in range(rng.randint(4, 8)):
        sign = _sign(rng)
        if sign.texts and (view := _find_room(rng, sign, image, taken)) is not None:
            edge = views.project(sign.edge, view).astype(np.float32)
            _paint(rng, image, sign, view, edge)
            taken.append(cv2.convexHull(edge))
            polygons = views.project(sign.polygons, view).astype(np.float32)
            added += [
                Instance(polygon, text=text, text_line=_LINES_OF_A_SIGN * len(taken) + line)
                for polygon, text, line in zip(polygons, sign.texts, sign.lines, strict=True)
            ]
    return added


def _sign(rng: Random) -> _Sign:
    wall = Sheet(rng, 0, 0, scripts.choose(rng, _LATIN))
    height = 9.5 * 5.5 ** rng.random() if wall.has_squares else 7.5 * 6.2 ** rng.random()
    style = styles.handwritten(rng, height) if rng.random() < 0.05 and height < 25 else styles.display(rng, height)
    if wall.has_squares and rng.random() < _SPREAD:
        style = replace(style, tracking=rng.uniform(0.1, 0.4))
    is_column = wall.has_squares and rng.random() < _COLUMNS
    is_curved = rng.random() < _CURVED and height > 10 and not is_column
    lines = 1 if is_curved or height > 34 else rng.choice((1, 1, 2, 2, 3) if height < 20 else (1, 2))
    pitch = rng.uniform(1.4, 1.9) * height * (1.15 if wall.has_squares else 1)
    border = rng.uniform(0.4, 0.8) * height + 2
    sheet = wall.another(SIDE - 40, round((lines - 1) * pitch + height + 2 * border), is_column)
    left = border
    if not is_curved and rng.random() < 0.15:
        marks.emblem(sheet, (border, border, border + height, border + height))
        left += 1.5 * height
    right = left
    for line in range(lines):
        kind = rng.random()
        text = [words.number(rng)] if kind < 0.1 and not is_curved else words.phrase(rng, 4 if kind > 0.6 else 2)
        own = style
        if line and kind > 0.5:
            own = styles.display(rng, max(height * rng.uniform(0.45, 1), min(height, 9)))
        right = max(right, sheet.write(text, own, left, sheet.width - 2 * border, border + height + line * pitch)[1])
    sheet.trim(min(round(right + border), sheet.width))
    if not is_curved and rng.random() < 0.12:
        sheet.frame((1, 1, sheet.width - 2.5, sheet.height - 2.5), 1)
    if is_column:
        upright = Sheet(rng, sheet.height, sheet.width)
        upright.paste(sheet, 0, 0, turns=3)
        sheet = upright
    edge = views.rectangle(0, 0, sheet.width - 1, sheet.height - 1)
    sign = _Sign(sheet.coverage(), height, [word.text for word in sheet.words], sheet.lines(), sheet.corners(), edge)
    return _bent(rng, sign) if is_curved else sign


def _bent(rng: Random, sign: _Sign) -> _Sign:
    """Sets the sign's middle line on a circle, whose centre is below it if the radius is positive."""
    rows, columns = sign.ink.shape
    side = rng.choice((1, 1, -1))
    radius = side * max(columns / rng.uniform(0.7, 2.6), 1.3 * rows)

    def around(corners: Points) -> Points:
        """From (..., 4, 2) on the straight sign to (..., 2 * _ARC_POINTS, 2) about the circle's centre."""
        starts, ends = corners[..., ::2, :], corners[..., 1::2, :]
        points = np.linspace(starts, ends, _ARC_POINTS, axis=-2).reshape(*corners.shape[:-2], 2 * _ARC_POINTS, 2)
        angle, distance = (points[..., 0] - columns / 2) / radius, radius + rows / 2 - points[..., 1]
        return np.stack([distance * np.sin(angle), -distance * np.cos(angle)], axis=-1)

    edge = around(sign.edge)
    origin = edge.min(axis=0)
    width, height = np.ceil(np.ptp(edge, axis=0)).astype(int) + 1
    across, down = np.meshgrid(
        side * (np.arange(width) + origin[0]).astype(np.float32),
        -side * (np.arange(height) + origin[1]).astype(np.float32),
    )
    x, y = columns / 2 + radius * np.arctan2(across, down), rows / 2 + radius - side * cv2.magnitude(across, down)
    ink = cv2.remap(sign.ink, x, y, cv2.INTER_LINEAR)
    return sign._replace(ink=ink, polygons=around(sign.polygons) - origin, edge=edge - origin)


def _find_room(
    rng: Random, sign: _Sign, image: NDArray[np.uint8], taken: list[NDArray[np.float32]]
) -> NDArray[np.float64] | None:
    """A view that puts all of the sign on the evenest of a few free surfaces in the picture."""
    degrees = rng.gauss(0, 10) if rng.random() < 0.8 else rng.uniform(-60, 60)
    view = views.perspective(rng, sign.ink.shape[1], sign.ink.shape[0], (0, 0), degrees, 0.17)
    hull = cv2.convexHull(views.project(sign.edge, view).astype(np.float32))[:, 0]
    (left, top), (right, bottom) = -hull.min(axis=0), SIDE - 1 - hull.max(axis=0)
    if left >= right or top >= bottom:
        return None
    places = [np.array((rng.uniform(left, right), rng.uniform(top, bottom)), np.float32) for _ in range(8)]
    free = [at for at in places if not any(cv2.intersectConvexConvex(hull + at, other)[0] > 0 for other in taken)]
    if not free:
        return None
    x, y = min(free[:3], key=lambda at: _unevenness(image, hull + at))
    return np.array([(1, 0, x), (0, 1, y), (0, 0, 1)]) @ view


def _unevenness(image: NDArray[np.uint8], hull: NDArray[np.float32]) -> float:
    x, y, width, height = cv2.boundingRect(hull.clip(0, SIDE - 1))
    return float(image[y : y + height : 3, x : x + width : 3, 1].std())


def _paint(
    rng: Random, image: NDArray[np.uint8], sign: _Sign, view: NDArray[np.float64], edge: NDArray[np.float32]
) -> None:
    x, y, width, height = cv2.boundingRect(edge.clip(0, SIDE - 1))
    area = image[y : y + height, x : x + width]
    ink = cv2.warpPerspective(sign.ink, np.array([(1, 0, -x), (0, 1, -y), (0, 0, 1)]) @ view, (width, height))
    grey, spread = (value.item() for value in cv2.meanStdDev(cv2.cvtColor(area, cv2.COLOR_RGB2GRAY)))
    # Signs stand in the picture's light.
    light, blur = rng.uniform(min(0.55 + grey / 400, 1), 1), rng.uniform(0.4, min(0.085 * sign.height + 0.1, 1.7))
    has_board, has_outline = rng.random() < 0.25 + spread / 80, rng.random() < 0.2 and sign.height > 12
    is_light = rng.random() < 0.45 if has_board else grey > 115

    def shade(is_light: bool) -> NDArray[np.float64]:
        return np.multiply(colours.tone(rng, is_light), light)

    def coat(colour: NDArray[np.float64], coverage: NDArray[np.uint8], grain: float = 0) -> None:
        paint = np.empty_like(area)
        colours.paint(paint, tuple(colour.clip(0, 255).astype(int)))
        paint = noise.disturb(rng, paint, 64, grain) if grain else paint
        area[:] = colours.blend(area, paint, cv2.GaussianBlur(coverage, (5, 5), blur))

    if has_board:
        board, colour = np.zeros_like(ink), shade(is_light)
        cv2.fillPoly(board, [(edge - (x, y)).round().astype(np.int32)], 255, cv2.LINE_AA)
        coat(colour, board, grain=rng.uniform(1, 9))
        grey, spread = _grey(colour), 0
    if has_outline:  # or, off its centre, a shadow
        size = 2 * max(round(sign.height * rng.uniform(0.04, 0.09)), 1) + 1
        around = cv2.dilate(ink, np.ones((size, size), np.uint8), anchor=rng.choice(((-1, -1), (size - 1, size - 1))))
        is_light = is_light if rng.random() < 0.5 else not is_light
        coat(colour := shade(is_light), around)
        grey, spread = _grey(colour), 0
    letters = shade(not is_light)
    lacking = max(_CONTRAST + spread - abs(_grey(letters) - grey), 0)
    coat(letters + (-lacking if is_light else lacking), ink)


def _grey(colour: NDArray[np.float64]) -> float:
    return float(colour @ (0.299, 0.587, 0.114))


def shake(rng: Random, image: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """What the camera does to signs and picture alike, so that neither stands out."""
    if rng.random() < 0.3:
        image = cv2.blur(image, rng.choice(((3, 1), (1, 3))))
    image = noise.disturb(rng, image, rng.choice((1, 2)), rng.uniform(0, 4))
    return wear.compress(rng, image) if rng.random() < 0.4 else image
