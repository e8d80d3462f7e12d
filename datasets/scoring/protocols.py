"""Scores one image. A protocol turns the overlaps into the credit for recall and for precision."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from psenet.datasets.records import Instance
from psenet.datasets.scoring.counts import Counts
from psenet.datasets.scoring.overlaps import Overlaps, find_overlaps, to_shapes
from psenet.errors import ConfigError

MIN_IOU = 0.5
#: A detection with more than this share of its area in one ignored word is dropped.
MAX_IGNORED_SHARE = 0.5


def match_by_iou(overlaps: Overlaps) -> tuple[float, float]:
    """ICDAR 2015: each word in turn takes the first free detection with an IoU above one half."""
    close = overlaps.iou > MIN_IOU
    words: set[int] = set()
    detections: set[int] = set()
    for word, detection in zip(overlaps.word[close], overlaps.detection[close], strict=True):
        if word not in words and detection not in detections:
            words.add(word)
            detections.add(detection)
    return float(len(words)), float(len(detections))


PROTOCOLS: dict[str, Callable[[Overlaps], tuple[float, float]]] = {"iou": match_by_iou}


def score_image(detections: Sequence[NDArray], instances: Sequence[Instance], protocol: str = "iou") -> Counts:
    """`detections` are polygons, (points, 2) as x, y in the same pixels as the instances."""
    if protocol not in PROTOCOLS:
        raise ConfigError(f"There is no scoring protocol {protocol!r}. Use {' or '.join(PROTOCOLS)}.")
    words = to_shapes([word.polygon for word in instances if not word.ignore])
    ignored = to_shapes([word.polygon for word in instances if word.ignore])
    found = to_shapes(detections)

    on_ignored = find_overlaps(ignored, found)
    dropped = on_ignored.shared_area > MAX_IGNORED_SHARE * on_ignored.detection_area
    found = np.delete(found, on_ignored.detection[dropped])
    return Counts(1, len(words), len(found), *PROTOCOLS[protocol](find_overlaps(words, found)))
