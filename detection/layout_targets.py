"""Draws the targets of the layout's maps, as two planes of bytes.

The first has the lines, packed as PSENet's words are. The second has the angle of each word's up, and 0 elsewhere.
"""

import math

import cv2
import numpy as np

from psenet.datasets.transforms import Crop
from psenet.models.layout import ANGLES, labels
from psenet.models.pse.targets import draw_targets

#: A word's ratio would leave a long line a thread, which breaks.
_KERNEL_SCALE = 0.6


def as_lines(crop: Crop, join: bool) -> Crop:
    """With a polygon for each line in place of its words'. One is ignored if all its words are."""
    near = _near_words(crop)
    polygons = [crop.polygons[index] for index in near]
    groups = labels.lines_of(polygons, [crop.text_lines[index] for index in near], _image_up(crop), join)
    return crop._replace(
        polygons=[labels.outline([polygons[at] for at in group]) for group in groups],
        ignore=[all(crop.ignore[near[at]] for at in group) for group in groups],
        text_lines=[None] * len(groups),
    )


def draw_layout(crop: Crop, join: bool) -> np.ndarray:
    """Uint8 (2, H, W). With `join` the labels are words, and else lines already."""
    shape, lines = crop.image.shape[:2], as_lines(crop, join)
    angles, image_up = np.zeros((1, *shape), np.uint8), _image_up(crop)
    for index in _near_words(crop):
        polygon = crop.polygons[index]
        up = labels.guess_up(polygon, image_up) if crop.text_lines[index] is None else labels.known_up(polygon)
        if up is not None and not crop.ignore[index]:
            angle = 1 + round(math.atan2(up[1], up[0]) / math.tau * ANGLES) % ANGLES
            cv2.fillPoly(angles[0], [np.rint(polygon).clip(-(2**14), 2**14).astype(np.int32)], angle)
    return np.concatenate([draw_targets(lines.polygons, lines.ignore, crop.footprint, shape, 2, _KERNEL_SCALE), angles])


def _near_words(crop: Crop) -> list[int]:
    """Those in the crop, and those beside it that a line in it may run on to."""
    side = len(crop.image)
    boxes = ((index, cv2.boundingRect(polygon)) for index, polygon in enumerate(crop.polygons) if len(polygon) > 2)
    return [
        index
        for index, (left, top, width, height) in boxes
        if -side / 4 - width < left < 1.25 * side and -side / 4 - height < top < 1.25 * side
    ]


def _image_up(crop: Crop) -> np.ndarray:
    up = crop.footprint[0] - crop.footprint[3]
    return up / max(float(np.linalg.norm(up)), 1e-9)
