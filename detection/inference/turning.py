"""Finds the quarter turn after which an image's text is upright. A model is best at upright text."""

from collections.abc import Callable

import cv2
import numpy as np

from psenet.models import layout

#: An image whose text agrees this well with being upright is taken as it is.
_SURE = 0.7
#: Else a window of this side, in the network's pixels, is shown all four ways round.
_PROBE = 288
#: By how much another turn must win there, and how upright each must look. A half turn is rare, and a few words with
#: many descenders can look as if they needed one.
_MARGIN, _LIKELY = 0.05, (0, 0.4, 0.5, 0.4)


def choose_turns(image: np.ndarray, maps: np.ndarray, maps_of: Callable[[np.ndarray], np.ndarray]) -> int:
    """Anticlockwise. `maps_of` runs the network, and has given `maps` for the `image`.

    Most training images are upright, so the network leans that way, and is often unsure what else it sees. But it is
    surest of the view that is upright.
    """
    text = maps[0] > 0
    if not text.any() or uprightness(maps) > _SURE:
        return 0
    stride = len(image) // len(text)
    left, top = (stride * corner for corner in _fullest_window(text, _PROBE // stride))
    window = image[top : top + _PROBE, left : left + _PROBE]
    votes = np.array([uprightness(maps_of(turned(window, turns))) for turns in range(4)])
    best = int(votes.argmax())
    return best if votes[best] > max(votes[0] + _MARGIN, _LIKELY[best]) else 0


def uprightness(maps: np.ndarray) -> float:
    """From -1 to 1: how far up points to the image's top, on average over the text."""
    return -cv2.mean(maps[layout.UP][1], (maps[0] > 0).view(np.uint8))[0]


def turned(image: np.ndarray, turns: int) -> np.ndarray:
    codes = {1: cv2.ROTATE_90_COUNTERCLOCKWISE, 2: cv2.ROTATE_180, 3: cv2.ROTATE_90_CLOCKWISE}
    return cv2.rotate(image, codes[turns]) if turns else image


def _fullest_window(text: np.ndarray, side: int) -> tuple[int, int]:
    """The x and y of its corner."""
    sums = cv2.integral(text.view(np.uint8))
    height, width = min(side, text.shape[0]), min(side, text.shape[1])
    areas = sums[height:, width:] - sums[:-height, width:] - sums[height:, :-width] + sums[:-height, :-width]
    return cv2.minMaxLoc(areas)[3]
