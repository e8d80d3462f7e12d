"""Makes polygons of the other shapes that tools draw. Angles are in radians, clockwise on screen."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from psenet.datasets.formats.labels import LabelError, box, shown, to_polygon
from psenet.datasets.limits import MAX_INSTANCES, MAX_PIXELS

Polygon = NDArray[np.float32]

_CIRCLE = np.exp(2j * np.pi * np.arange(16) / 16).view(float).reshape(-1, 2)
_STEPS = np.linspace(0, 1, 11)[:, None]
_CUBIC = (1, 3, 3, 1) * _STEPS ** np.arange(4) * (1 - _STEPS) ** np.arange(3, -1, -1)
#: A part of a mask with less than this share of the largest part's area is a slip of the brush.
_SPECK = 0.02
#: The cosine of 15 degrees. Nobody outlines a word with a sharper corner.
_SHARPEST = 0.966


def checked(points: ArrayLike) -> Polygon:
    return to_polygon(np.ravel(points).tolist())


def outline(points: Polygon) -> Polygon:
    """Two points are any two opposite corners of a box."""
    if len(points) == 2 and (points[0] != points[1]).all():
        return box(*points.min(axis=0), *points.max(axis=0))
    return points


def centred_box(x: float, y: float, width: float, height: float) -> Polygon:
    if width < 0 or height < 0:
        raise LabelError(f"expected a width and a height of 0 or more, found {width:g} and {height:g}")
    return box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)


def turned(points: Polygon, angle: float, pivot: ArrayLike | None = None) -> Polygon:
    """About `pivot`, or else the centre."""
    centre, cos, sin = points.mean(axis=0) if pivot is None else np.asarray(pivot), np.cos(angle), np.sin(angle)
    return checked((points - centre) @ np.array([(cos, sin), (-sin, cos)]) + centre)


def ellipse(centre: ArrayLike, radii: ArrayLike) -> Polygon:
    return checked(np.add(centre, np.multiply(radii, _CIRCLE)))


def between_curves(controls: Polygon) -> Polygon:
    """Along two cubic Bézier curves, the second of which leads back."""
    if len(controls) != 8:
        raise LabelError(f"expected 8 control points for two curves, found {len(controls)}")
    return checked(_CUBIC @ controls.reshape(2, 4, 2))


def mask_outlines(mask: NDArray[np.uint8], origin: ArrayLike) -> list[Polygon]:
    """One for each part of a (height, width) mask, through its outermost pixels. `origin` is its top left."""
    parts = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0][::-1]
    if not 0 < len(parts) <= MAX_INSTANCES:
        raise LabelError(f"expected a mask of 1 to {MAX_INSTANCES:,} parts, found {len(parts):,}")
    least = _SPECK * max(map(cv2.contourArea, parts))
    kept = (part for part in parts if cv2.contourArea(part) >= least)
    return [checked(cv2.approxPolyDP(part, 0.75, closed=True) + origin) for part in kept]


def run_outlines(runs: Sequence[int], width: int, height: int) -> list[Polygon]:
    """Of a mask given row by row as the lengths of its runs, the first of which is background."""
    if not (min(width, height) > 0 and width * height <= MAX_PIXELS):
        raise LabelError(f"expected a mask of 1 to {MAX_PIXELS:,} pixels, found {width}x{height}")
    if not all(isinstance(run, int) and run >= 0 for run in runs) or sum(runs) > width * height:
        raise LabelError(f"expected run lengths that fill {width}x{height} pixels, found {shown(runs)}")
    # Only the rows from the first to the last marked one are unpacked.
    top, lead = divmod(runs[0] if runs else 0, width)
    lengths = [lead, *runs[1 : len(runs) // 2 * 2]]
    lengths.append(-sum(lengths) % width + width)
    rows = np.repeat((np.arange(len(lengths)) % 2).astype(np.uint8), lengths)
    rows[len(rows) - lengths[-1] :] = 0
    mask = cv2.copyMakeBorder(rows.reshape(-1, width), 0, 0, 0, 1, cv2.BORDER_CONSTANT)
    # Grown by a pixel to the right and down, its outermost pixels lie on the edges of the marked ones.
    return mask_outlines(cv2.dilate(mask, np.ones((2, 2), np.uint8)), (0, top))


def could_outline_a_word(points: Polygon) -> bool:
    """A number that is taken for a coordinate nearly always adds a spike, or makes the outline cross itself."""
    import shapely  # prediction imports the formats, and may be installed without it

    sides = (np.roll(points, -1, axis=0) - points).astype(float)
    if len(sides := sides[sides.any(axis=1)]) < 3:
        return False
    sides /= np.linalg.norm(sides, axis=1, keepdims=True)
    has_spike = (sides * np.roll(sides, 1, axis=0)).sum(axis=1).min() < -_SHARPEST
    return not has_spike and bool(shapely.is_simple(shapely.linearrings(points)))
