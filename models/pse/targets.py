"""Draws PSENet's targets: the training mask, the text map and the shrunken kernels.

They are packed as bits, so that a sample crosses to the trainer in one byte a pixel. Map `b` is the bit
`1 << (b % 8)` of plane `b // 8`: 0 is the training mask, 1 the text, and 2 onwards the kernels from the
largest to the smallest.
"""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np
import pyclipper
from numpy.typing import NDArray

Contour = NDArray[np.int32]

MAX_SHRINK_PIXELS = 20
#: OpenCV fills polygons in 16.16 fixed point, which overflows beyond this.
_MAX_COORDINATE = 2**15 - 1


def draw_targets(
    polygons: Sequence[NDArray],
    ignore: Sequence[bool],
    footprint: NDArray,
    shape: tuple[int, int],
    kernel_num: int,
    min_scale: float,
) -> NDArray[np.uint8]:
    """Returns the packed maps, (ceil((kernel_num + 1) / 8), height, width).

    `footprint` is the image's outline, (points, 2) as x, y. Every map is zero in the padding outside it.
    """
    words = [(_contour(polygon), flag) for polygon, flag in zip(polygons, ignore, strict=True) if len(polygon)]
    words = [(contour, ignored) for contour, ignored in words if _in_view(contour, shape)]
    ratios = [1 - (1 - min_scale) / (kernel_num - 1) * level for level in range(1, kernel_num)]
    nests = [[contour, *shrink(contour, ratios)] for contour, _ in words]

    planes = np.zeros((kernel_num // 8 + 1, *shape), np.uint8)
    planes[0] = 1
    for contour, ignored in words:
        if ignored:
            cv2.fillPoly(planes[0], [contour], 0)
    if words:
        rows = _rows_reached(np.concatenate([contour for contour, _ in words]))
        for bit, contours in enumerate(zip(*nests, strict=True), start=1):
            band = planes[bit // 8, rows]
            band |= _filled(band.shape, contours, 1 << (bit % 8), top=rows.start)
    planes &= _filled(shape, [_contour(footprint)], 0xFF)
    return planes


def shrink(contour: Contour, ratios: Sequence[float]) -> list[Contour]:
    """The kernel of a (points, 2) contour at each ratio. It shrinks less where it would vanish or fall apart."""
    area, perimeter = cv2.contourArea(contour), cv2.arcLength(contour, True)
    distances = [min(int(area * (1 - ratio**2) / (perimeter + 0.001) + 0.5), MAX_SHRINK_PIXELS) for ratio in ratios]
    offsetter = pyclipper.PyclipperOffset()
    offsetter.AddPath(contour.tolist(), pyclipper.JT_ROUND, pyclipper.ET_CLOSEDPOLYGON)
    known: dict[int, list] = {}  # most of a small word's kernels round to the same distance

    def kernel(distance: int) -> Contour:
        for less in range(distance, 0, -1):
            if less not in known:
                known[less] = offsetter.Execute(-less)
            if len(known[less]) == 1:
                return np.array(known[less][0], np.int32)
        return contour

    return [kernel(distance) for distance in distances]


def _contour(polygon: NDArray) -> Contour:
    return np.rint(polygon).clip(-_MAX_COORDINATE, _MAX_COORDINATE).astype(np.int32)


def _in_view(contour: Contour, shape: tuple[int, int]) -> bool:
    left, top, width, height = cv2.boundingRect(contour)
    return -width < left < shape[1] and -height < top < shape[0]


def _rows_reached(points: Contour) -> slice:
    _, top, _, height = cv2.boundingRect(points)
    return slice(max(top, 0), top + height)


def _filled(shape: tuple[int, ...], contours: Iterable[Contour], value: int, top: int = 0) -> NDArray[np.uint8]:
    canvas = np.zeros(shape, np.uint8)
    for contour in contours:  # one call for all would leave holes where they overlap
        cv2.fillPoly(canvas, [contour], value, offset=(0, -top))
    return canvas
