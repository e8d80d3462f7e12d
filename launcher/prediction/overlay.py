"""A picture with its detections drawn on it."""

from collections.abc import Sequence

import cv2
import numpy as np

from psenet.models.postprocess import Detection

#: BGR. They take turns, so that neighbours that were found apart do not look like one word.
_COLOURS = ((60, 230, 0), (255, 60, 255), (255, 200, 0), (0, 170, 255))
_JPEG_MAX_SIDE = 65_500


def encode_overlay(image: np.ndarray, detections: Sequence[Detection]) -> bytes:
    """A JPEG of the size of the uint8 RGB `image`."""
    canvas = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    for index, found in enumerate(detections):
        # As thick as suits the word and not the picture, since a large page may have small print.
        thickness = int(np.clip(min(cv2.minAreaRect(found.polygon)[1]) / 12, 1, max(2, min(image.shape[:2]) / 300)))
        for colour, width in (((0, 0, 0), thickness + 1), (_COLOURS[index % len(_COLOURS)], thickness)):
            cv2.polylines(canvas, [found.polygon.astype(np.int32)], True, colour, width, cv2.LINE_AA)
    if (excess := max(canvas.shape) / _JPEG_MAX_SIDE) > 1:
        canvas = cv2.resize(canvas, [max(1, int(side / excess)) for side in canvas.shape[1::-1]])
    return cv2.imencode(".jpg", canvas, [cv2.IMWRITE_JPEG_QUALITY, 92])[1].tobytes()
