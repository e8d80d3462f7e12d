"""The size at which the network sees an image."""

import math
from typing import Literal

import cv2
import numpy as np

from psenet.errors import ConfigError
from psenet.launcher.inference.tiling import STRIDE
from psenet.models.preprocess import resize_for_test

#: The length to give an image's short side, or `native` to keep its own.
ShortSize = int | Literal["native"]

_MIN_SHORT_SIZE = 32
#: Beyond this a tiny image's letters grow larger than any that were trained on.
_MAX_ZOOM = 4
#: A strip is a cutting from a picture, and its short side says nothing of the size of its text. It is
#: enlarged only until its long side is this many times `short_size`.
_MAX_ASPECT = 4
#: What decoding, which takes the whole image at once, can do in 4 GB. A 5000x7000 page has 35 million.
_MAX_PIXELS = 40_000_000


def check_short_size(value: object, place: str) -> None:
    if value != "native" and not (isinstance(value, int) and value >= _MIN_SHORT_SIZE):
        raise ConfigError(f"{place} is {value!r}. Set it to {_MIN_SHORT_SIZE} pixels or more, or to 'native'.")


def rescale(image: np.ndarray, short_size: ShortSize) -> np.ndarray:
    """Resize a uint8 (height, width, 3) image for the network. Both sides become multiples of the logits' stride."""
    height, width = image.shape[:2]
    short, long = sorted((height, width))
    zoom = 1.0 if short_size == "native" else min(_MAX_ZOOM, max(1.0, _MAX_ASPECT * short_size / long))
    scale = min(zoom, math.sqrt(_MAX_PIXELS / (short * long)))
    if short_size != "native" and short_size / short <= scale:
        return resize_for_test(image, short_size)
    # Not stretched to a multiple of 32 as above, which could double the height of a strip's letters.
    return cv2.resize(image, [math.ceil(side * scale / STRIDE) * STRIDE for side in (width, height)])
