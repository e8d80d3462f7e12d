"""What PaddleOCR gives a detector and makes of its map, against our own input and decoding."""

from functools import partial

import cv2
import numpy as np
import paddle
import pytest

from psenet.configs.schema import TestConfig
from psenet.models.paddleocr import PaddleOCRDetector, fit_area, shrink_to
from psenet.models.preprocess import IMAGENET_MEAN, IMAGENET_STD, resize_for_test, to_input
from psenet.models.pse import PSE

SIZE = (128, 256)


def touching_words(rng, stride, maps):
    """Logits of three rows of words. Those of a row touch, so only their kernels tell them apart."""
    logits = np.full((maps, *SIZE), -4, np.float32)
    for top in (8, 48, 88):
        left, height = 4 * rng.integers(1, 4), 4 * rng.integers(5, 9)
        for width in 4 * rng.integers(8, 15, 4):
            for index, inset in enumerate(np.linspace(0, 6, maps).astype(int)):
                logits[index, top + inset : top + height - inset, left + inset : left + width - inset] = rng.uniform(
                    2, 6
                )
            left += width
    return np.stack(
        [cv2.resize(one, None, fx=1 / stride, fy=1 / stride, interpolation=cv2.INTER_AREA) for one in logits]
    )


def pieces(logits, config):
    """The bounds and the mean of each piece, which PaddleOCR joins across corners too."""
    probabilities = PSE().db_map(paddle.to_tensor(logits[None]), paddle.to_tensor(SIZE, "int32"), config).numpy()[0, 0]
    count, labels = cv2.connectedComponents(np.uint8(probabilities > PSE().db_settings(config)["thresh"]))
    masks = [labels == label for label in range(1, count)]
    return [(bounds(np.argwhere(mask)[:, ::-1]), probabilities[mask].mean()) for mask in masks]


def bounds(points):
    return np.concatenate([points.min(axis=0), points.max(axis=0)])


@pytest.mark.parametrize("stride", [2, 4])
@pytest.mark.parametrize("maps", [2, 3, 7])
@pytest.mark.parametrize(
    "seeds",
    [
        *({}, {"score_inside": True}, {"score_inside": True, "score_seeds": True}),
        *({"score_seeds": True, "seed_score": score} for score in (0.2, 0.5, 0.7)),
    ],
    ids=str,
)
def test_each_piece_of_the_map_is_one_of_our_words_with_its_score(stride, maps, seeds):
    logits = touching_words(np.random.default_rng([stride, maps]), stride, maps)
    config = TestConfig(kernel_num=maps, min_score=0, **seeds)
    words, found = PSE().decode(logits, SIZE, SIZE, config), pieces(logits, config)
    assert len(words) == len(found) == 12
    for word in words:
        errors = [np.abs(box - bounds(word.polygon)).max() for box, _ in found]
        assert min(errors) <= 4
        assert found[np.argmin(errors)][1] == pytest.approx(word.score, abs=0.03)


def test_seed_score_parts_words_that_a_weak_kernel_joins():
    logits = np.full((2, 64, 128), -4, np.float32)
    logits[0, 10:20, 10:50], logits[1, 13:17, 13:47] = 4, 4
    logits[1, 13:17, 28:32] = 0.5
    assert [len(pieces(logits, TestConfig(kernel_num=2, seed_score=score))) for score in (0.5, 0.7)] == [1, 2]


def test_text_without_a_kernel_of_min_area_is_no_piece():
    logits = np.full((2, 64, 128), -4, np.float32)
    logits[0, 10:20, 10:50] = logits[0, 40:50, 10:50] = logits[1, 14:16, 20:22] = 4
    assert [len(pieces(logits, TestConfig(kernel_num=2, min_area=area))) for area in (8, 32)] == [1, 0]


@pytest.mark.parametrize(
    ("zoom", "short_size"),
    [
        (partial(shrink_to, short_size=256), 128),
        (partial(shrink_to, short_size=64), 64),
        (partial(fit_area, pixels=64 * 128, most=1.5), 64),
        (partial(fit_area, pixels=10**6, most=1.5), 192),
    ],
)
def test_paddleocrs_input_becomes_ours_at_our_scale(zoom, short_size):
    image = np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8)
    theirs = np.float32((image[..., ::-1] / 255 - IMAGENET_MEAN) / IMAGENET_STD).transpose(2, 0, 1)[None]
    seen = PaddleOCRDetector(paddle.nn.Identity(), lambda logits, size: logits, zoom)(paddle.to_tensor(theirs))
    np.testing.assert_allclose(seen.numpy(), to_input(resize_for_test(image, short_size)), atol=0.02)
