"""The kinds of page: scanned, photographed or drawn by a program, on paper or on a screen."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from random import Random
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from psenet.datasets.generated import colours, drawings, layout, marks, noise, scripts, styles, views, wear
from psenet.datasets.generated.fonts import Style
from psenet.datasets.generated.layout import Block, Column
from psenet.datasets.generated.sheet import SIDE, Sheet, window

#: The share of pages in Latin letters.
_LATIN = 0.62
#: Square characters are set so many times as high as a capital would be.
_SQUARES = 1.35


class Scene(NamedTuple):
    #: (SIDE, SIDE, 3) RGB.
    image: NDArray[np.uint8]
    sheet: Sheet
    #: (words, 4, 2) as x, y, for the sheet's words. One may reach or lie outside the image.
    corners: NDArray[np.float64]


def scan(rng: Random) -> Scene:
    sheet, height = _blank(rng)
    _fill(sheet, height, _choose_blocks(sheet))
    if rng.random() < 0.5:
        marks.specks(sheet)
    corners = wear.skew(sheet, rng.gauss(0, 0.8)) if rng.random() < 0.4 else sheet.corners()
    if rng.random() < (0.35 if sheet.has_squares else 0.75):
        wear.photocopy(sheet, height)
    if rng.random() < 0.12:
        wear.streaks(sheet)
    grey = ~sheet.coverage()
    if rng.random() < 0.25:
        grey = wear.soften(rng, grey, height)
    if rng.random() < 0.2:
        paper, ink = rng.uniform(200, 255), rng.uniform(0, 100)
        grey = noise.disturb(rng, cv2.convertScaleAbs(grey, alpha=(paper - ink) / 255, beta=ink), 1, rng.uniform(0, 6))
    if rng.random() < 0.15:
        grey = wear.compress(rng, grey)
    return Scene(cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB), sheet, corners)


def clean(rng: Random) -> Scene:
    """A page of a PDF."""
    sheet, height = _blank(rng, rng.uniform(1, 1.5))
    _fill(sheet, height, rng.choice((layout.INVOICE, _choose_blocks(sheet))))
    return Scene(cv2.cvtColor(~sheet.coverage(), cv2.COLOR_GRAY2RGB), sheet, sheet.corners())


def drawing(rng: Random) -> Scene:
    sheet, height = _blank(rng)
    drawings.draw(sheet, styles.printed(rng, height, capitals=0.7, sans=0.9))
    if rng.random() < 0.3:
        wear.photocopy(sheet, height)
    is_light = rng.random() < 0.9
    paper = (255, 255, 255) if is_light else colours.tone(rng, light=False)
    return Scene(wear.colourise(sheet.coverage(), paper, colours.tone(rng, not is_light)), sheet, sheet.corners())


def receipt(rng: Random) -> Scene:
    """A till's roll in a colour scanner."""
    sheet, height = _blank(rng, rng.uniform(1.1, 1.7))
    _fill(sheet, height, layout.RECEIPT)
    wear.thermal(sheet, height)
    return _on_paper(sheet, height, rng.gauss(0, 1), tilt=0.005)


def photograph(rng: Random) -> Scene:
    """A page as a phone sees it."""
    sheet, height = _blank(rng, rng.uniform(1.05, 1.5))
    _fill(sheet, height, rng.choice((layout.INVOICE, layout.RECEIPT, _choose_blocks(sheet))))
    return _on_paper(sheet, height, rng.gauss(0, 4) if rng.random() < 0.85 else rng.uniform(-45, 45), tilt=0.04)


def screen(rng: Random) -> Scene:
    """A screenshot or a poster: clean type, in panels of colour."""
    sheet, height = _blank(rng, rng.uniform(1.05, 1.5))
    blocks = layout.SCREEN if rng.random() < 0.6 else layout.POSTER
    body = replace(styles.printed(rng, height, capitals=0.05, sans=0.85), weight=0)
    body = styles.typed(rng, height, capitals=0) if rng.random() < 0.12 else body
    is_light = rng.random() < 0.65
    ground, ink = np.empty((2, SIDE, SIDE, 3), np.uint8)
    colours.paint(ground, (255, 255, 255) if is_light and rng.random() < 0.5 else colours.tone(rng, is_light))
    colours.paint(ink, colours.tone(rng, not is_light))
    for column in _columns(Column(sheet, rng.uniform(-30, 20), SIDE + rng.uniform(-20, 30), body, body, 1)):
        for left, top, right, bottom in layout.fill(column, blocks):
            panel, kind = (left - 4, top - 1, right + 4, bottom + 1), rng.random()
            area, is_panel_light = window(ground, panel), rng.random() < 0.5 if kind < 0.35 else is_light
            if kind < 0.35:
                colours.paint(area, colours.tone(rng, is_panel_light))
            if kind < 0.08 and area.size:
                area[:] = cv2.addWeighted(area, 0.75, colours.clutter(rng, *area.shape[1::-1]), 0.25, 0)
            if kind < 0.6:
                colours.paint(window(ink, panel), colours.tone(rng, not is_panel_light))
    image = colours.blend(ground, ink, sheet.coverage())
    return Scene(wear.compress(rng, image) if rng.random() < 0.25 else image, sheet, sheet.corners())


