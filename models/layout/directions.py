"""Reads the maps (2, h, w) of which way is up, for a word and for a whole image."""

import cv2
import numpy as np

from psenet.models.postprocess import Size

#: Where up points on an image that needs no quarter turn anticlockwise, one, two and three.
UPS = np.array([(0, -1), (1, 0), (0, 1), (-1, 0)], np.float32)


def up_of(polygon: np.ndarray, maps: np.ndarray, image_size: Size) -> np.ndarray:
    """The mean vector (2,) within a polygon in the image's pixels."""
    cells = (polygon * np.divide(maps.shape[:0:-1], image_size[::-1])).astype(np.int32)
    left, top, width, height = cv2.boundingRect(cells)
    window = maps[:, top : top + height, left : left + width]
    inside = cv2.fillPoly(np.zeros(window.shape[1:], np.uint8), [cells], 1, offset=(-left, -top))
    return np.array([cv2.mean(plane, inside)[0] for plane in window], np.float32)


def votes_for_turns(text: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """From -1 to 1 for each of `UPS`: how well the image's `text`, a mask (h, w), agrees with it."""
    return UPS @ [cv2.mean(plane, text.view(np.uint8))[0] for plane in maps]
