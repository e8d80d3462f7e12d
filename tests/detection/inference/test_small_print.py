"""Where a second look goes, and how what it finds is joined with the first."""

from itertools import combinations

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from psenet.configs.schema import TestConfig
from psenet.datasets.records import Instance
from psenet.detection.inference.logits import Logits, Pass
from psenet.detection.inference.merging import with_larger, with_smaller
from psenet.detection.inference.small_print import plan_look
from psenet.detection.sweep import Thresholds, score_at
from psenet.models.postprocess import Detection
from tests.blots import box

SIZE, SCALE, PLENTY = (2400, 1800), 0.2, 40_000_000


def sheet(places, ink="black", paper="white"):
    image = Image.new("RGB", SIZE, paper)
    for place in places:
        ImageDraw.Draw(image).text(place, "Quantity 12 of part 345", ink, ImageFont.load_default(18))
    return np.asarray(image)


def word(*place):
    return Detection(box(*place), 1.0)


@pytest.mark.parametrize("seed", range(4))
def test_windows_hold_all_the_print_and_little_else(seed):
    places = np.random.default_rng(seed).integers(0, (2200, 1780), (5, 2)).tolist()
    look = plan_look(sheet(places, *[("black", "white"), ("white", "navy")][seed % 2]), SCALE, [], PLENTY)
    assert 0.6 < look.scale < 1.2
    assert not look.is_limited
    windows = [box(*window) for window in look.windows]
    for x, y in places:
        assert any((one[0] <= (x, y)).all() and (one[2] >= (x + 190, y + 18)).all() for one in windows)
    assert not any(cv2.intersectConvexConvex(*pair)[0] for pair in combinations(windows, 2))
    assert sum(map(cv2.contourArea, windows)) < 0.4 * np.prod(SIZE)


def test_print_that_was_found_or_was_large_enough_needs_no_look():
    image = sheet([(500, 500)])
    assert plan_look(image, SCALE, [word(495, 498, 220, 24)], PLENTY) is None
    assert plan_look(image, 0.8, [], PLENTY) is None


def test_dust_and_texture_need_none():
    rng, dusty = np.random.default_rng(0), sheet([]).copy()
    for x, y in rng.integers(0, SIZE, (200, 2)).tolist():
        cv2.line(dusty, (x, y), (x + 6, y + 9), (0, 0, 0), 2)
    gravel = cv2.resize(rng.integers(0, 256, (300, 400, 3), np.uint8), SIZE)
    assert plan_look(dusty, SCALE, [], PLENTY) is plan_look(gravel, SCALE, [], PLENTY) is None


def test_a_look_that_the_limit_keeps_too_coarse_says_so():
    look = plan_look(sheet([(500, 500)]), SCALE, [], most_pixels=10_000)
    assert look.is_limited
    assert sum(width * height for _, _, width, height in look.windows) * look.scale**2 == pytest.approx(10_000)


def test_small_words_replace_a_blot_and_join_a_heading_but_its_pieces_do_not():
    heading, blot = word(0, 0, 900, 150), word(0, 300, 400, 80)
    small = [word(0, 300, 190, 25), word(200, 300, 190, 25), word(0, 340, 390, 25), word(0, 900, 100, 20)]
    piece = word(20, 30, 60, 90)
    assert with_smaller([heading, blot], SCALE, [piece, *small]) == [heading, *small]


def test_a_huge_word_replaces_its_pieces_and_a_coarse_pass_adds_nothing_else():
    huge, pieces, usual = word(0, 0, 900, 200), [word(10, 20, 120, 150), word(300, 20, 120, 150)], word(0, 300, 90, 30)
    assert with_larger([*pieces, usual], 1.0, [huge, word(0, 295, 200, 45)]) == [huge, usual]


def test_two_good_lines_are_not_replaced_by_the_blot_that_a_coarse_pass_makes_of_them():
    lines = [word(0, 0, 600, 50), word(0, 48, 300, 50)]
    assert with_larger(lines, 1.0, [word(0, 0, 600, 90)]) == lines


def seeing(size, scale, boxes, origin=(0, 0), logit=9):
    """A pass over a window of that `size` that finds the `boxes`, which are in the window's pixels."""
    maps = np.full((2, round(size[0] * scale), round(size[1] * scale)), -9, np.float32)
    for left, top, width, height in np.rint(np.multiply(boxes, scale)).astype(int):
        maps[:, top : top + height, left : left + width] = logit
    return Pass(maps, maps.shape[1:], size, origin=origin)


def test_the_piece_of_a_line_that_a_window_cuts_off_does_not_replace_the_line():
    main = seeing((1000, 1000), 0.3, [(0, 100, 900, 50)])
    window = seeing((400, 300), 1, [(0, 100, 200, 50), (200, 300, 100, 14)], origin=(700, 0))
    found = Logits(main, looks=((window,),)).decode(TestConfig(kernel_num=2))
    assert [np.ptp(one.polygon[:, 0]) for one in found] == pytest.approx([900, 100], abs=8)


def test_a_sweep_drops_a_doubtful_find_before_it_can_replace_another():
    main = seeing((1000, 1000), 0.3, [(100, 100, 400, 50)])
    window = seeing((1000, 1000), 1, [(100, 100, 60, 50)], logit=1)
    labels, config = [Instance(box(100, 100, 400, 50))], TestConfig(kernel_num=2)
    counts = score_at([Thresholds(0.5, 16), Thresholds(0.9, 16)], Logits(main, looks=((window,),)), labels, config)
    assert [one.hmean for one in counts] == [0, 1]
