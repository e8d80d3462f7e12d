"""Draws DBNet's targets, in two bytes a pixel: the bits below, and how near the pixel is to a word's outline.

A word of area A and perimeter L has the margin A (1 - min_scale ** 2) / L. Its kernel lies that far inside its outline,
and the nearness falls from 255 on the outline to 0 at that distance, on both sides.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import pyclipper
from numpy.typing import NDArray

#: Where the kernels' losses count, the words, their kernels, and where the threshold's loss counts.
TRAINING, TEXT, KERNEL, BAND = 1, 2, 4, 8
#: Tried in turn on a word whose kernel would vanish or fall into pieces.
_GENTLER_SCALES = (0.8, 1.0)
_FAR = 2**15 - 1  # OpenCV's fixed point ends here

Outline = NDArray[np.int32]


def draw_targets(
    polygons: Sequence[NDArray],
    ignore: Sequence[bool],
    footprint: NDArray,
    shape: tuple[int, int],
    min_scale: float,
    min_text_size: float,
) -> NDArray[np.uint8]:
    """Returns (2, height, width). Both planes are zero in the padding outside the image's `footprint`."""
    planes = np.zeros((2, *shape), np.uint8)
    bits, nearness = planes
    bits[:] = TRAINING
    for polygon, ignored in zip(polygons, ignore, strict=True):
        if not len(polygon):
            continue
        outline = np.rint(polygon.clip(-_FAR, _FAR)).astype(np.int32)
        margin = _margin(outline, min_scale)
        if not (window := _window(outline, margin, shape)):
            continue
        corner = np.array([window[1].start, window[0].start], np.int32)
        outline, view = outline - corner, bits[window]
        text = _fill(view.shape, outline)
        view |= text * TEXT
        kernel = None if ignored or np.ptp(polygon, axis=0).min() < min_text_size else _kernel(outline, min_scale)
        if kernel is None:
            view &= ~(text * TRAINING)
            continue
        distances = _distances(outline, view.shape, margin)
        view |= _fill(view.shape, kernel) * KERNEL | (text | (distances <= margin)) * BAND
        rising = np.rint(255 - distances * (255 / max(margin, 1e-3))).clip(min=0).astype(np.uint8)
        np.maximum(nearness[window], rising, out=nearness[window])
    planes *= _fill(shape, np.rint(footprint.clip(-_FAR, _FAR)).astype(np.int32))
    return planes


def _margin(outline: Outline, scale: float) -> float:
    return cv2.contourArea(outline) * (1 - scale**2) / max(cv2.arcLength(outline, True), 1)


def _window(outline: Outline, margin: float, shape: tuple[int, int]) -> tuple[slice, slice] | None:
    """The rows and columns that a word bears on, if any."""
    (left, top, width, height), reach = cv2.boundingRect(outline), math.ceil(margin)
    rows = slice(max(top - reach, 0), min(top + height + reach, shape[0]))
    columns = slice(max(left - reach, 0), min(left + width + reach, shape[1]))
    return (rows, columns) if rows.start < rows.stop and columns.start < columns.stop else None


def _kernel(outline: Outline, min_scale: float) -> Outline | None:
    """In one piece, since each piece would become a word. None for an outline that encloses no one area."""
    clipper = pyclipper.PyclipperOffset()
    clipper.AddPath(outline.tolist(), pyclipper.JT_ROUND, pyclipper.ET_CLOSEDPOLYGON)
    for scale in (min_scale, *(scale for scale in _GENTLER_SCALES if scale > min_scale)):
        if len(pieces := clipper.Execute(-_margin(outline, scale))) == 1:
            return np.array(pieces[0], np.int32)
    return None


def _distances(outline: Outline, shape: tuple[int, ...], margin: float) -> NDArray[np.float32]:
    """From each pixel to the outline, which may run beyond the crop's edge."""
    (left, top, width, height), (rows, columns) = cv2.boundingRect(outline), shape
    overhang = max(0, -left, -top, left + width - columns, top + height - rows)
    border = min(overhang, math.ceil(margin), max(shape))
    canvas = np.ones((rows + 2 * border, columns + 2 * border), np.uint8)
    cv2.polylines(canvas, [outline + border], True, 0)
    distances = cv2.distanceTransform(canvas, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    return distances[border : border + rows, border : border + columns].clip(max=_FAR)


def _fill(shape: tuple[int, ...], outline: Outline) -> NDArray[np.uint8]:
    return cv2.fillPoly(np.zeros(shape, np.uint8), [outline], 1)
