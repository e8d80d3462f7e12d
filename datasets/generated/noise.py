"""Random fields. They are windows on a few that are made once, since fresh ones would cost more than a whole page."""

from functools import cache
from random import Random

import cv2
import numpy as np
from numpy.typing import NDArray

_SIDE = 1024
#: Every field's standard deviation. Its mean is 128.
DEVIATION = 32


def field(rng: Random, shape: tuple[int, ...], grain: int) -> NDArray[np.uint8]:
    """Normal noise of `shape` (height, width), read-only, that changes over about `grain` pixels."""
    top, left = rng.randint(0, _SIDE - shape[0]), rng.randint(0, _SIDE - shape[1])
    return _whole(grain)[top : top + shape[0], left : left + shape[1]]


def disturb(rng: Random, image: NDArray[np.uint8], grain: int, deviation: float) -> NDArray[np.uint8]:
    """Adds noise, alike to all channels."""
    noise, gain = field(rng, image.shape, grain), deviation / DEVIATION
    return cv2.addWeighted(image, 1, cv2.merge([noise] * 3) if image.ndim == 3 else noise, gain, -128 * gain)


@cache
def _whole(grain: int) -> NDArray[np.uint8]:
    coarse = np.random.default_rng(grain).standard_normal((_SIDE // grain,) * 2, np.float32)
    smooth = cv2.resize(coarse, (_SIDE, _SIDE), interpolation=cv2.INTER_CUBIC)
    whole = (128 + smooth * (DEVIATION / smooth.std())).clip(0, 255).astype(np.uint8)
    whole.flags.writeable = False
    return whole
