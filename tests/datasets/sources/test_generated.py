from itertools import combinations

import cv2
import numpy as np
import pytest
from shapely import Polygon, box

from psenet.configs.schema.data import Source
from psenet.datasets.sources import open_source


def generated(split="train", length=None):
    return open_source(Source(type="GeneratedText", split=split, length=length), "data")


@pytest.fixture(scope="module")
def records():
    return list(generated(length=100))


def test_a_record_depends_on_its_split_and_index_alone(records):
    again = generated(length=8)[7]
    np.testing.assert_array_equal(again.image, records[7].image)
    assert [word.text for word in again.instances] == [word.text for word in records[7].instances]


def test_splits_share_nothing():
    splits = [generated(split, 20) for split in ("train", "val", "test")]
    assert len({record.image.tobytes() for split in splits for record in split}) == 60
    assert len({record.name for split in splits for record in split}) == 60
    assert len({split.fingerprint() for split in splits}) == 3


def test_words_lie_in_the_image_sometimes_close_and_never_overlapping(records):
    gaps = []
    for record in records:
        assert (record.image.shape, record.image.dtype) == ((256, 256, 3), np.uint8)
        shapes = [Polygon(word.polygon) for word in record.instances]
        assert shapes
        assert all(box(0, 0, 255, 255).contains(shape) for shape in shapes)
        gaps += [first.distance(second) for first, second in combinations(shapes, 2)]
    assert min(gaps) > 1
    assert sum(gap < 8 for gap in gaps) > len(records) / 2


def test_words_vary_in_height_and_angle(records):
    polygons = np.array([word.polygon for record in records for word in record.instances])
    heights = np.linalg.norm(polygons[:, 3] - polygons[:, 0], axis=1)
    along = polygons[:, 1] - polygons[:, 0]
    assert (heights.min(), heights.max()) == pytest.approx((16, 42), abs=1)
    assert np.ptp(np.degrees(np.arctan2(along[:, 1], along[:, 0]))) > 40


def test_boxes_fit_the_ink(records):
    """Straightened and averaged, words have ink up to the box's edge and none beyond."""
    straight = []
    for record in records:
        grey = cv2.cvtColor(record.image, cv2.COLOR_RGB2GRAY).astype(np.float32)
        ink = abs(grey - np.median(grey))
        for word in record.instances:
            affine = cv2.getAffineTransform(word.polygon[:3], np.float32([(10, 10), (110, 10), (110, 40)]))
            straight.append(cv2.warpAffine(ink, affine, (120, 50)))
    mean = np.mean(straight, axis=0)
    inside = [mean[13, 15:105], mean[37, 15:105], mean[15:35, 17], mean[15:35, 103]]
    outside = [mean[9, 15:105], mean[41, 15:105], mean[15:35, 8], mean[15:35, 112]]
    assert min(edge.mean() for edge in inside) > 2 * max(edge.mean() for edge in outside)
