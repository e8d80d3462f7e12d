"""Joins what passes at two scales have found, so that each word comes from the one that saw it at a good size.

Heights are in the image's own pixels. A pass finds pieces of a word that is too large for it, and blots where
several are too small.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from psenet.datasets.text_sizes import text_height
from psenet.detection.inference.auto_scale import HIGHEST_TEXT, LOWEST_TEXT
from psenet.detection.inference.reading_order import boxes_of
from psenet.models.postprocess import Detection

#: A find is a blot if words of under half its height cover this share of it.
_BLOT = 0.3
#: Up to this height in its own pixels, a pass still finds a word better than one at a quarter of its scale does.
_HUGE = 1.3 * HIGHEST_TEXT


def with_larger(found: Sequence[Detection], scale: float, coarser: Sequence[Detection]) -> list[Detection]:
    """What a pass at `scale` has `found`, and the words of a `coarser` one that were too large for it."""
    large = [word for word in coarser if text_height(word.polygon) * scale > _HUGE]
    return _merge(large, found, lowest=0, trusted=_HUGE / scale)


def with_smaller(found: Sequence[Detection], scale: float, finer: Sequence[Detection]) -> list[Detection]:
    """What a pass at `scale` has `found`, and the words of a `finer` one that were too small for it."""
    small = [word for word in finer if text_height(word.polygon) * scale < 2 * LOWEST_TEXT]
    return _merge(found, small, lowest=1.5 * LOWEST_TEXT / scale, trusted=0)


def _merge(coarse: Sequence[Detection], fine: Sequence[Detection], lowest: float, trusted: float) -> list[Detection]:
    """Where both have words, the coarse one wins, unless it is under `lowest` or a blot.

    Fine words under the height `trusted` are no pieces, and so show a blot too.
    """
    if not (coarse and fine):
        return [*coarse, *fine]
    boxes = boxes_of([word.polygon for word in fine])
    kept, beaten = [], set[int]()
    for word in coarse:
        rivals = overlapping(word.polygon, fine, boxes, 1 / 3)
        height = text_height(word.polygon)
        small = [fine[at].polygon for at in rivals if text_height(fine[at].polygon) < max(height / 2, trusted)]
        is_blot = sum(map(cv2.contourArea, small)) > _BLOT * cv2.contourArea(word.polygon)
        if not rivals or (height >= lowest and not is_blot):
            kept.append(word)
            beaten.update(rivals)
    return [*kept, *(word for at, word in enumerate(fine) if at not in beaten)]


def overlapping(polygon: np.ndarray, others: Sequence[Detection], boxes: np.ndarray, least: float) -> list[int]:
    """Those of the `others`, in their `boxes`, that share more than that part of its area or of their own."""
    near = (boxes[:, :2] < polygon.max(axis=0)).all(axis=1) & (boxes[:, 2:] > polygon.min(axis=0)).all(axis=1)
    return [at for at in np.flatnonzero(near).tolist() if shared_part(polygon, others[at].polygon) > least]


def shared_part(first: np.ndarray, second: np.ndarray) -> float:
    """Of the smaller one's area. Polygons count as their convex hulls."""
    hulls = cv2.convexHull(first), cv2.convexHull(second)
    return cv2.intersectConvexConvex(*hulls)[0] / max(min(map(cv2.contourArea, hulls)), 1)
