from itertools import combinations
from random import Random

import cv2
import numpy as np
import pytest
from shapely import Polygon

import psenet
from psenet.datasets.generated import GeneratedSigns, signs
from psenet.datasets.generated.sheet import SIDE
from psenet.datasets.records import Entry, Instance
from psenet.datasets.sources import open_split
from psenet.datasets.sources.generated import GeneratedText
from psenet.datasets.text_sizes import text_height
from tests.runs import TINY


class Photographs(GeneratedText):
    """Each is black, with a white word in the middle."""

    def entry(self, index):
        image = np.zeros((400, 500, 3), np.uint8)
        image[190:210, 220:280] = 255
        word = Instance(np.float32([(220, 190), (279, 190), (279, 209), (220, 209)]), text="real")
        return Entry(self.name(index), image, (word,))


@pytest.fixture(scope="module")
def records():
    return list(GeneratedSigns("train", 80, Photographs("train", 20)))


def test_a_record_does_not_depend_on_those_before_it(records):
    again = GeneratedSigns("train", 80, Photographs("train", 20))
    for index in (79, 3, 79):
        np.testing.assert_array_equal(again[index].image, records[index].image)


def test_words_are_valid_polygons_in_the_image_and_some_are_curved(records):
    polygons = [word.polygon for record in records for word in record.instances if word.text not in ("", "real")]
    assert all(Polygon(points).is_valid and 0 <= points.min() <= points.max() < SIDE for points in polygons)
    assert len(polygons) > 4 * len(records)
    assert 0.03 < np.mean([len(points) > 4 for points in polygons]) < 0.3
    low, high = np.percentile([text_height(points) for points in polygons], (2, 99))
    assert 8 < low < 12 < 40 < high < 70


def test_the_photographs_words_keep_their_labels_and_are_not_covered(records):
    whole = [(record, word) for record in records for word in record.instances if word.text == "real"]
    assert len(whole) > 10
    for record, word in whole:
        (left, top), _, (right, bottom), _ = word.polygon.astype(int)
        assert record.image[top + 3 : bottom - 2, left + 3 : right - 2].min() > 200
    assert {word.ignore for record in records for word in record.instances if not word.text} == {True}
    for record in records:
        shapes = [Polygon(word.polygon) for word in record.instances]
        assert all((a & b).area < 0.35 * min(a.area, b.area) for a, b in combinations(shapes, 2))


def test_the_polygons_of_a_curved_sign_follow_its_ink():
    curved = [sign for seed in range(150) if (sign := signs._sign(Random(seed))).texts and len(sign.edge) > 4]
    assert len(curved) > 10
    for sign in curved:
        inside = np.zeros_like(sign.ink)
        for polygon in sign.polygons:
            cv2.fillPoly(inside, [polygon.round().astype(np.int32)], 1)
        assert (sign.ink * inside).sum() > 0.97 * sign.ink.sum() > 0.08 * 255 * inside.sum()


def test_signs_are_drawn_on_the_training_images_and_never_on_those_held_out(tmp_path):
    for number, colour in enumerate([(255, 0, 0), (0, 0, 255)]):
        cv2.imwrite(str(tmp_path / f"{number}.png"), np.full((64, 64, 3), colour, np.uint8))
        (tmp_path / f"gt_{number}.txt").write_text("0,0,9,0,9,5,0,5,word\n")
    sources = [{"type": "GeneratedSigns", "length": 12}, {"type": "TextDataset", "path": tmp_path}]

    def grounds(split, holdout):
        data = psenet.load_config(TINY, {"data.train.sources": sources, "data.train.holdout": holdout}).data
        return {np.median(record.image, axis=(0, 1)).argmax() for record in open_split(data, split, 0)}

    assert grounds("train", 0) == {0, 2}
    assert sorted([*grounds("train", 0.5), *grounds("val", 0.5)]) == [0, 2]


def test_without_photographs_signs_are_drawn_on_clutter():
    records = list(GeneratedSigns("val", 5))
    assert all(record.image.shape == (SIDE, SIDE, 3) and record.image.std() > 10 for record in records)
    assert sum(len(record.instances) for record in records) > 10
