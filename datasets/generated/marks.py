"""What a page has in ink besides words and rules. None of it is labelled."""

from random import Random

import cv2
import numpy as np
from numpy.typing import NDArray

from psenet.datasets.generated import noise
from psenet.datasets.generated.fonts import Box
from psenet.datasets.generated.sheet import ZOOM, Sheet


def ellipse(box: Box, corners: int = 24) -> NDArray[np.float64]:
    left, top, right, bottom = box
    angles = np.linspace(0, 2 * np.pi, corners, endpoint=False)
    return (np.column_stack([np.sin(angles), -np.cos(angles)]) + 1) / 2 * (right - left, bottom - top) + (left, top)


def check_box(sheet: Sheet, left: float, baseline: float, size: float, thickness: float, is_round: bool) -> None:
    rng, top = sheet.rng, baseline - size
    if is_round:
        sheet.stroke(ellipse((left, top, left + size, baseline)), thickness, closed=True)
    else:
        sheet.frame((left, top, left + size, baseline), thickness)
    if rng.random() < 0.3:
        tick, cross = [(0.1, 0.5), (0.4, 0.9), (1.2, -0.3)], [(0, 0), (1, 1), (0.5, 0.5), (1, 0), (0, 1)]
        sheet.stroke(np.multiply(rng.choice((tick, cross)), size) + np.array((left, top)), rng.uniform(0.6, 1.4))


def scribble(sheet: Sheet, box: Box) -> None:
    """A signature: loops of changing size that drift to the right."""
    rng, (left, top, right, bottom) = sheet.rng, box
    loops = rng.randint(2, 7)
    along = np.linspace(0, 1, 14 * loops)
    angles = 2 * np.pi * loops * along ** rng.uniform(0.8, 1.5)
    sizes = np.interp(along, np.linspace(0, 1, loops + 1), [1, *(rng.random() ** 1.5 for _ in range(loops))])
    up = sizes * np.sin(angles) * (bottom - top) / 2
    x = left + along * (right - left) + sizes * np.cos(angles) * rng.uniform(2, 14) + up * rng.uniform(0, 0.9)
    sheet.stroke(np.column_stack([x, (top + bottom) / 2 - up - along * rng.uniform(-3, 8)]), rng.uniform(0.5, 1.4))


def emblem(sheet: Sheet, box: Box) -> None:
    """A logo or an icon: shapes within shapes."""
    rng, (left, top, right, bottom) = sheet.rng, box
    outline = ellipse(box, rng.choice((3, 4, 5, 6, 24, 24)))
    is_solid = rng.random() < 0.6
    if is_solid:
        sheet.fill(outline)
    else:
        sheet.stroke(outline, rng.uniform(0.7, 2), closed=True)
    for _ in range(rng.randint(0, 4)):
        x, y = rng.uniform(left, right), rng.uniform(top, bottom)
        part = (outline - (x, y)) * rng.uniform(0.15, 0.6) + (x, y)
        sheet.fill(part[:: rng.choice((1, 1, 2))], 0 if is_solid else 255)


def picture(sheet: Sheet, box: Box) -> None:
    """A photograph as a copier leaves it, in blots or in dots."""
    rng, area = sheet.rng, sheet.area(box)
    if area.size:
        tones = noise.disturb(rng, noise.field(rng, area.shape, 64), 16, rng.uniform(5, 30))
        tones = noise.disturb(rng, tones, rng.choice((2, 4)), rng.uniform(0, 40))
        contrast = rng.uniform(1.5, 8)
        area[:] = cv2.addWeighted(tones, contrast, tones, 0, 128 - contrast * rng.uniform(105, 150))


def shade(sheet: Sheet, box: Box) -> None:
    """The dots of a grey ground, behind whatever is written there."""
    rng, area = sheet.rng, sheet.area(box)
    if rng.random() < 0.5:
        area[noise.field(rng, area.shape, 2) > rng.uniform(155, 185)] = 255
    else:
        np.maximum(area, rng.randint(25, 80), out=area)


