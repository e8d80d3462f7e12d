import numpy as np
import pytest

from psenet.datasets.records import Instance
from psenet.datasets.scoring import Counts, score_image
from psenet.errors import ConfigError


def box(left, right, top=0, bottom=10):
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)], np.float32)


def counted(detections, words, ignored=()):
    instances = [*map(Instance, words), *(Instance(polygon, ignore=True) for polygon in ignored)]
    counts = score_image(detections, instances)
    assert counts.recall_credit == counts.precision_credit
    return counts.recall_credit, counts.ground_truth, counts.detections


def test_counts_are_summed_before_dividing():
    total = sum([Counts(1, 1, 1, 1, 1), Counts(1, 9, 4, 1, 2)], Counts())
    assert (total.images, total.recall, total.precision) == (2, 0.2, 0.6)
    assert total.hmean == pytest.approx(0.3)


def test_nothing_scores_zero():
    counts = score_image([], [])
    assert (counts.images, counts.precision, counts.recall, counts.hmean) == (1, 0, 0, 0)


def test_a_match_needs_an_iou_above_one_half():
    assert counted([box(0, 50)], [box(0, 100)]) == (0, 1, 1)
    assert counted([box(0, 51)], [box(0, 100)]) == (1, 1, 1)


def test_a_word_takes_the_first_free_detection_not_the_best():
    words = [box(0, 100), box(40, 140)]
    assert counted([box(20, 120), box(0, 100)], words) == (1, 2, 2)
    assert counted([box(0, 100), box(20, 120)], words) == (2, 2, 2)


def test_a_detection_is_dropped_when_mostly_inside_one_ignored_word():
    assert counted([box(0, 100)], [], ignored=[box(49, 500)]) == (0, 0, 0)
    assert counted([box(0, 100)], [], ignored=[box(0, 50), box(50, 100)]) == (0, 0, 1)


def test_a_self_crossing_polygon_keeps_both_lobes():
    bow_tie = box(0, 100)[[0, 2, 1, 3]]
    assert counted([bow_tie], [bow_tie[::-1]]) == (1, 1, 1)
    assert counted([bow_tie], [np.float32([(0, 0), (50, 5), (0, 10)])]) == (0, 1, 1)


@pytest.mark.parametrize("points", [[(5, 5)], [(0, 0), (9, 9)], [(0, 0), (4, 4), (9, 9)], [(5, 5)] * 4])
def test_a_polygon_without_area_counts_and_matches_nothing(points):
    flat = np.float32(points)
    assert counted([flat, box(0, 10)], [flat, box(0, 10)]) == (1, 2, 2)


def test_every_word_of_a_full_page_is_matched():
    words = [box(x, x + 18, y, y + 8) for x in range(0, 600, 20) for y in range(0, 200, 10)]
    assert counted([word + 1 for word in reversed(words)], words) == (600, 600, 600)


def test_random_boxes_score_as_a_plain_double_loop_does():
    rng = np.random.default_rng(0)
    for _ in range(100):
        words, found = (
            [(left, left + rng.integers(10, 30)) for left in rng.integers(0, 60, rng.integers(8))] for _ in range(2)
        )
        free = list(found)
        for word in (set(range(*span)) for span in words):
            for span in free:
                if 2 * len(word.intersection(range(*span))) > len(word.union(range(*span))):
                    free.remove(span)
                    break
        expected = (len(found) - len(free), len(words), len(found))
        assert counted([box(*span) for span in found], [box(*span) for span in words]) == expected


def test_tangled_polygons_are_always_scored():
    rng = np.random.default_rng(0)
    for _ in range(100):
        polygons = [np.float32(rng.integers(0, 6, (rng.integers(1, 9), 2))) for _ in range(6)]
        matched, words, detections = counted(polygons[:3], polygons[2:5], ignored=polygons[5:])
        assert matched <= detections <= words == 3


def test_an_unknown_protocol_lists_the_known_ones():
    with pytest.raises(ConfigError, match=r"'tiou'.*iou"):
        score_image([], [], "tiou")
