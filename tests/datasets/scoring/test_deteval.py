import json

import numpy as np
import pytest

from psenet.datasets.records import Instance
from psenet.datasets.scoring import score_results
from psenet.datasets.scoring.protocols import match_image


def match(words, detections):
    """Each is a span of one line of text."""

    def box(left, right):
        return np.array([(left, 0), (right, 0), (right, 10), (left, 10)], np.float32)

    return match_image([box(*span) for span in detections], [Instance(box(*span)) for span in words], "deteval")


@pytest.mark.parametrize(
    ("words", "detections", "recall_credit", "precision_credit"),
    [
        ([(0, 100)], [(0, 71)], 1, 1),
        ([(0, 100)], [(0, 70)], 0, 0),
        ([(0, 60)], [(0, 100)], 0, 0),
        ([(0, 100)], [(0, 70), (99, 200)], 1, 1),
        ([(0, 100)], [(0, 30), (30, 60), (60, 90)], 0.8, 2.4),
        ([(0, 100)], [(0, 30), (30, 60)], 0, 0),
        ([(0, 40), (60, 100)], [(0, 100)], 1.6, 0.8),
        ([(0, 20), (80, 100)], [(0, 100)], 0, 0),
        ([(0, 60), (99, 200)], [(0, 100)], 1, 1),
        ([], [(0, 10)], 0, 0),
        ([(0, 10)], [], 0, 0),
    ],
)
def test_splits_and_merges_get_part_credit(words, detections, recall_credit, precision_credit):
    counts = match(words, detections).counts
    assert (counts.recall_credit, counts.precision_credit) == pytest.approx((recall_credit, precision_credit))


def test_each_piece_of_a_split_word_is_a_hit():
    matching = match([(200, 300), (0, 100)], [(0, 50), (400, 450), (50, 100)])
    assert (matching.hits, matching.misses, matching.false_alarms) == ([(1, 0), (1, 2)], [0], [1])


@pytest.mark.shared
def test_total_text_scores_as_with_the_official_script(shared):
    folder = shared / "data/scoring"
    expected = json.loads((folder / "expected.json").read_bytes())["total_text_deteval"]
    total = score_results(folder / "total_text_results.zip", folder / "total_text_gt.zip", "deteval").total
    assert {key: getattr(total, key) for key in expected} == pytest.approx(expected)
