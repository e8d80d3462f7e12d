"""The size of a page's print is told from its ink, before the network runs."""

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from psenet.detection.inference.auto_scale import first_scale, scale_for_labels
from psenet.detection.inference.ink import measure_letters
from psenet.detection.inference.predictor import rescale

SIZE = (900, 1200)


def page(height, ink="black", paper="white", small=""):
    image = Image.new("RGB", SIZE, paper)
    draw = ImageDraw.Draw(image)
    for row in range(12):
        draw.text((20, 20 + 80 * row), "Payable, within thirty days of sale.", ink, ImageFont.load_default(height))
    draw.text((20, 1100), small, ink, ImageFont.load_default(14))
    return np.asarray(image)


def scale_of(image):
    return len(rescale(image, "auto")) / len(image)


@pytest.mark.parametrize("colours", [("black", "white"), ("white", "navy")], ids=str)
@pytest.mark.parametrize("height", [16, 28, 48])
@pytest.mark.parametrize("turns", [0, 1])
def test_the_smaller_letters_are_measured_at_any_turn(colours, height, turns):
    assert 0.45 < measure_letters(np.rot90(page(height, *colours), turns).copy()).usual / height < 0.75


def test_gravel_dust_and_blank_paper_have_no_letters():
    rng, blank = np.random.default_rng(0), np.full((1200, 900, 3), 255, np.uint8)
    dusty = blank.copy()
    for x, y in rng.integers(0, SIZE, (100, 2)).tolist():
        cv2.line(dusty, (x, y), (x + 15, y + 20), (0, 0, 0), 2)
    gravel = cv2.resize(rng.integers(0, 256, (60, 45, 3), np.uint8), SIZE)
    assert [measure_letters(image) for image in (blank, dusty, gravel)] == [None] * 3


def test_the_first_pass_is_fitted_to_the_print_and_training_gets_about_the_same():
    assert scale_of(page(11)) == pytest.approx(1.3 * first_scale(SIZE), abs=0.01)
    assert scale_of(page(18)) == pytest.approx(first_scale(SIZE), abs=0.01)
    assert scale_of(page(48)) < 0.55
    assert scale_for_labels(page(48), np.full(72, 48.0)) == pytest.approx(scale_of(page(48)), rel=0.2)


@pytest.mark.parametrize("small", ["Goods remain ours until they are paid for", "7", "1"])
def test_a_footnote_or_a_lone_digit_stays_large_enough_to_be_found(small):
    assert 14 * scale_of(page(48, small=small)) > 9
