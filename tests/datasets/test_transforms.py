import hashlib
import json
from dataclasses import replace

import cv2
import numpy as np
import pytest

import psenet
from psenet.configs.loader import DataOptions, load_detector_config, to_plain
from psenet.configs.schema import BackboneConfig, ModelConfig
from psenet.configs.schema.data import Augmentation, TrainData
from psenet.datasets.records import Instance, Record
from psenet.datasets.sources import open_source
from psenet.datasets.transforms import augment, jitter_colours, prepare, random_view, recolour, transform
from psenet.detection.samples import make_sample
from psenet.errors import ConfigError
from tests.runs import TINY


def box(left, top, width, height):
    return np.float32([(0, 0), (width, 0), (width, height), (0, height)]) + np.float32((left, top))


MODEL = ModelConfig(backbone=BackboneConfig(type="tiny"))


def white_words(width, height, *words):
    """A dark record whose words are white, so that the pixels show where the labels belong."""
    image = np.full((height, width, 3), 40, np.uint8)
    for word in words:
        cv2.fillPoly(image, [np.int32(word.polygon)], (255, 255, 255))
    return Record("a", image, words)


def sample(record, seed, **settings):
    config = TrainData(type="TextDataset", **{"short_size": 160, "img_size": 128, **settings})
    return make_sample(record, config, MODEL, np.random.default_rng(seed))


def views(instances=(), count=200, **settings):
    config = TrainData(type="TextDataset", short_size=720, img_size=128, **settings)
    rng = np.random.default_rng(0)
    return [random_view((1280, 720), instances, config, rng) for _ in range(count)]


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


def test_random_crops_lie_anywhere_whatever_the_words():
    word = box(600, 300, 40, 20)
    seen = np.array([transform(word, view)[0] for view in views([Instance(word)], word_crops=1.0, random_crops=0.5)])
    assert 0.35 < (np.abs(seen - 64) > 65).any(axis=1).mean() < 0.6
    assert (np.ptp(seen, axis=0) > (1000, 500)).all()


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
    greys = np.array([jitter_colours(np.full((1, 1, 3), 128, np.uint8), Augmentation(), rng)[0, 0] for _ in range(200)])
    assert np.ptp(greys, axis=1).max() <= 1
    assert (greys.min(), greys.max()) == pytest.approx((112, 144), abs=1)


def section(**keys):
    return psenet.load_config(TINY, {f"data.train.{key}": value for key, value in keys.items()}).data.train


def test_the_default_ranges_draw_what_release_76a1568_drew():
    config = TrainData(type="TextDataset", flip=True, word_crops=0.5)
    crops = [augment(RECORD, config, np.random.default_rng(seed)) for seed in range(8)]
    drawn = [(np.round(crop.footprint).astype(int).tolist(), crop.image.max().item()) for crop in crops]
    assert hashlib.sha256(repr(drawn).encode()).hexdigest()[:16] == "7f7468a3c4fb0072"


def test_ranges_can_be_set_and_turned_off():
    linear = np.array(views(rotate=(30, 60), scale=0.5, aspect=0, count=500))[:, :, :2]
    scales, degrees = np.sqrt(np.linalg.det(linear)), np.degrees(np.arctan2(linear[:, 0, 1], linear[:, 0, 0]))
    assert (scales.min(), scales.max()) == pytest.approx((0.5, 1.5), abs=0.02)
    assert (degrees.min(), degrees.max()) == pytest.approx((30, 60), abs=0.5)
    np.testing.assert_allclose(np.array(views(rotate=0, scale=0, aspect=(4, 4)))[:, :, :2], [np.diag([0.5, 2])] * 200)
    pixel, config = np.uint8([[[200, 100, 50]]]), section(brightness=[0.5, 0.5], saturation=0)
    assert jitter_colours(pixel, config, np.random.default_rng(0)).tolist() == [[[100, 50, 25]]]


@pytest.mark.parametrize(("key", "value"), [("rotate", -5), ("rotate", [9, 1]), ("scale", 1), ("aspect", [1, 2, 3])])
def test_a_wrong_range_is_refused(key, value):
    with pytest.raises(ConfigError, match=rf"data.train.{key} is .*\[least, most\]"):
        section(**{key: value})


WORDS = white_words(128, 128, *(Instance(box(x, 40, 20, 10), ignore=x == 40) for x in (10, 40, 70)))


def spoil(image, polygons, rng):
    image[:] = rng.integers(255)
    for polygon in polygons:
        polygon += 5
    return image, polygons


def transformed(function, record=WORDS, seed=0):
    globals()["under_test"] = function
    config = section(transforms=f"{__name__}:under_test", is_transform=False, short_size=128, img_size=128)
    return augment(record, prepare(config), np.random.default_rng(seed))


