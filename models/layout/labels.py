"""The lines and directions of labelled words. Generated words know theirs, and for others their shapes must tell."""

import math
from collections import defaultdict
from collections.abc import Sequence

import cv2
import numpy as np
from scipy.sparse.csgraph import connected_components

#: A rectangle with a lower ratio of its sides says nothing of the way in which its text runs.
_ELONGATED = 1.4
#: Text is taken to be upright if it runs within this angle of the image's top edge.
_STEEPEST = math.radians(40)
#: Of two words on one line: their gap and their offset across it in heights, the ratio of those, and their angle.
_WIDEST_SPACE, _OFFSET, _HEIGHT_RATIO, _BEND = 1.0, 0.35, 1.7, math.radians(15)


def lines_of(
    polygons: Sequence[np.ndarray], text_lines: Sequence[int | None], up: np.ndarray, join: bool
) -> list[list[int]]:
    """The indices of each line's words. With `join`, those that have no line are joined to their close neighbours.

    `up` is the unit vector towards the image's top.
    """
    known = defaultdict(list)
    for index, line in enumerate(text_lines):
        if line is not None:
            known[line].append(index)
    others = [index for index, line in enumerate(text_lines) if line is None]
    straight = [index for index in others if join and len(polygons[index]) == 4]
    joined = [[straight[at] for at in group] for group in neighbours([polygons[index] for index in straight], up)]
    return [*known.values(), *joined, *([index] for index in sorted({*others} - {*straight}))]


def neighbours(polygons: Sequence[np.ndarray], up: np.ndarray) -> list[list[int]]:
    """Groups of words that follow each other closely."""
    if not polygons:
        return []
    centres = np.array([polygon.mean(axis=0) for polygon in polygons])
    tops = np.array([up if (own := guess_up(polygon, up)) is None else own for polygon in polygons])
    alongs = tops[:, ::-1] * (-1, 1)
    heights = np.array([np.ptp(polygon @ top) for polygon, top in zip(polygons, tops, strict=True)])
    lengths = np.array([np.ptp(polygon @ along) for polygon, along in zip(polygons, alongs, strict=True)])
    steps = centres - centres[:, None]
    lower, higher = np.minimum.outer(heights, heights), np.maximum.outer(heights, heights)
    gaps = np.abs((steps * alongs[:, None]).sum(axis=2)) - np.add.outer(lengths, lengths) / 2
    offsets = np.abs((steps * tops[:, None]).sum(axis=2))
    close = (gaps < _WIDEST_SPACE * higher) & (offsets < _OFFSET * higher)
    alike = (higher < _HEIGHT_RATIO * lower) & (tops @ tops.T > math.cos(_BEND))
    count, groups = connected_components(close & alike, directed=False)
    return [np.flatnonzero(groups == group).tolist() for group in range(count)]


def outline(words: Sequence[np.ndarray]) -> np.ndarray:
    """Around a line's words. Curved ones come in their order, each with its top and then its bottom backwards."""
    if len(words) == 1:
        return words[0]
    if all(len(word) == 4 for word in words):
        return cv2.boxPoints(cv2.minAreaRect(np.vstack(words).astype(np.float32)))
    tops, bottoms = zip(*(np.array_split(word, 2) for word in words), strict=True)
    return np.vstack([*tops, *bottoms[::-1]])


def known_up(polygon: np.ndarray) -> np.ndarray:
    """Of a generated word, whose polygon begins with its top."""
    top, bottom = np.array_split(polygon, 2)
    return top.mean(axis=0) - bottom.mean(axis=0)


def guess_up(polygon: np.ndarray, up: np.ndarray) -> np.ndarray | None:
    """The unit vector, if the word lies about level in an image whose top is `up`."""
    _, (width, height), degrees = cv2.minAreaRect(np.asarray(polygon, np.float32))
    if max(width, height) <= _ELONGATED * min(width, height):
        return None
    angle = math.radians(degrees + (90 if width > height else 0))
    across = np.array([math.cos(angle), math.sin(angle)])
    agreement = across @ up
    return across * np.sign(agreement) if abs(agreement) > math.cos(_STEEPEST) else None
