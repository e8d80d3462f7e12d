import cv2
import numpy as np
import pytest

from psenet.configs.schema.data import TrainData
from psenet.datasets.records import Instance, Record
from psenet.datasets.transforms import jitter_colours, random_view, transform
from psenet.launcher.detection.samples import make_sample


def box(left, top, width, height):
    return np.float32([(0, 0), (width, 0), (width, height), (0, height)]) + np.float32((left, top))


def white_words(width, height, *words):
    """A dark record whose words are white, so that the pixels show where the labels belong."""
    image = np.full((height, width, 3), 40, np.uint8)
    for word in words:
        cv2.fillPoly(image, [np.int32(word.polygon)], (255, 255, 255))
    return Record("a", image, words)


def sample(record, seed, **settings):
    config = TrainData(type="TextDataset", **{"short_size": 160, "img_size": 128, **settings})
    return make_sample(record, config, np.random.default_rng(seed))


def views(instances=(), count=200, **settings):
    settings = {"short_size": 720, "crop": 128, "flip": False, "word_crops": 0.0, **settings}
    rng = np.random.default_rng(0)
    return [random_view((1280, 720), instances, rng, **settings) for _ in range(count)]


def away_from_edges(mask):
    return cv2.erode(np.uint8(mask), np.ones((7, 7)), borderValue=0) > 0


RECORD = white_words(240, 160, Instance(box(30, 40, 90, 30)), Instance(box(130, 100, 80, 40)))


@pytest.mark.parametrize("size", [(240, 160), (100, 400), (130, 110)])
def test_labels_follow_the_pixels_through_any_augmentation(size):
    record = white_words(*size, Instance(box(10, 20, 60, 30)), Instance(box(50, 70, 200, 25)))
    for seed in range(30):
        made = sample(record, seed, flip=True, word_crops=0.5)
        grey, masks = made["image"][..., 0], made["masks"][0]
        assert (grey[away_from_edges(masks & 2)] > 200).all()
        assert (abs(grey[away_from_edges(masks == 1)] - 40.0) < 8).all()
        assert (grey[away_from_edges(masks == 0)] == 0).all()


def test_a_sample_is_a_function_of_its_generator():
    for key in ("image", "masks"):
        np.testing.assert_array_equal(sample(RECORD, 1)[key], sample(RECORD, 1)[key])
        assert not np.array_equal(sample(RECORD, 1)[key], sample(RECORD, 2)[key])


def test_without_transform_the_middle_is_cropped_as_it_is():
    made = sample(RECORD, 0, is_transform=False, flip=True, word_crops=1.0)
    np.testing.assert_array_equal(made["image"], RECORD.image[16:144, 56:184])
    np.testing.assert_array_equal(made["masks"][0] & 2 > 0, made["image"][..., 0] == 255)
    assert (made["masks"] & 1).all()


@pytest.mark.parametrize("size", [(1, 1), (3000, 8), (8, 3000), (64, 64)])
def test_odd_images_and_polygons_give_whole_samples(size):
    polygons = [[(5, 5)], [(0, 0), (9, 9)], [(0, 0), (40, 40), (40, 0), (0, 40)], box(-9e5, 9e5, 50, 50)]
    words = tuple(Instance(np.float32(points)) for points in polygons)
    record = Record("a", np.zeros((size[1], size[0], 3), np.uint8), words)
    for seed in range(5):
        made = sample(record, seed, kernel_num=9, word_crops=0.5)
        assert (made["image"].shape, made["image"].dtype) == ((128, 128, 3), np.uint8)
        assert (made["masks"].shape, made["masks"].dtype) == ((2, 128, 128), np.uint8)


@pytest.mark.parametrize("corner", [(0, 0), (600, 300), (1230, 700)])
def test_word_crops_hold_a_whole_word_that_is_not_ignored(corner):
    word = box(*corner, 49, 19)
    instances = [Instance(box(300, 500, 50, 20), ignore=True), Instance(box(5000, 0, 50, 20)), Instance(word)]
    seen = np.array([transform(word, view) for view in views(instances, word_crops=1.0)])
    assert -1e-6 <= seen.min() < seen.max() <= 127 + 1e-6


def test_word_crops_put_the_word_anywhere_in_the_crop():
    word = box(600, 300, 40, 20)
    centres = np.array([transform(word, view).mean(axis=0) for view in views([Instance(word)], word_crops=1.0)])
    assert (np.ptp(centres, axis=0) > 60).all()


def test_five_crops_in_eight_aim_at_text():
    word = box(600, 300, 40, 20)
    corners = np.array([transform(word, view).min(axis=0) for view in views([Instance(word)], count=800)])
    assert ((corners > 0) & (corners <= 128)).all(axis=1).mean() == pytest.approx(5 / 8, abs=0.06)


def test_scale_and_rotation_span_the_originals_ranges():
    linear = np.array(views(count=500))[:, :, :2]
    scales = np.sqrt(np.linalg.det(linear))
    degrees = np.degrees(np.arctan2(linear[:, 1, 0], linear[:, 0, 0]))
    assert (scales.min(), scales.max()) == pytest.approx((0.7, 1.3), abs=0.02)
    assert (degrees.min(), degrees.max()) == pytest.approx((-10, 10), abs=0.3)


@pytest.mark.parametrize(("flip", "share"), [(False, 0), (True, 0.5)])
def test_flip_mirrors_half_of_the_samples(flip, share):
    assert np.mean([view[0, 0] < 0 for view in views(flip=flip)]) == pytest.approx(share, rel=0.2)


def test_colour_jitter_keeps_grey_grey():
    rng = np.random.default_rng(0)
    greys = np.array([jitter_colours(np.full((1, 1, 3), 128, np.uint8), rng)[0, 0] for _ in range(200)])
    assert np.ptp(greys, axis=1).max() <= 1
    assert (greys.min(), greys.max()) == pytest.approx((112, 144), abs=1)
