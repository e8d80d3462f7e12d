"""Scores one image: a protocol turns the overlaps of words and detections into matches, and those into counts."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass

import numpy as np
import shapely
from numpy.typing import NDArray

from psenet.datasets.records import Instance
from psenet.errors import ConfigError

#: What a protocol returns: the matched pairs as (word, detection), and the credit for recall and for precision.
Matches = tuple[list[tuple[int, int]], float, float]
#: DetEval's thresholds.
MIN_RECALL, MIN_PRECISION = 0.7, 0.6
#: What each word and each detection of a split or a merge is worth.
PART_CREDIT = 0.8
MIN_IOU = 0.5
#: A detection with more than this share of its area in one ignored word is dropped.
MAX_IGNORED_SHARE = 0.5


@dataclass(frozen=True)
class Counts:
    """Add them over images, or field by field over ranks, and divide only at the end."""

    images: int = 0
    #: Words that are not ignored.
    ground_truth: int = 0
    #: Detections that do not lie on an ignored word.
    detections: int = 0
    #: What the matches are worth. The IoU protocol gives both 1 a match; DetEval gives part credit for splits.
    recall_credit: float = 0.0
    precision_credit: float = 0.0

    def __add__(self, other: "Counts") -> "Counts":
        # Credits are multiples of a fifth. Rounding makes their sum the same in any order, so for any rank count.
        return Counts(*(round(ours + theirs, 6) for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    @property
    def precision(self) -> float:
        return self.precision_credit / self.detections if self.detections else 0.0

    @property
    def recall(self) -> float:
        return self.recall_credit / self.ground_truth if self.ground_truth else 0.0

    @property
    def hmean(self) -> float:
        total = self.precision + self.recall
        return 2 * self.precision * self.recall / total if total else 0.0

    def summary(self) -> dict[str, float]:
        return {"precision": self.precision, "recall": self.recall, "hmean": self.hmean, "images": self.images}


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


def match_by_deteval(overlaps: Overlaps) -> Matches:
    """Total-Text's DetEval: one word to one detection first, then one to several, and then several to one.

    Of a pair, "recall" is the overlap over the word's area and "precision" the overlap over the detection's.
    Which comparisons are strict follows the official script, on which published figures depend.
    """
    word, detection = overlaps.word, overlaps.detection
    recall, precision = overlaps.shared_area / overlaps.word_area, overlaps.shared_area / overlaps.detection_area
    free_word = np.ones(word.max(initial=-1) + 1, bool)
    free_detection = np.ones(detection.max(initial=-1) + 1, bool)
    matches: list[NDArray[np.intp]] = []

    def take(pairs: NDArray[np.intp]) -> None:
        free_word[word[pairs]] = free_detection[detection[pairs]] = False
        matches.append(pairs)

    for pairs in _pairs_of_each(word):
        covering = pairs[recall[pairs] > MIN_RECALL]
        if len(covering) == 1 == np.count_nonzero(precision[pairs] > MIN_PRECISION):
            take(covering)

    for pairs in _pairs_of_each(word):
        if len(pairs) > 1 and free_word[word[pairs[0]]]:
            pieces = pairs[free_detection[detection[pairs]] & (precision[pairs] >= MIN_PRECISION)]
            if recall[pieces].sum() >= MIN_RECALL:
                take(pieces)

    for pairs in _pairs_of_each(detection):
        if len(pairs) > 1 and free_detection[detection[pairs[0]]]:
            merged = pairs[free_word[word[pairs]] & (recall[pairs] >= MIN_PRECISION)]
            if precision[merged].sum() >= MIN_PRECISION and (len(merged) > 1 or recall[merged[0]] >= MIN_RECALL):
                take(merged)

    def credit(side: NDArray[np.intp]) -> float:
        return float(sum(1 if len(pairs) == 1 else PART_CREDIT * len(set(side[pairs])) for pairs in matches))

    hits = [(word[pair], detection[pair]) for pairs in matches for pair in pairs]
    return hits, credit(word), credit(detection)


def _pairs_of_each(owners: NDArray[np.intp]) -> list[NDArray[np.intp]]:
    """For each word, or each detection, in order, the indices of the pairs that it is in."""
    order = np.argsort(owners, kind="stable")
    return np.split(order, np.unique(owners[order], return_index=True)[1])[1:]


@dataclass(frozen=True)
class Matching:
    """One image's score, with indices into the instances and the detections that were given."""

    counts: Counts
    #: As (word, detection).
    hits: list[tuple[int, int]]
    #: Words that are not ignored and have no match.
    misses: list[int]
    #: Detections that have no match and do not lie on an ignored word.
    false_alarms: list[int]


def match_by_iou(overlaps: Overlaps) -> Matches:
    """ICDAR 2015: each word in turn takes the first free detection with an IoU above one half."""
    close = overlaps.iou > MIN_IOU
    pairs: dict[int, int] = {}
    detections: set[int] = set()
    for word, detection in zip(overlaps.word[close], overlaps.detection[close], strict=True):
        if word not in pairs and detection not in detections:
            pairs[word] = detection
            detections.add(detection)
    return list(pairs.items()), float(len(pairs)), float(len(pairs))


PROTOCOLS: dict[str, Callable[[Overlaps], Matches]] = {"iou": match_by_iou, "deteval": match_by_deteval}


def score_image(detections: Sequence[NDArray], instances: Sequence[Instance], protocol: str = "iou") -> Counts:
    return match_image(detections, instances, protocol).counts


def match_image(detections: Sequence[NDArray], instances: Sequence[Instance], protocol: str = "iou") -> Matching:
    """`detections` are polygons, (points, 2) as x, y in the same pixels as the instances."""
    if protocol not in PROTOCOLS:
        raise ConfigError(f"There is no scoring protocol {protocol!r}. Use {' or '.join(PROTOCOLS)}.")
    counted = [index for index, word in enumerate(instances) if not word.ignore]
    words = to_shapes([instances[index].polygon for index in counted])
    ignored = to_shapes([word.polygon for word in instances if word.ignore])
    found = to_shapes(detections)

    on_ignored = find_overlaps(ignored, found)
    dropped = on_ignored.shared_area > MAX_IGNORED_SHARE * on_ignored.detection_area
    kept = np.delete(np.arange(len(found)), on_ignored.detection[dropped]).tolist()
    pairs, *credits = PROTOCOLS[protocol](find_overlaps(words, found[kept]))
    hits = [(counted[word], kept[detection]) for word, detection in pairs]
    misses = sorted(set(counted) - {word for word, _ in hits})
    false_alarms = sorted(set(kept) - {detection for _, detection in hits})
    return Matching(Counts(1, len(counted), len(kept), *credits), hits, misses, false_alarms)
