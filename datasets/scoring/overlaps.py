"""Measures how detections overlap words. The protocols need nothing else of the geometry."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

#: What a protocol returns: the matched pairs as (word, detection), and the credit for recall and for precision.
Matches = tuple[list[tuple[int, int]], float, float]


@dataclass(frozen=True)
class Overlaps:
    """The pairs that overlap, ordered by word and then by detection. Each field has one entry a pair."""

    word: NDArray[np.intp]
    detection: NDArray[np.intp]
    shared_area: NDArray[np.float64]
    word_area: NDArray[np.float64]
    detection_area: NDArray[np.float64]

    @property
    def iou(self) -> NDArray[np.float64]:
        return self.shared_area / (self.word_area + self.detection_area - self.shared_area)


def to_shapes(polygons: Sequence[NDArray]) -> NDArray[np.object_]:
    """Valid Shapely geometries for (points, 2) polygons.

    A polygon that crosses itself becomes its lobes. One that encloses nothing has no area to match.
    """
    shapes = np.empty(len(polygons), object)
    shapes[:] = [shapely.Polygon(points if len(points) >= 3 else None) for points in polygons]
    broken = ~shapely.is_valid(shapes)
    # The buffer drops the stray lines that a repair can leave, which older GEOS cannot intersect.
    shapes[broken] = shapely.buffer(shapely.make_valid(shapes[broken]), 0)
    return shapes


def find_overlaps(words: NDArray[np.object_], detections: NDArray[np.object_]) -> Overlaps:
    """Intersects only the pairs whose bounding boxes meet, so a full page takes about linear time."""
    word, detection = shapely.STRtree(detections).query(words)
    with np.errstate(all="ignore"):  # older GEOS leaves floating-point flags set, which NumPy would warn of
        shared = shapely.area(shapely.intersection(words[word], detections[detection]))
    order = np.lexsort((detection, word))
    order = order[shared[order] > 0]
    word, detection = word[order], detection[order]
    return Overlaps(word, detection, shared[order], shapely.area(words)[word], shapely.area(detections)[detection])
