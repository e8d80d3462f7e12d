"""Lines, reading order and crops at each quarter turn, with a network that reads directions from a colour."""

import weakref
from dataclasses import replace

import cv2
import numpy as np
import pytest

import psenet
from psenet.configs.schema import TestConfig
from psenet.detection.inference.documents import Picture
from psenet.detection.inference.lines import Line, as_rows, find_lines
from psenet.detection.inference.pages import to_page
from psenet.detection.inference.predictor import Predictor
from psenet.detection.inference.reading_order import in_reading_order
from psenet.detection.inference.recognition import share_out
from psenet.models.postprocess import Detection
from tests.blots import box

CONFIG = TestConfig(kernel_num=2)
ROWS = [(20, 20, 60, 16), (88, 20, 50, 16), (200, 20, 60, 16), (20, 70, 70, 16), (98, 70, 60, 16)]
COLUMNS = [(200, 20, 16, 90), (200, 118, 16, 60), (150, 20, 16, 120), (100, 20, 16, 70)]


def painted(boxes):
    """Words are red. Their green rises towards their tops, and their blue tells them apart."""
    image = np.zeros((192, 288, 3), np.uint8)
    for number, (left, top, width, height) in enumerate(boxes):
        image[top : top + height, left : left + width] = (255, 0, 40 * number)
        image[top : top + height, left : left + width, 1] = np.linspace(250, 10, height)[:, None]
    return image


def network(inputs):
    text, green = np.uint8(inputs[0, 0] > 0), inputs[0, 1]
    line = cv2.morphologyEx(text, cv2.MORPH_CLOSE, np.ones((11, 11), np.uint8))
    up = np.sign(np.gradient(green)[::-1]) * cv2.erode(text, np.ones((3, 3), np.uint8))
    return np.float32([[*(18.0 * mask - 9 for mask in (text, text, line, line)), *up]])


def page_of(image, **options):
    predictor = Predictor(network, "native", CONFIG, has_layout=True, **options)
    return to_page(1, Picture(image), predictor.logits(image), CONFIG)


def numbers(page, words):
    return [page.image[tuple(word.polygon.mean(axis=0).astype(int)[::-1])][2] // 40 for word in words]


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize(("boxes", "lines"), [(ROWS, [[0, 1], [2], [3, 4]]), (COLUMNS, [[0, 1], [2], [3]])])
def test_order_lines_and_crops_follow_the_text(boxes, lines, turns):
    page = page_of(np.ascontiguousarray(np.rot90(painted(boxes), turns)))
    assert numbers(page, page.words) == list(range(len(boxes)))
    assert [numbers(page, line.words) for line in page.lines] == lines
    for word, (_, _, width, height) in zip(page.words, boxes, strict=True):
        crop = page.crop(word)
        assert crop.shape[:2] == pytest.approx((height, width), abs=7)
        assert crop[5, crop.shape[1] // 2, 1] > 150 > crop[-6, crop.shape[1] // 2, 1]


def test_a_word_on_its_side_among_upright_ones_is_cropped_upright():
    image = painted(ROWS)
    image[110:180, 200:216] = np.rot90(painted([(0, 0, 70, 16)])[:16, :70])
    page = page_of(image)
    crop = page.crop(page.words[-1])
    assert crop.shape[1] > 3 * crop.shape[0]
    assert crop[5, 30, 1] > 150 > crop[-6, 30, 1]


def test_the_lines_of_a_model_of_lines_are_only_ordered():
    page = page_of(painted(ROWS), finds_lines=True)
    assert [line.words for line in page.lines] == [(word,) for word in page.words]


def test_a_page_lets_go_of_its_logits():
    image = painted(ROWS)
    logits = Predictor(network, "native", CONFIG, has_layout=True).logits(image)
    page, maps = to_page(1, Picture(image), logits, CONFIG), weakref.ref(logits.main)
    del logits
    assert maps() is None
    assert len(page.lines) == 3


def test_the_text_of_a_page_is_in_rows():
    page = page_of(painted(ROWS))
    assert page.text is None
    read = page.with_text(["a", "b", "9", "c", "d"], ["a b", "9", "c d"])
    assert read.text == "a b\t9\nc d"
    assert read.lines[2].words == tuple(read.words[3:])
    assert [word.text for word in read.words] == ["a", "b", "9", "c", "d"]


def test_rules_join_along_a_sideways_page_too():
    words = [Detection(box(top, left, height, width), 1.0) for left, top, width, height in ROWS]
    lines = find_lines(words, (288, 192))
    assert sorted([words.index(word) for word in line.words] for line in lines) == [[0, 1], [2], [3, 4]]


def test_a_graph_of_words_that_is_told_to_find_lines_gives_its_lines():
    config = psenet.load_config("builtin", {"model.unit": "lines", "test_cfg.min_score": 0.5})
    assert len(Predictor.of(network, "native", config)(painted(ROWS))) == 3


def test_a_thin_digit_does_not_make_its_row_a_column():
    digits = [Detection(box(left, 10, width, 22), 1.0) for left, width in ((10, 14), (40, 7), (70, 14))]
    assert in_reading_order(digits[::-1]) == digits


@pytest.mark.parametrize(("doubt", "is_turned"), [(0.4, False), (0, True)])
def test_a_word_is_cropped_upside_down_only_if_it_surely_is(doubt, is_turned):
    page = page_of(painted(ROWS))
    crop = page.crop(replace(page.words[2], up=np.array([0, 1 - doubt])))
    assert (crop[5, 30, 1] < crop[-6, 30, 1]) == is_turned


def test_a_line_that_lies_under_another_starts_a_row_even_if_their_boxes_overlap():
    places = [(0, 0, 300, 60), (40, 35, 80, 40), (140, 35, 100, 40)]
    title, label, value = (Line(box(*place), 1.0, ()) for place in places)
    assert as_rows([title, label, value]) == [[title], [label, value]]


@pytest.mark.parametrize(
    ("text", "places", "expected"),
    [
        ("编号:海1091", [0.05, 0.15, 0.25, 0.45, 0.6, 0.7, 0.8, 0.9], ["编号:", "海1091"]),
        ("No. 4 to 5", [0.05, 0.15, 0.2, 0.28, 0.5, 0.6, 0.9], ["No. 4", "to 5"]),
        ("upside d", [0.9, 0.8, 0.7, 0.6, 0.5, 0.45, 0.1], ["d", "upside"]),
        ("", [], ["", ""]),
    ],
)
def test_each_word_gets_the_characters_that_lie_on_it(text, places, expected):
    words = Detection(box(0, 0, 30, 10), 1.0), Detection(box(40, 0, 60, 10), 1.0)
    assert share_out(Line(box(0, 0, 100, 10), 1.0, words), text, np.array(places)) == expected


def test_a_page_that_looks_upside_down_every_way_round_is_taken_as_it_is():
    def puzzled(inputs):
        maps = network(inputs)
        maps[0, 4], maps[0, 5] = 0, 0.6 if inputs.shape[3] > inputs.shape[2] else 0.2
        return maps

    image = painted(ROWS)
    logits = Predictor(puzzled, "native", CONFIG, has_layout=True).logits(image)
    page = to_page(1, Picture(image), logits, CONFIG)
    assert (logits.turns, numbers(page, page.words)) == (0, [0, 1, 2, 3, 4])
