"""`short_size="auto"`, with a network that finds black boxes only if they are from 7 to 90 pixels high."""

import cv2
import numpy as np
import pytest

from psenet.configs.schema import TestConfig
from psenet.detection.inference.auto_scale import BEST_TEXT, HIGHEST_TEXT, LOWEST_TEXT, choose_scale, first_scale
from psenet.detection.inference.predictor import Predictor


def passes(size, heights):
    """The scales that are tried for words of these heights, and the one that is chosen."""
    heights, tried = np.array(heights, float), []

    def heights_at(scale):
        tried.append(scale)
        return heights[(heights * scale >= 7) & (heights * scale <= 90)]

    return tried, choose_scale(size, first_scale(size), 10, heights_at)


@pytest.mark.parametrize(
    ("size", "heights"),
    [((720, 1280), [14, 25, 40]), ((1000, 750), [8, 10, 12, 14]), ((7016, 4961), [80, 100, 300]), ((40, 200), [17])],
)
def test_ordinary_photographs_pages_and_cuttings_take_one_pass(size, heights):
    assert passes(size, heights) == ([first_scale(size)], first_scale(size))


@pytest.mark.parametrize(("size", "height"), [((60, 200), 28), ((600, 450), 9)])
def test_a_small_image_gets_the_best_scale_and_not_only_a_fair_one(size, height):
    tried, chosen = passes(size, [height])
    assert (len(tried), height * chosen) == (2, pytest.approx(BEST_TEXT))


@pytest.mark.parametrize("seed", range(40))
def test_words_of_any_size_in_an_image_of_any_size_come_into_the_range(seed):
    rng = np.random.default_rng(seed)
    size = tuple(int(side) for side in 10 ** rng.uniform(2.5, 3.9, 2))
    height = np.exp(rng.uniform(np.log(8), np.log(340))) / first_scale(size)
    tried, chosen = passes(size, [height])
    assert len(tried) <= 3
    assert LOWEST_TEXT <= height * chosen <= HIGHEST_TEXT


def test_print_too_small_to_be_found_at_first_is_looked_for_only_where_the_image_was_shrunk():
    assert passes((4000, 6000), [20])[1] * 20 == pytest.approx(BEST_TEXT)
    tried, chosen = passes((720, 1280), [])
    assert max(tried) == chosen == first_scale((720, 1280))


def test_large_words_do_not_cost_the_small_ones_beside_them():
    _, chosen = passes((1000, 1350), [18, 18, 80, 80, 80])
    assert 18 * chosen >= LOWEST_TEXT
    assert 80 * chosen <= HIGHEST_TEXT


def boxes_in_range(inputs):
    _, labels, stats, _ = cv2.connectedComponentsWithStats(np.uint8(inputs[0, 0] < 0))
    found = (stats[:, cv2.CC_STAT_HEIGHT] >= 7) & (stats[:, cv2.CC_STAT_HEIGHT] <= 90) & (np.arange(len(stats)) > 0)
    return np.repeat(np.float32(found[labels] * 18 - 9)[None, None], 2, axis=1)


def test_each_image_gets_its_own_scale_and_polygons_in_its_own_pixels():
    images, heights = [np.full((400, 640, 3), 255, np.uint8) for _ in range(3)], (6, 24, 200)
    for image, height in zip(images, heights, strict=True):
        image[40 : 40 + height, 40:600] = 0
    predictor = Predictor(boxes_in_range, "auto", TestConfig(kernel_num=2))
    for (word,), height in zip(map(predictor, images), heights, strict=True):
        corners = word.polygon[[0, 2]].ravel()
        np.testing.assert_allclose(corners, [40, 40, 599, 39 + height], atol=1 + height / 16)
