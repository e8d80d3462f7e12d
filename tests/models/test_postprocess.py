import cv2
import numpy as np
import pytest
import shapely

from psenet.configs.schema import TestConfig
from psenet.models.pse.decoding import decode

SIZE = (128, 192)
SHAPES = pytest.mark.parametrize("bbox_type", ["rect", "fitted", "poly"])


def logits_for(*words, confidence=8.0):
    """Seven maps at stride 4 whose zero crossings are the words' outlines, shrunk by 0 to 3 pixels."""
    ys, xs = np.indices((SIZE[0] // 4, SIZE[1] // 4)) * 4 + 1.5
    points, text = shapely.points(xs, ys), shapely.union_all(words)
    depth = shapely.distance(points, text.boundary) * np.where(shapely.contains(text, points), 1, -1)
    return (confidence * np.clip((depth - np.linspace(0, 3, 7)[:, None, None]) / 4, -1, 1)).astype(np.float32)


def iou(polygon, word):
    found = shapely.Polygon(polygon)
    return found.intersection(word).area / found.union(word).area


def is_clockwise(polygon):
    return shapely.LinearRing(polygon).is_ccw  # shapely's y axis points up, and an image's down


@SHAPES
@pytest.mark.parametrize("seed", range(8))
def test_a_word_comes_back_clockwise_in_the_images_own_pixels(bbox_type, seed):
    rng = np.random.default_rng(seed)
    corners = cv2.boxPoints(((96, 64), (rng.uniform(60, 100), rng.uniform(24, 40)), rng.uniform(0, 180)))
    height, width = rng.integers(100, 900, 2).tolist()
    config = TestConfig(bbox_type=bbox_type)
    (detection,) = decode(logits_for(shapely.Polygon(corners)), SIZE, (height, width), config)
    assert iou(detection.polygon, shapely.Polygon((corners + 0.5) * (width / 192, height / 128) - 0.5)) > 0.9
    assert is_clockwise(detection.polygon)
    assert detection.polygon.dtype == np.float32


def outline_of(mask, bbox_type):
    config = TestConfig(kernel_num=2, min_area=0, bbox_type=bbox_type)
    (detection,) = decode(np.float32([12.0 * mask - 6] * 2), SIZE, SIZE, config)
    return detection.polygon


@pytest.mark.parametrize("bbox_type", ["rect", "fitted"])
@pytest.mark.parametrize(("right", "bottom"), [(99, 71), (29, 49), (25, 99), (20, 40)])
def test_a_rectangle_comes_back_exactly_and_starts_at_its_top_left_corner(bbox_type, right, bottom):
    mask = cv2.rectangle(np.zeros(SIZE, np.uint8), (20, 40), (right, bottom), 1, cv2.FILLED)
    expected = [[20, 40], [right, 40], [right, bottom], [20, bottom]]
    np.testing.assert_allclose(outline_of(mask, bbox_type), expected, atol=1e-3)


def test_a_bump_hardly_moves_a_fitted_rectangle():
    mask = np.zeros(SIZE, np.uint8)
    mask[40:54, 20:80] = mask[38:40, 22:25] = mask[54:56, 30:33] = 1
    word = shapely.box(20, 40, 79, 53)
    assert iou(outline_of(mask, "rect"), word) < 0.85
    assert iou(outline_of(mask, "fitted"), word) > 0.92


@pytest.mark.parametrize("seed", range(20))
def test_a_fitted_rectangle_cuts_little_from_a_word_of_any_shape(seed):
    points = np.random.default_rng(seed).integers((40, 40), (150, 90), (4, 2), dtype=np.int32)
    mask = cv2.polylines(np.zeros(SIZE, np.uint8), [points], False, 1, 9)
    corners = outline_of(mask, "fitted")
    height = min(np.linalg.norm(corners[1:3] - corners[:2], axis=1))
    strays = shapely.distance(shapely.points(np.argwhere(mask)[:, ::-1]), shapely.Polygon(corners))
    assert strays.max() <= 0.31 * height  # 0.15 of the enclosing height, both ways at a corner


def test_an_outline_follows_a_curve_that_a_rectangle_cannot():
    arch = shapely.LineString([(20, 100), (50, 40), (96, 24), (140, 40), (170, 100)]).buffer(12)
    (outline,) = decode(logits_for(arch), SIZE, SIZE, TestConfig(bbox_type="poly"))
    (rectangle,) = decode(logits_for(arch), SIZE, SIZE, TestConfig(bbox_type="rect"))
    assert iou(outline.polygon, arch) > 0.9
    assert iou(rectangle.polygon, arch) < 0.5


@SHAPES
@pytest.mark.parametrize("seed", range(5))
def test_polygons_from_noise_stay_inside_the_image(bbox_type, seed):
    logits = np.random.default_rng(seed).standard_normal((7, 32, 48), dtype=np.float32)
    detections = decode(logits, SIZE, (50, 300), TestConfig(min_score=0, min_area=0, bbox_type=bbox_type))
    assert len(detections) > 50
    for detection in detections:
        assert len(detection.polygon) >= 3
        assert ((detection.polygon >= 0) & (detection.polygon <= (299, 49))).all()


def test_score_is_the_mean_text_probability_and_must_reach_min_score():
    logits = np.ones((7, 32, 48), np.float32)
    (detection,) = decode(logits, SIZE, SIZE, TestConfig(min_score=0.73))
    assert detection.score == pytest.approx(1 / (1 + np.exp(-1)))
    assert decode(logits, SIZE, SIZE, TestConfig(min_score=0.74)) == []


@pytest.mark.parametrize(("kernel_num", "count"), [(7, 2), (2, 1)])
def test_kernel_num_chooses_the_map_that_seeds(kernel_num, count):
    dumbbell = shapely.box(10, 40, 80, 80), shapely.box(80, 59, 110, 64), shapely.box(110, 40, 180, 80)
    assert len(decode(logits_for(*dumbbell), SIZE, SIZE, TestConfig(kernel_num=kernel_num))) == count


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [-5, np.nan])
def test_maps_without_text_give_nothing(value):
    assert decode(np.full((7, 32, 48), value, np.float32), SIZE, SIZE, TestConfig()) == []


def two_words(bridge, left=6.0):
    """One piece of text at stride 2, whose kernels have the logit `left` and 6, and `bridge` between them."""
    logits = np.full((2, SIZE[0] // 2, SIZE[1] // 2), -6, np.float32)
    logits[0, 10:20, 10:70] = 6
    logits[1, 13:17, 13:67] = np.repeat([left, bridge, 6], [24, 6, 24])
    return logits


@pytest.mark.parametrize(("seed_score", "words"), [(0.5, 1), (0.75, 2)])
def test_a_higher_seed_score_parts_words_at_a_doubtful_bridge(seed_score, words):
    assert len(decode(two_words(bridge=0.5), SIZE, SIZE, TestConfig(seed_score=seed_score))) == words


def test_scoring_seeds_ranks_a_doubtful_word_lower():
    logits = two_words(bridge=-6, left=0.5)
    plain, scored = (
        [found.score for found in decode(logits, SIZE, SIZE, TestConfig(min_score=0, score_seeds=flag))]
        for flag in (False, True)
    )
    assert plain[0] == pytest.approx(plain[1], abs=0.01)
    assert sorted(scored) == pytest.approx([plain[0] / (1 + np.exp(-0.5)), plain[1]], abs=0.02)


def test_scoring_inside_leaves_out_a_words_soft_edge():
    logits = np.full((2, *SIZE), -6, np.float32)
    logits[0, 10:20, 10:18], logits[:, 12:18, 12:16] = 0.5, 4
    (whole,), (inside,) = (
        decode(logits, SIZE, SIZE, TestConfig(kernel_num=2, min_score=0, score_inside=flag)) for flag in (False, True)
    )
    assert whole.score < 0.75
    assert inside.score == pytest.approx(1 / (1 + np.exp(-4)))
    np.testing.assert_array_equal(inside.polygon, whole.polygon)
