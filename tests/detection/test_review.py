import base64
import json

import numpy as np
import pytest

from psenet.datasets.images import decode_image
from psenet.datasets.records import Instance, Record
from psenet.datasets.scoring.protocols import match_image
from psenet.detection.review import WORST_IMAGES, Reviewer, read_review
from psenet.launcher.runs.folder import RunFolder
from tests.runs import rows, train_here


def box(x, height=10):
    return np.array([[x, 0], [x + 40, 0], [x + 40, height], [x, height]], np.float32)


def record(words, name="image", size=(100, 400)):
    return Record(name, np.zeros((*size, 3), np.uint8), tuple(words))


def shares_of(records, detections, ranks=1, short_size=100):
    """As they arrive from the ranks, through JSON."""
    reviewers = [Reviewer(short_size) for _ in range(ranks)]
    for index, (image, found) in enumerate(zip(records, detections, strict=True)):
        reviewers[index % ranks].see(index, image, found, match_image(found, image.instances))
    return json.loads(json.dumps([reviewer.share() for reviewer in reviewers]))


def review_of(records, detections, ranks=1, short_size=100):
    return Reviewer(short_size).review(shares_of(records, detections, ranks, short_size), records, "val", 1)


def many_images(count):
    """Image i has five words, of which i % 6 are found."""
    words = [Instance(box(50 * n)) for n in range(5)]
    records = [record(words, str(index), (100, 250)) for index in range(count)]
    return records, [[word.polygon for word in words[: index % 6]] for index in range(count)]


def test_each_word_and_detection_gets_its_verdict():
    words = [Instance(box(0), True, "###"), Instance(box(100), text="lost"), Instance(box(200), text="出口")]
    (picture,) = review_of([record(words)], [[box(1), box(300), box(202)]]).worst
    assert [(mark.kind, mark.polygon[0][0], mark.text) for mark in picture.marks] == [
        ("ignored", 0, "###"),
        ("hit", 202, "出口"),
        ("miss", 100, "lost"),
        ("false_alarm", 300, ""),
    ]
    assert picture.hmean == 0.5


def test_the_worst_come_first_and_images_without_a_mistake_are_left_out():
    one, two = [Instance(box(0))], [Instance(box(0)), Instance(box(100))]
    named = {"empty": [], "perfect": one, "half": two, "one lost": one, "two lost": two}
    review = review_of([record(words, name) for name, words in named.items()], [[], [box(0)], [box(0)], [], []])
    assert [picture.name for picture in review.worst] == ["two lost", "one lost", "half"]


def test_recall_is_counted_by_height_at_the_networks_scale():
    words = [Instance(box(0, 5)), Instance(box(100, 5)), Instance(box(200, 20)), Instance(box(300, 20), ignore=True)]
    review = review_of([record(words)], [[box(0, 5), box(200, 20)]], short_size=200)
    assert [(band.least, band.found, band.words) for band in review.sizes if band.words] == [(8, 1, 2), (32, 1, 1)]


@pytest.mark.parametrize("ranks", [2, 7, 50])
def test_the_review_is_the_same_for_any_rank_count(ranks):
    records, detections = many_images(40)
    alone = review_of(records, detections)
    assert len(alone.worst) == WORST_IMAGES
    assert review_of(records, detections, ranks) == alone
    samples = Reviewer.samples(shares_of(records, detections, ranks), records)
    assert [picture.name for picture in samples] == ["0", "1", "2", "3"]


def test_what_a_rank_keeps_does_not_grow_with_the_images():
    few, many = (len(json.dumps(shares_of(*many_images(count)))) for count in (80, 400))
    assert many < few + 10


@pytest.mark.parametrize(("size", "small"), [((1500, 3000), (480, 960)), ((1, 4000), (1, 960)), ((20, 60), (20, 60))])
def test_a_thumbnail_is_small_whatever_the_image(size, small):
    (picture,) = review_of([record([], size=size)], [[box(0)]]).worst
    assert (picture.height, picture.width) == size
    assert decode_image(base64.b64decode(picture.thumbnail), "").shape[:2] == small


@pytest.mark.parametrize(("splits", "reviewed"), [(("val", "test"), "val"), (("test",), "test")])
def test_training_reviews_the_validation_split_or_else_the_test_split(tmp_path, splits, reviewed):
    sections = [f"data.{split}.{key}" for split in splits for key in ("type=GeneratedText", "length=2")]
    train_here(tmp_path, "train_cfg.epoch=1", *sections)
    review = read_review(RunFolder(tmp_path).review)
    assert (review.split, review.step, review.images) == (reviewed, 4, 2)
    found, words = (sum(getattr(band, key) for band in review.sizes) for key in ("found", "words"))
    assert found / words == rows(tmp_path, "eval")[0]["recall"]


def test_mistakes_of_each_kind_are_counted_over_all_images_and_ranks():
    words = [Instance(box(0)), Instance(box(50)), Instance(box(200))]
    both = np.vstack([box(0)[:1], box(50)[1:3], box(0)[3:]])
    review = review_of([record(words, str(index)) for index in range(3)], [[both, box(300)]] * 3, ranks=2)
    assert review.mistakes == {"hit": 0, "miss": 3, "false_alarm": 3, "merged": 6, "split": 0, "ignored": 0}
