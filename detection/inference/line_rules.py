"""Joins words into lines by their shapes alone, for a model that has not learnt lines.

The work is done on boxes (n, 4) of left, top, right and bottom, on the page turned level. Distances are counted in
heights of the text.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import cv2
import numpy as np

from psenet.detection.inference.line_order import NARROWEST_COLUMN
from psenet.detection.inference.reading_order import boxes_of, levelling, page_slant
from psenet.detection.inference.strips import Strip, fit_strip, straight_strip

_WIDEST_SPACE = 1.6
#: Words whose heights differ by more than this factor are on different lines.
_HEIGHT_RATIO = 2.5
#: A space between columns may be this narrow, if at least so many lines start along its right side.
_NARROWEST_GUTTER, _LINES_ALONG_GUTTER = 0.7, 5


def join_words(polygons: Sequence[np.ndarray]) -> list[tuple[list[int], np.ndarray]]:
    """Each line's words from left to right, and its outline, which avoids other lines. The text is about level."""
    slant = page_slant(polygons)
    # The words' own angles are rough, so the lines that they give are used to level the page again.
    slant = _slant_of_lines(polygons, _join(polygons, slant), slant)
    corners = np.array([cv2.boxPoints(cv2.minAreaRect(polygon.astype(np.float32))) for polygon in polygons])
    return [
        (group, _outline([polygons[at] for at in group], slant, np.delete(corners, group, axis=0)))
        for group in _join(polygons, slant)
    ]


def _slant_of_lines(polygons: Sequence[np.ndarray], groups: Sequence[list[int]], default: float) -> float:
    """The median angle of the lines with three words or more, where long ones count more."""
    boxes = boxes_of(polygons)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    spans = np.array([centres[group[-1]] - centres[group[0]] for group in groups if len(group) > 2])
    if len(spans) < 3:
        return default
    spans = spans[np.arctan2(spans[:, 1], spans[:, 0]).argsort()]
    lengths = np.linalg.norm(spans, axis=1).cumsum()
    across, down = spans[np.searchsorted(lengths, lengths[-1] / 2)]
    return math.atan2(down, across)


def _join(polygons: Sequence[np.ndarray], slant: float) -> list[list[int]]:
    """Each line's words from left to right. The closest neighbours are joined first, so a line never forks."""
    level = [polygon @ levelling(slant) for polygon in polygons]
    boxes, ends = boxes_of(level), np.array([_ends(polygon) for polygon in level])
    usual_height = float(np.median(ends[:, 1] - ends[:, 0]))
    links = [link for index in range(len(boxes)) for link in _links(index, boxes, ends, usual_height)]
    following: dict[int, int] = {}
    joined: set[int] = set()
    for _, first, second in sorted(links):
        if first not in following and second not in joined:
            following[first] = second
            joined.add(second)

    groups = [[index] for index in range(len(boxes)) if index not in joined]
    for group in groups:
        while group[-1] in following:
            group.append(following[group[-1]])
    usual_space = np.median([boxes[second, 0] - boxes[first, 2] for first, second in following.items()] or [0])
    narrowest = max(1.5 * float(usual_space), _NARROWEST_GUTTER * usual_height)
    return [line for group in groups for line in _cut_at_gutters(group, boxes, narrowest, usual_height)]


def _ends(polygon: np.ndarray) -> np.ndarray:
    """The top and bottom of a word's left end, and of its right end. They differ if it is tilted or curved."""
    _, sides, _ = cv2.minAreaRect(polygon.astype(np.float32))
    top, bottom = polygon[:, 1].min(), polygon[:, 1].max()
    if len(polygon) == 4 and bottom - top < 1.3 * min(sides):
        return np.array([top, bottom, top, bottom])
    steps = np.linspace(0, 1, 16, endpoint=False)[:, None, None]
    x, y = (polygon + steps * (np.roll(polygon, -1, axis=0) - polygon)).reshape(-1, 2).T
    reach = cv2.contourArea(polygon.astype(np.float32)) / max(*sides, 1)
    left, right = y[x <= x.min() + reach], y[x >= x.max() - reach]
    return np.array([left.min(), left.max(), right.min(), right.max()])


