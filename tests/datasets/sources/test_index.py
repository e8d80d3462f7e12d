import tracemalloc

import numpy as np

from psenet.datasets.records import Instance
from psenet.datasets.sources.index import LabelIndex


def plain(words):
    return [(word.polygon.tolist(), word.ignore, word.text) for word in words]


def test_any_words_come_back_as_they_went_in():
    rng = np.random.default_rng(0)

    def word():
        polygon = rng.normal(0, 500, (rng.integers(1, 15), 2)).astype(np.float32)
        return Instance(polygon, rng.random() < 0.5, "字a"[: rng.integers(3)])

    images = [(f"{number}.jpg", [word() for _ in range(rng.integers(4))]) for number in range(100)]
    index = LabelIndex(images)
    assert len(index) == len(images)
    for position, (name, words) in enumerate(images):
        assert (index.name(position), plain(index.instances(position))) == (name, plain(words))


def test_changing_a_record_leaves_the_index_alone():
    index = LabelIndex([("a.jpg", [Instance(np.ones((4, 2), np.float32))])])
    index.instances(0)[0].polygon[:] = 0
    assert index.instances(0)[0].polygon.all()


def test_a_word_takes_little_more_memory_than_its_coordinates():
    tracemalloc.start()
    try:
        index = LabelIndex(
            (f"{number}.jpg", [Instance(np.ones((4, 2), np.float32), text="EXIT") for _ in range(10)])
            for number in range(500)
        )
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held / (10 * len(index)) < 64
