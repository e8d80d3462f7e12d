"""DetEval as Total-Text defines it, which gives part credit for a word that is split or merged with others.

Of a pair, "recall" is the overlap over the word's area and "precision" the overlap over the detection's.
Which comparisons are strict follows the official script, on which published figures depend.
"""

import numpy as np
from numpy.typing import NDArray

from psenet.datasets.scoring.overlaps import Matches, Overlaps

MIN_RECALL, MIN_PRECISION = 0.7, 0.6
#: What each word and each detection of a split or a merge is worth.
PART_CREDIT = 0.8


def match_by_deteval(overlaps: Overlaps) -> Matches:
    """One word to one detection first, then one word to several, and then several words to one detection."""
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
