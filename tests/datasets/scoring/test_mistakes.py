from psenet.datasets.records import Instance
from psenet.datasets.scoring.mistakes import Mistakes, sort_mistakes
from psenet.datasets.scoring.protocols import match_image
from tests.blots import box


def test_merges_and_splits_are_told_from_misses_and_false_alarms():
    words = [box(0, 0, 40, 10), box(45, 0, 40, 10), box(0, 30, 90, 10), box(0, 60, 40, 10), box(0, 90, 40, 10)]
    found = [box(0, 0, 85, 10), box(0, 30, 40, 10), box(50, 30, 40, 10), box(0, 90, 40, 10), box(200, 0, 40, 10)]
    labels = list(map(Instance, words))
    mistakes = sort_mistakes(found, labels, match_image(found, labels))
    assert mistakes == Mistakes(merged=[0, 1], split=[2], missed=[3], false_alarms=[4])


def test_a_short_word_that_its_neighbours_hit_has_swallowed_is_merged():
    labels, found = [Instance(box(0, 0, 80, 10)), Instance(box(84, 0, 8, 10))], [box(0, 0, 92, 10)]
    assert sort_mistakes(found, labels, match_image(found, labels)) == Mistakes([1], [], [], [])


def test_an_empty_image_has_none():
    assert sort_mistakes([], [], match_image([], [])) == Mistakes([], [], [], [])