def chart(sheet: Sheet, box: Box) -> None:
    rng, (left, top, right, bottom) = sheet.rng, box
    sheet.stroke([(left, top), (left, bottom), (right, bottom)], rng.uniform(0.5, 1.5))
    xs, kind = np.linspace(left, right, rng.randint(4, 14)).tolist(), rng.random()
    for x in xs:
        sheet.rule(x, top if kind > 0.8 else bottom - 3, x, bottom, 0.6)
    if kind < 0.5:
        for x in xs[:-1]:
            bar = (x + 2, rng.uniform(top, bottom - 3), x + 0.7 * (xs[1] - left), bottom)
            sheet.frame(bar, 0.7)
            sheet.area(bar)[:: 1 if kind < 0.3 else 5] = 255
    else:
        for _ in range(rng.randint(1, 3)):
            sheet.stroke([(x, rng.uniform(top, bottom)) for x in xs], rng.uniform(0.5, 1.5))


def barcode(sheet: Sheet, box: Box) -> None:
    rng, area = sheet.rng, sheet.area(box)
    if area.size:
        cell, is_square = rng.randint(2, 6), rng.random() < 0.3
        shape = (area.shape[0] // cell + 1 if is_square else 1, area.shape[1] // cell + 1)
        bits = (noise.field(rng, shape, 1) > 128) * np.uint8(255)
        area[:] = cv2.resize(bits, area.shape[::-1], interpolation=cv2.INTER_NEAREST)


def seal(rng: Random) -> NDArray[np.uint8]:
    """The coverage of a round stamp with a star, or of a stroke of a pen, somewhere on a record."""
    sheet = Sheet(rng)
    x, y, width = rng.uniform(-20, sheet.width), rng.uniform(-20, sheet.height), rng.uniform(60, 150)
    height = width * rng.choice((1, 0.7))
    if rng.random() < 0.3:
        scribble(sheet, (x, y, x + width, y + height / 2))
        return sheet.coverage()
    sheet.stroke(ellipse((x, y, x + width, y + height), 40), rng.uniform(1, 3), closed=True)
    points = ellipse((x + 0.35 * width, y + 0.35 * height, x + 0.65 * width, y + 0.65 * height), 5)
    sheet.fill(points[[0, 2, 4, 1, 3]])
    fade(sheet)
    return sheet.coverage()


def fade(sheet: Sheet) -> None:
    """Leaves gaps in the ink, as a dry stamp does."""
    sheet.ink[noise.field(sheet.rng, sheet.ink.shape, 4) > sheet.rng.uniform(150, 220)] = 0


def margin_dirt(sheet: Sheet, left: float, right: float) -> None:
    """Punch holes, or the black beyond the paper's edge, in a strip with no words."""
    rng = sheet.rng
    if rng.random() < 0.5:
        size, top = rng.uniform(0.5, 0.9) * min(right - left, 28), rng.uniform(0, 150)
        for y in (top, top + rng.uniform(100, 260)):
            sheet.fill(ellipse((left + 2, y, left + 2 + size, y + size)))
    else:
        edge = [(rng.uniform(left, left + (right - left) / 3) + 3, y) for y in range(-20, sheet.height + 60, 60)]
        if rng.random() < 0.5:
            sheet.fill([(left, -20), *edge, (left, sheet.height + 60)])
        else:
            sheet.stroke(edge, rng.uniform(0.5, 2))


def specks(sheet: Sheet) -> None:
    """Dust all over, or in one cloud or trail."""
    rng = sheet.rng
    x, y = rng.uniform(0, sheet.width), rng.uniform(0, sheet.height)
    across, down = rng.choice(((200, 200), (200, 200), (15, 15), (2, 90), (60, 4)))
    for _ in range(round(4 * 20 ** rng.random())):
        centre = round(rng.gauss(x, across) * ZOOM), round(rng.gauss(y, down) * ZOOM)
        cv2.circle(sheet.ink, centre, rng.choice((1, 1, 1, 1, 2, 2, 3)), 255, -1)
