from random import Random

import cv2
import numpy as np
import pytest
from shapely import Polygon

from psenet.configs.schema.data import Source
from psenet.datasets.generated import fonts, styles, typefaces, words
from psenet.datasets.generated.sheet import SIDE, Sheet
from psenet.datasets.sources import open_source
from psenet.datasets.text_sizes import text_height


def pages(split="train", length=None):
    return open_source(Source(type="GeneratedPages", split=split, length=length), "data")


@pytest.fixture(scope="module")
def records():
    return list(pages(length=100))


def test_a_page_depends_on_its_split_and_index_alone(records):
    for index in (57, 7, 31):
        again = pages()[index]
        np.testing.assert_array_equal(again.image, records[index].image)
        assert [word.polygon.tolist() for word in again.instances] == [
            word.polygon.tolist() for word in records[index].instances
        ]
    splits = [pages(split, 5) for split in ("train", "val", "test")]
    assert len({record.image.tobytes() for split in splits for record in split}) == 15
    assert len({split.fingerprint() for split in splits}) == 3


def test_boxes_are_valid_and_lie_in_the_image(records):
    assert {(record.image.shape, record.image.dtype.name) for record in records} == {((SIDE, SIDE, 3), "uint8")}
    polygons = np.array([word.polygon for record in records for word in record.instances])
    assert (polygons.min(), polygons.max()) == (0, SIDE - 1)
    assert all(Polygon(polygon).is_valid for polygon in polygons)


def test_words_are_as_high_as_on_a_scanned_form(records):
    heights = [text_height(word.polygon) for record in records for word in record.instances if not word.ignore]
    assert len(heights) > 30 * len(records)
    assert np.percentile(heights, (10, 50, 90)) == pytest.approx((9, 12, 17), abs=2)


@pytest.mark.parametrize("choose", [styles.printed, styles.typed, styles.handwritten, styles.display])
def test_boxes_hold_all_the_ink_with_a_small_margin(choose):
    for seed in range(25):
        rng = Random(seed)
        line, sheet = Sheet(rng, 200, 60), Sheet(rng)
        line.write(words.prose(rng), choose(rng, rng.uniform(6, 14)), 10, 185, 35)
        sheet.paste(line, 20, 30, turns=seed % 4)
        ink = (sheet.coverage() > 60).astype(np.uint8)
        left_over = ink.copy()
        for box in np.round([word.box for word in sheet.words]).astype(int):
            area = np.s_[box[1] : box[3], box[0] : box[2]]
            left_over[area] = 0
            assert max(cv2.boundingRect(ink[area])[2:]) >= max(ink[area].shape) - 12
        assert left_over.sum() <= 0.005 * ink.sum()


def test_every_face_has_ink_for_every_character():
    for face in set(typefaces.installed(typefaces.LATIN)):
        line = fonts.typeset(fonts.ALPHABET, fonts.Style(face, 12), 5000, 1)
        assert [text for text, (x0, y0, x1, y1) in line.words if x1 > x0 and y1 > y0] == list(fonts.ALPHABET), face
