"""From DBNet's probability map to words: each piece above a threshold is a kernel, and is pushed out on all sides.

A kernel of area A and perimeter L grows by `unclip_ratio` A / L.
"""

import math

import cv2
import numpy as np
import pyclipper

from psenet.configs.schema import TestConfig
from psenet.models.outlines import from_top_left
from psenet.models.postprocess import Detection, Size

#: How far an outline may stray from its kernel's pixels, as a share of its length.
_SMOOTHING = 0.002


def decode(logits: np.ndarray, image_size: Size, config: TestConfig) -> list[Detection]:
    """`logits` (H, W) has one for each pixel that the network saw. A word's score is its kernel's mean probability."""
    above = logits > math.log(config.pixel_score / (1 - config.pixel_score))
    count, labels = cv2.connectedComponents(above.view(np.uint8), connectivity=8)
    pixels = np.flatnonzero(above)
    owners = labels.take(pixels)
    areas = np.bincount(owners, minlength=count)
    scores = np.bincount(owners, 1 / (1 + np.exp(-logits.take(pixels))), count) / areas.clip(min=1)
    kept = (areas >= config.min_area) & (scores >= config.min_score)
    if not kept[1:].any():
        return []

    above.put(pixels, kept.take(owners))  # early in training there are specks by the ten thousand
    grow = _outline if config.bbox_type == "poly" else _rectangle
    last = np.array(image_size[::-1], np.float32) - 1
    scale = np.divide(image_size[::-1], logits.shape[::-1], dtype=np.float32)
    detections = []
    for contour in cv2.findContours(above.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
        if cv2.contourArea(contour, oriented=True) <= 0:  # a hole's runs the other way
            x, y = contour[0, 0]
            points = (grow(contour, config.unclip_ratio) + 0.5) * scale - 0.5  # resizing aligns the centres of pixels
            detections.append(Detection(np.minimum(np.maximum(points, 0), last), float(scores[labels[y, x]])))
    return detections


def _rectangle(contour: np.ndarray, ratio: float) -> np.ndarray:
    """Float32 (4, 2), clockwise from the top left corner."""
    centre, sides, angle = cv2.minAreaRect(contour)
    width, height = (max(side, 1) for side in sides)
    growth = ratio * width * height / (width + height)
    return from_top_left(cv2.boxPoints((centre, (width + growth, height + growth), angle)))


def _outline(contour: np.ndarray, ratio: float) -> np.ndarray:
    """Float32 (n, 2), clockwise."""
    points = cv2.approxPolyDP(contour, _SMOOTHING * cv2.arcLength(contour, True), True)
    if area := cv2.contourArea(points):
        clipper = pyclipper.PyclipperOffset()
        clipper.AddPath(points[:, 0].tolist(), pyclipper.JT_ROUND, pyclipper.ET_CLOSEDPOLYGON)
        if paths := clipper.Execute(ratio * area / cv2.arcLength(points, True)):
            return np.array(max(paths, key=pyclipper.Area), np.float32)  # the others are holes
    return _rectangle(contour, ratio)