def test_a_transform_gets_copies_and_the_samples_generator():
    assert section(transforms=[spoil]).transforms == (f"{__name__}:spoil",)
    for seed in (1, 2):
        crop = transformed(spoil, seed=seed)
        assert (crop.image == np.random.default_rng(seed).integers(255)).all()
        assert [polygon[0, 0] for polygon in crop.polygons] == [15, 45, 75]
    assert WORDS.image[0, 0, 0] == 40


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda polygons: np.array(polygons) + 1, {11: False, 41: True, 71: False}),
        (lambda polygons: [None, polygons[1] + 1, polygons[2]], {41: True, 70: False}),
        (lambda polygons: polygons[:0:-1], {70: False, 40: True}),
        (lambda polygons: [], {}),
    ],
)
def test_ignore_flags_follow_their_polygons(change, words):
    crop = transformed(lambda image, polygons, rng: (image, change(polygons)))
    assert {polygon[0, 0]: flag for polygon, flag in zip(crop.polygons, crop.ignore, strict=True)} == words


def test_polygons_may_be_added_where_none_is_ignored():
    assert transformed(lambda image, polygons, rng: (image, [*polygons, box(0, 0, 9, 9)]), RECORD).ignore == [False] * 3


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda image: image, r"takes \(image\)"),
        (3, "which is a int"),
        (lambda image, polygons, rng: None, "returned a NoneType"),
        (lambda image, polygons, rng: (image / 255, polygons), "float64 of shape"),
        (lambda image, polygons, rng: (image, None), "the polygons None"),
        (lambda image, polygons, rng: (image, [p * np.nan for p in polygons]), "the polygons"),
        (lambda image, polygons, rng: (image, [p + 1 for p in polygons[1:]]), "2 polygons for 3"),
        (lambda image, polygons, rng: (image, [*polygons[1:], box(0, 0, 9, 9)]), "no telling"),
    ],
)
def test_a_wrong_transform_is_named(function, message):
    with pytest.raises(ConfigError, match=rf"data.train.transforms.*under_test.*{message}"):
        transformed(function)


def test_a_transform_that_does_not_import_is_refused_before_training():
    with pytest.raises(ConfigError, match="importing nowhere:blur raised ModuleNotFoundError"):
        prepare(section(transforms="nowhere:blur"))


class TakesScale:
    def __init__(self, scale):
        self.length = len(scale)

    def __len__(self):
        return self.length


def takes_anything(**keys):
    return list(keys)


def test_a_class_keeps_the_keys_that_it_takes_and_the_others_are_ours():
    keys = {"type": TakesScale, "scale": "large", "rotate": [0, 90], "transforms": [spoil]}
    config = psenet.load_config(TINY, {"data.train": keys})
    train = prepare(config.data.train)
    assert (train.scale, train.rotate, train.transforms) == ((0.7, 1.3), (0, 90), (f"{__name__}:spoil",))
    assert len(open_source(train, "data.train")) == len(open_source(config.data.train, "data.train")) == len("large")
    stored = json.loads(json.dumps(to_plain(replace(config, data=replace(config.data, train=train)))))
    assert prepare(psenet.load_config(stored).data.train) == prepare(train) == train
    assert load_detector_config(config, data=DataOptions(train="labels")).data.train.scale == (0.7, 1.3)


def test_a_class_that_takes_any_key_gets_those_that_were_written():
    config = psenet.load_config(TINY, {"data.train": {"type": takes_anything, "rotate": True}})
    train = prepare(psenet.load_config(config).data.train)
    assert (train.rotate, train.arguments) == (10, (("rotate", True),))


def test_our_key_is_checked_once_the_class_is_known():
    config = psenet.load_config(TINY, {"data.train": {"type": TakesScale, "scale": "", "rotate": "much"}})
    with pytest.raises(ConfigError, match=r"data\.train\.rotate is 'much'"):
        prepare(config.data.train)


def test_check_refuses_a_transform_that_training_would(python):
    output = python("-m", "psenet", "check", TINY, "-o", "data.train.transforms=nowhere:blur").finish(2)
    assert "importing nowhere:blur" in output


def test_recolouring_keeps_ink_apart_from_its_ground_and_sometimes_swaps_them():
    image = np.array([[(30, 30, 30), (220, 220, 220)]], np.uint8)
    pairs = np.array([recolour(image, np.random.default_rng(seed))[0, :, 0] for seed in range(200)], int)
    contrast = pairs[:, 1] - pairs[:, 0]
    assert np.abs(contrast).min() > 90
    assert 0.1 < np.mean(contrast < 0) < 0.3
