import json

import cv2
import numpy as np
import pytest

from psenet.datasets.records import Instance
from psenet.models.pse.targets import draw_targets, shrink

HEIGHT, WIDTH = 96, 128


def box(left, top, right, bottom):
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)], np.float32)


def maps(words, kernel_num=7, min_scale=0.4, shape=(HEIGHT, WIDTH), footprint=None):
    """The training mask, the text map and the kernels."""
    footprint = box(0, 0, shape[1] - 1, shape[0] - 1) if footprint is None else footprint
    planes = draw_targets(
        [word.polygon for word in words], [word.ignore for word in words], footprint, shape, kernel_num, min_scale
    )
    assert planes.shape == (-(-(kernel_num + 1) // 8), *shape)
    bits = np.unpackbits(planes, axis=0, bitorder="little")
    assert not bits[kernel_num + 1 :].any()
    return bits[0], bits[1], bits[2 : kernel_num + 1]


@pytest.mark.shared
def test_targets_equal_the_originals(shared):
    expected = np.load(shared / "reference/forward.npz")
    edge_pixels = 16 if cv2.__version__.startswith("4.") else 0  # it fills slanted edges differently
    for index, words in enumerate(json.loads((shared / "reference/forward_polygons.json").read_bytes())):
        mask, text, kernels = maps([Instance(np.float32(word["points"]), word["ignore"]) for word in words])
        np.testing.assert_array_equal(mask, expected["training_masks"][index])
        np.testing.assert_array_equal(text, expected["gt_texts"][index])
        assert np.count_nonzero(kernels != expected["gt_kernels"][index]) <= edge_pixels


def test_the_smallest_kernel_shrinks_by_the_papers_distance():
    _, _, kernels = maps([Instance(box(10, 10, 110, 50))])  # 4000 * (1 - 0.4 ** 2) / 280 = 12
    assert kernels[-1].sum() == kernels[-1][22:39, 22:99].size == kernels[-1][22:39, 22:99].sum()


def test_no_kernel_shrinks_by_more_than_twenty_pixels():
    _, _, kernels = maps([Instance(box(0, 0, 299, 299))], shape=(300, 300))
    assert kernels[-1].sum() == 260 * 260


@pytest.mark.parametrize("kernel_num", [2, 7, 8, 15, 16, 32])
def test_kernels_nest_from_largest_to_smallest(kernel_num):
    _, text, kernels = maps([Instance(box(10, 10, 110, 80))], kernel_num)
    assert (np.diff(np.int8([text, *kernels]), axis=0) <= 0).all()
    assert 0 < kernels[-1].sum() < text.sum()


def test_an_ignored_word_is_text_outside_the_training_mask():
    mask, text, _ = maps([Instance(box(10, 10, 50, 30), ignore=True)])
    assert text[10:31, 10:51].all()
    np.testing.assert_array_equal(mask, 1 - text)


def test_overlapping_words_leave_no_hole():
    _, text, _ = maps([Instance(box(10, 10, 60, 40)), Instance(box(40, 10, 90, 40))])
    assert text[10:41, 10:91].all()


def test_a_word_too_thin_to_shrink_stays_whole():
    _, text, kernels = maps([Instance(box(10, 10, 90, 10))])
    assert text.sum() == kernels[-1].sum() == 81


def test_padding_is_neither_text_nor_trained_on():
    mask, text, _ = maps([Instance(box(40, 10, 100, 40))], footprint=box(0, 0, 63, HEIGHT - 1))
    assert mask[:, :64].all()
    assert text[10:41, 40:64].all()
    assert not (mask | text)[:, 64:].any()


def test_every_word_of_a_full_page_is_drawn():
    words = [Instance(box(x, y, x + 7, y + 7)) for x in range(0, 300, 10) for y in range(0, 200, 10)]
    assert maps(words, shape=(200, 300))[1].sum() == 600 * 64


def test_any_polygon_gives_kernels_within_the_reach_of_its_points():
    rng = np.random.default_rng(0)
    for _ in range(300):
        reach = rng.choice([2, 50, 1e6])
        polygon = (rng.uniform(0, WIDTH, 2) + rng.uniform(-reach, reach, (rng.integers(1, 9), 2))).round()
        _, text, kernels = maps([Instance(np.float32(polygon))])
        drawn = np.argwhere(text | kernels.any(axis=0))[:, ::-1]
        assert ((drawn >= polygon.min(axis=0) - 1) & (drawn <= polygon.max(axis=0) + 1)).all()


def test_a_word_with_a_narrow_waist_keeps_one_kernel_that_spans_it():
    top = [(0, 0), (40, 0), (45, 16), (55, 16), (60, 0), (100, 0)]
    word = np.array([*top, *((x, 40 - y) for x, y in reversed(top))], np.int32)
    (kernel,) = shrink(word, [0.4])
    assert 0 < kernel[:, 0].min() < 5
    assert 95 < kernel[:, 0].max() < 100