def _links(index: int, boxes: np.ndarray, ends: np.ndarray, usual_height: float) -> list[tuple[float, int, int]]:
    """The cost of each word that could follow this one."""
    (left, _, right, _), (top, bottom) = boxes[index], ends[index, 2:]
    lower, higher = np.sort([ends[:, 1] - ends[:, 0], np.full(len(ends), bottom - top)], axis=0).clip(min=1)
    shared = (np.minimum(ends[:, 1], bottom) - np.maximum(ends[:, 0], top)) / lower
    space = (boxes[:, 0] - right) / higher
    fits = (boxes[:, 0] > left) & (boxes[:, 2] > right) & (space > -0.7) & (space < _WIDEST_SPACE)
    mark = lower < 0.5 * usual_height  # a dash is flat, and a comma hangs below its line
    fits &= np.where(
        mark, (shared >= 0) & (higher < 2 * usual_height), (shared > 0.5) & (higher < _HEIGHT_RATIO * lower)
    )
    shift = np.abs(ends[:, :2].mean(axis=1) - (top + bottom) / 2) / higher
    cost = np.abs(space) + (1 - shared) / 2 + np.where(mark, 0, 2 * shift)
    return [(cost[other], index, other) for other in np.flatnonzero(fits).tolist()]


def _cut_at_gutters(group: list[int], boxes: np.ndarray, narrowest: float, height: float) -> list[list[int]]:
    lines = [group[:1]]
    for first, second in pairwise(group):
        start = lines[-1][0]
        if boxes[second, 0] - boxes[first, 2] > narrowest and _aligned(boxes, second, height) >= _LINES_ALONG_GUTTER:
            short = boxes[first, 2] - boxes[start, 0] < NARROWEST_COLUMN * height
            if not (short and _aligned(boxes, start, height) > 1):  # which would be a list's bullet or number
                lines.append([])
        lines[-1].append(second)
    return lines


def _aligned(boxes: np.ndarray, word: int, height: float) -> int:
    """How many words start where this one does, along one white channel."""
    middles, left = (boxes[:, 1] + boxes[:, 3]) / 2, boxes[word, 0]
    across = middles[(boxes[:, 0] < left - 0.4 * height) & (boxes[:, 2] > left - 0.4 * height)]
    above = across[across < middles[word]].max(initial=-np.inf)
    below = across[across > middles[word]].min(initial=np.inf)
    return int(np.sum((np.abs(boxes[:, 0] - left) < 0.3 * height) & (middles > above) & (middles < below)))


def _outline(polygons: Sequence[np.ndarray], slant: float, others: np.ndarray) -> np.ndarray:
    """Clockwise around a line's words: a rectangle, or if that is far too high, the words' own tops and bottoms."""
    if len(polygons) == 1:
        return polygons[0]
    points = np.vstack(polygons)
    _, _, degrees = cv2.minAreaRect(points.astype(np.float32))
    level, own = (straight_strip(points, angle) for angle in (slant, math.radians((degrees + 45) % 90 - 45)))
    strips, corners = [own if own.height < 0.85 * level.height else level], 2
    words = [fit_strip(word, slant, strips[0].height) for word in polygons]
    if strips[0].height > 1.6 * max(word.height for word in words):
        strips, corners = words, 7
    else:
        strips = [_clear_of(others, strips[0], polygons)]
    tops, bottoms = zip(*(strip.edges(min(corners, len(strip.centre))) for strip in strips), strict=True)
    return np.vstack([np.vstack(tops), np.vstack(bottoms)[::-1]])


def _clear_of(others: np.ndarray, strip: Strip, polygons: Sequence[np.ndarray]) -> Strip:
    """Where a straight strip cuts into other words (n, 4, 2), that side is drawn in to its own words' usual edge.

    In closely set text, one loose polygon would otherwise bring half of the next line into the crop.
    """
    (start, end), half = strip.centre, strip.height / 2
    turn = levelling(math.atan2(*(end - start)[::-1]))
    bands = boxes_of([(polygon - start) @ turn for polygon in polygons])[:, 1::2]
    heights = np.ptp(bands, axis=1)
    usual_top, usual_bottom = np.median(bands[heights >= heights.max() / _HEIGHT_RATIO], axis=0)  # without marks
    x, y = np.moveaxis((others - start) @ turn, 2, 0)
    y = y[(x.mean(axis=1) > 0) & (x.mean(axis=1) < strip.length)]
    top = min(usual_top, y[y.mean(axis=1) < usual_top].max(initial=-half))
    bottom = max(usual_bottom, y[y.mean(axis=1) > usual_bottom].min(initial=half))
    return Strip(strip.centre + turn[:, 1] * (top + bottom) / 2, bottom - top)
