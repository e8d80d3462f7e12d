"""Scores one image. A protocol turns the overlaps into matches, and credit for recall and for precision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from psenet.datasets.records import Instance
from psenet.datasets.scoring.counts import Counts
from psenet.datasets.scoring.deteval import match_by_deteval
from psenet.datasets.scoring.overlaps import Matches, Overlaps, find_overlaps, to_shapes
from psenet.errors import ConfigError

MIN_IOU = 0.5
#: A detection with more than this share of its area in one ignored word is dropped.
MAX_IGNORED_SHARE = 0.5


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
