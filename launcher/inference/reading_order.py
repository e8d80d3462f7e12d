"""Reading order: lines from top to bottom, and each line from left to right."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from psenet.models.postprocess import Detection


def in_reading_order(detections: Sequence[Detection]) -> list[Detection]:
    """Lines may slant, as in a scan that is askew. Columns are not told apart."""
    angle = _slant([found.polygon for found in detections])
    level = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    polygons = [found.polygon @ level for found in detections]
    bands = [(float(polygon[:, 1].min()), float(polygon[:, 1].max())) for polygon in polygons]

    lines: list[list[int]] = []
    # A line is as high as its lowest word, so that a tall one does not join the lines beside it.
    line_top = line_bottom = -math.inf
    for index in sorted(range(len(bands)), key=lambda index: sum(bands[index])):
        top, bottom = bands[index]
        joins = min(bottom, line_bottom) - max(top, line_top) > min(bottom - top, line_bottom - line_top) / 2
        if not joins:
            lines.append([])
        if not joins or bottom - top < line_bottom - line_top:
            line_top, line_bottom = top, bottom
        lines[-1].append(index)
    return [detections[index] for line in lines for index in sorted(line, key=lambda at: polygons[at][:, 0].min())]


def _slant(polygons: Sequence[np.ndarray]) -> float:
    """The words' median angle to the horizontal in radians, within an eighth of a turn. Long words count more."""
    if not polygons:
        return 0.0
    rectangles = [cv2.minAreaRect(polygon) for polygon in polygons]
    angles = np.array([(angle + 45) % 90 - 45 for _, _, angle in rectangles])
    order = angles.argsort()
    lengths = np.cumsum([max(rectangles[index][1]) for index in order])
    return math.radians(angles[order[np.searchsorted(lengths, lengths[-1] / 2)]])
