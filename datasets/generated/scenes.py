"""The kinds of page: a scan, a photographed page, and a screen."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from random import Random
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from psenet.datasets.generated import colours, layout, marks, noise, styles, views, wear
from psenet.datasets.generated.fonts import Style
from psenet.datasets.generated.layout import Block, Column
from psenet.datasets.generated.sheet import SIDE, Sheet, window


class Scene(NamedTuple):
    #: (SIDE, SIDE, 3) RGB.
    image: NDArray[np.uint8]
    texts: list[str]
    #: (words, 4, 2) as x, y. A word may reach or lie outside the image.
    corners: NDArray[np.float64]


def scan(rng: Random) -> Scene:
    height = _text_height(rng)
    sheet = _page(rng, height, layout.FORM if rng.random() < 0.8 else layout.LETTER)
    if rng.random() < 0.5:
        marks.specks(sheet)
    corners = wear.skew(sheet, rng.gauss(0, 0.8)) if rng.random() < 0.4 else sheet.corners()
    if rng.random() < 0.8:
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
    return Scene(cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB), sheet.texts, corners)


def photograph(rng: Random) -> Scene:
    """A receipt or a page, as a phone or a colour scanner sees it."""
    height = _text_height(rng) * rng.uniform(1.1, 1.6)
    blocks = rng.choice((layout.RECEIPT, layout.RECEIPT, layout.LETTER, layout.FORM))
    sheet = _page(rng, height, blocks)
    if blocks is layout.RECEIPT and rng.random() < 0.4 and height > 9:  # printed in rows of dots
        sheet.ink[:: rng.choice((3, 4))] //= 4
    view = views.perspective(rng, SIDE, SIDE, (SIDE / 2, SIDE / 2), rng.gauss(0, 3), 0.04)
    coverage = cv2.warpPerspective(sheet.coverage(), view, (SIDE, SIDE))
    paper = tuple(rng.uniform(215, 255) for _ in range(3))
    image = wear.uneven_light(rng, wear.colourise(coverage, paper, colours.tone(rng, light=False)))
    return Scene(_through_camera(rng, image, height), sheet.texts, views.project(sheet.corners(), view))


def screen(rng: Random) -> Scene:
    """A screenshot or a poster: clean type, in panels of colour."""
    sheet, height = Sheet(rng), _text_height(rng) * rng.uniform(1.05, 1.6)
    body = replace(styles.printed(rng, height, capitals=0.05, sans=0.85), weight=0)
    body = styles.typed(rng, height, capitals=0) if rng.random() < 0.12 else body
    is_light = rng.random() < 0.65
    ground, ink = np.empty((2, SIDE, SIDE, 3), np.uint8)
    colours.paint(ground, (255, 255, 255) if is_light and rng.random() < 0.5 else colours.tone(rng, is_light))
    colours.paint(ink, colours.tone(rng, not is_light))
    for column in _columns(Column(sheet, rng.uniform(-30, 20), SIDE + rng.uniform(-20, 30), body, body, 1)):
        for left, top, right, bottom in layout.fill(column, layout.SCREEN):
            panel, kind = (left - 4, top - 1, right + 4, bottom + 1), rng.random()
            area, is_panel_light = window(ground, panel), rng.random() < 0.5 if kind < 0.35 else is_light
            if kind < 0.35:
                colours.paint(area, colours.tone(rng, is_panel_light))
            if kind < 0.08 and area.size:
                area[:] = cv2.addWeighted(area, 0.75, colours.clutter(rng, *area.shape[1::-1]), 0.25, 0)
            if kind < 0.6:
                colours.paint(window(ink, panel), colours.tone(rng, not is_panel_light))
    image = colours.blend(ground, ink, sheet.coverage())
    return Scene(wear.compress(rng, image) if rng.random() < 0.25 else image, sheet.texts, sheet.corners())


#: Each kind, with its share of the records.
SCENES: dict[Callable[[Random], Scene], float] = {scan: 0.72, photograph: 0.13, screen: 0.15}


def _text_height(rng: Random) -> float:
    """Of a capital. Most pages are 8 to 12 points at about 90 dots an inch."""
    return rng.triangular(5, 11, 7.5) if rng.random() < 0.88 else rng.uniform(10, 18)


def _page(rng: Random, height: float, blocks: Mapping[Block, float]) -> Sheet:
    sheet = Sheet(rng)
    is_typed = rng.random() < (0.7 if blocks is layout.RECEIPT else 0.35)
    body = styles.typed(rng, height) if is_typed else styles.printed(rng, height, capitals=0.3)
    page = Column(
        sheet, rng.uniform(-40, 16), SIDE + rng.uniform(-16, 40), body, _entry(rng, body), rng.uniform(0.6, 1.4)
    )
    if rng.random() < 0.25:
        page = _with_margin(page)
    for column in _columns(page):
        list(layout.fill(column, blocks))
    if rng.random() < 0.08:  # someone has ringed or struck something
        x, y = rng.uniform(0, SIDE), rng.uniform(0, SIDE)
        ring = marks.ellipse((x, y, x + rng.uniform(20, 90), y + rng.uniform(14, 40)))
        sheet.stroke(ring[: rng.choice((8, 24))], rng.uniform(0.5, 1.2))
    return sheet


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
    if rng.random() > 0.2 or size > 11:
        return [page]
    middle, gutter = SIDE * rng.uniform(0.4, 0.6), rng.uniform(0.9, 2) * size
    if rng.random() < 0.4:
        page.sheet.rule(middle, 0, middle, SIDE, page.pen)
    return [replace(page, right=middle - gutter), replace(page, left=middle + gutter)]


def _through_camera(rng: Random, image: NDArray[np.uint8], height: float) -> NDArray[np.uint8]:
    image = noise.disturb(rng, wear.soften(rng, image, height), rng.choice((1, 2)), rng.uniform(0, 7))
    return wear.compress(rng, image) if rng.random() < 0.3 else image