#: Each kind, with its share of the records.
SCENES: dict[Callable[[Random], Scene], float] = {
    scan: 0.42,
    receipt: 0.2,
    photograph: 0.14,
    screen: 0.12,
    clean: 0.07,
    drawing: 0.05,
}


def _blank(rng: Random, enlargement: float = 1) -> tuple[Sheet, float]:
    """A sheet, and the height of its capitals. Most pages are 8 to 12 points at about 90 dots an inch."""
    sheet = Sheet(rng, lettering=scripts.choose(rng, _LATIN))
    height = rng.triangular(5, 11, 7.5) if rng.random() < 0.88 else rng.uniform(10, 18)
    return sheet, height * max(enlargement, _SQUARES if sheet.has_squares else 1)


def _choose_blocks(sheet: Sheet) -> Mapping[Block, float]:
    kinds = (layout.FORM, layout.LETTER, layout.INVOICE, layout.POSTER, layout.BOOK)
    (blocks,) = sheet.rng.choices(kinds, (3, 2, 3, 0.5, 2) if sheet.has_squares else (7, 1.5, 1, 0.3, 0))
    return blocks


def _on_paper(sheet: Sheet, height: float, degrees: float, tilt: float) -> Scene:
    rng = sheet.rng
    view = views.perspective(rng, SIDE, SIDE, (SIDE / 2, SIDE / 2), degrees, tilt)
    coverage = cv2.warpPerspective(sheet.coverage(), view, (SIDE, SIDE))
    if rng.random() < 0.15:
        coverage = wear.show_through(rng, coverage)
    white = rng.uniform(225, 255)
    paper = tuple(white - rng.choice((0, 30)) * rng.random() for _ in range(3))
    image = wear.colourise(coverage, paper, colours.tone(rng, light=False))
    if rng.random() < 0.25:
        image = wear.overprint(rng, image, marks.seal(rng))
    if rng.random() < 0.6:
        image = wear.uneven_light(rng, image)
    return Scene(_through_camera(rng, image, height), sheet, views.project(sheet.corners(), view))


def _fill(sheet: Sheet, height: float, blocks: Mapping[Block, float]) -> None:
    rng = sheet.rng
    if blocks is layout.RECEIPT and rng.random() < 0.7:
        body = styles.thermal(rng, height)
    else:
        body = styles.typed(rng, height) if rng.random() < 0.3 else styles.printed(rng, height, capitals=0.3)
    entry = body if blocks is layout.RECEIPT else _entry(rng, body)
    page = Column(sheet, rng.uniform(-40, 16), SIDE + rng.uniform(-16, 40), body, entry, rng.uniform(0.6, 1.4))
    if rng.random() < 0.25:
        page = _with_margin(page)
    for column in _columns(page):
        list(layout.fill(column, blocks))
    if rng.random() < 0.08:  # someone has ringed or struck something
        x, y = rng.uniform(0, SIDE), rng.uniform(0, SIDE)
        ring = marks.ellipse((x, y, x + rng.uniform(20, 90), y + rng.uniform(14, 40)))
        sheet.stroke(ring[: rng.choice((8, 24))], rng.uniform(0.5, 1.2))


def _entry(rng: Random, body: Style) -> Style:
    kind, height = rng.random(), max(body.height, 6.5) * rng.uniform(0.95, 1.2)
    if kind < 0.15:
        return styles.handwritten(rng, min(height * rng.uniform(1.1, 1.6), 20))
    return styles.typed(rng, height) if kind < 0.6 else styles.printed(rng, height) if kind < 0.75 else body


def _with_margin(page: Column) -> Column:
    """Gives up a strip on one side, for a stamp that is turned on its side, or for dirt."""
    sheet, rng = page.sheet, page.sheet.rng
    on_left = rng.random() < 0.5
    left = 0 if on_left else SIDE - 42
    if rng.random() < 0.6:
        stamp = layout.stamped(sheet, 200)
        sheet.paste(stamp, left + 4, rng.randint(0, SIDE - stamp.width), turns=rng.choice((1, 3, 3)))
    else:
        marks.margin_dirt(sheet, left, left + 40)
    return replace(page, left=42) if on_left else replace(page, right=left)


def _columns(page: Column) -> list[Column]:
    rng, size = page.sheet.rng, page.body.height
    if rng.random() > 0.2 or size > 12:
        return [page]
    middle, gutter = SIDE * rng.uniform(0.4, 0.6), rng.uniform(0.9, 2) * size
    if rng.random() < 0.4:
        page.sheet.rule(middle, 0, middle, SIDE, page.pen)
    return [replace(page, right=middle - gutter), replace(page, left=middle + gutter)]


def _through_camera(rng: Random, image: NDArray[np.uint8], height: float) -> NDArray[np.uint8]:
    image = noise.disturb(rng, wear.soften(rng, image, height), rng.choice((1, 2)), rng.uniform(0, 7))
    return wear.compress(rng, image) if rng.random() < 0.3 else image
