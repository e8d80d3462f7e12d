"""The size of a page's print is told from its ink, before the network runs."""

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from psenet.detection.inference.auto_scale import first_scale, scale_for_labels
from psenet.detection.inference.ink import letter_height
from psenet.detection.inference.predictor import rescale

SIZE = (900, 1200)


def page(height, ink="black", paper="white"):
    image = Image.new("RGB", SIZE, paper)
    draw = ImageDraw.Draw(image)
    for row in range(12):
        draw.text((20, 20 + 80 * row), "Payable, within thirty days of sale.", ink, ImageFont.load_default(height))
    return np.asarray(image)


@pytest.mark.parametrize("colours", [("black", "white"), ("white", "navy")], ids=str)
@pytest.mark.parametrize("height", [16, 28, 48])
def test_the_taller_letters_are_measured(colours, height):
    assert 0.65 < letter_height(page(height, *colours)) / height < 0.85


def test_gravel_dust_and_blank_paper_have_no_letters():
    rng, blank = np.random.default_rng(0), np.full((1200, 900, 3), 255, np.uint8)
    dusty = blank.copy()
    for x, y in rng.integers(0, SIZE, (100, 2)).tolist():
        cv2.line(dusty, (x, y), (x + 15, y + 20), (0, 0, 0), 2)
    gravel = cv2.resize(rng.integers(0, 256, (60, 45, 3), np.uint8), SIZE)
    assert [letter_height(image) for image in (blank, dusty, gravel)] == [None] * 3


@pytest.mark.parametrize(("height", "factor"), [(9, 1.3), (18, 1), (48, 1)])
def test_only_small_print_gets_a_larger_first_pass_and_so_it_does_in_training(height, factor):
    image, scale = page(height), pytest.approx(factor * first_scale(SIZE), abs=0.01)
    assert len(rescale(image, "auto")) / len(image) == scale
    assert scale_for_labels(image, np.full(72, height)) == scale
