"""Tells merges and splits from words that were not seen at all, and from detections where there is no text.

A score counts two words in one box as two misses and a false alarm. But each kind has its own remedy.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from psenet.datasets.records import Instance
from psenet.datasets.scoring.protocols import Matching, find_overlaps, to_shapes

#: One shape holds another if it has more than this share of that one's area.
_MOST = 0.5


@dataclass(frozen=True)
class Mistakes:
    """Indices of instances, but those of detections in `false_alarms`. A matching's misses are in the first three."""

    #: Words that share a detection with another.
    merged: list[int]
    #: Words that came out in several pieces.
    split: list[int]
    #: Words with no detection, or with one that fits too loosely.
    missed: list[int]
    #: Without those that are a merge, or a piece of a split word.
    false_alarms: list[int]


def sort_mistakes(detections: Sequence[NDArray], instances: Sequence[Instance], matching: Matching) -> Mistakes:
    pairs = find_overlaps(to_shapes([word.polygon for word in instances]), to_shapes(detections))
    is_miss = np.isin(pairs.word, matching.misses)
    holds = pairs.shared_area > _MOST * pairs.word_area
    lies_in = pairs.shared_area > _MOST * pairs.detection_area
    merges = is_miss & holds & (np.bincount(pairs.detection, holds) > 1)[pairs.detection]
    merged = set(pairs.word[merges].tolist())
    pieces = is_miss & lies_in & (np.bincount(pairs.word, lies_in) > 1)[pairs.word]
    split = set(pairs.word[pieces].tolist()) - merged
    explained = set(pairs.detection[merges | pieces].tolist())
    return Mistakes(
        merged=sorted(merged),
        split=sorted(split),
        missed=sorted(set(matching.misses) - merged - split),
        false_alarms=sorted(set(matching.false_alarms) - explained),
    )
