"""The band that a word's polygon runs along, straight or curved, and its pixels laid out upright."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from psenet.detection.inference.reading_order import levelling, nearest_upright

#: Below this ratio of its sides, a shape says nothing of the way in which its text runs.
_ELONGATED = 1.5
#: A polygon that fills this share of its rectangle is straight.
_FILLED = 0.8
#: One that fills less is no lone letter, whose outline may be as round as an ellipse.
_BENT = 0.7
#: For the degree of a curve: the share of the best area so far that it must stay under to be taken.
_CURVES = {2: 0.93, 3: 0.93, 5: 0.9}
_OUTLINE_POINTS = 48
_CURVE_POINTS = 64
#: OpenCV's `remap` takes sides of up to 32,766 pixels.
_PIECE = 8192


@dataclass(frozen=True, eq=False)
class Strip:
    #: Float64 (n, 2): the centre line, in reading direction.
    centre: np.ndarray
    #: Across the centre line, in pixels.
    height: float

    @property
    def length(self) -> float:
        return float(_distances(self.centre)[-1])

    def edges(self, points: int) -> tuple[np.ndarray, np.ndarray]:
        """The top and the bottom, each (points, 2) in reading direction."""
        centre, down = _follow(self.centre, np.linspace(0, self.length, points))
        return centre - down * self.height / 2, centre + down * self.height / 2


def fit_strip(polygon: np.ndarray, slant: float = 0.0, text_height: float = 0.0) -> Strip:
    """The tightest strip around (n, 2) points, which may start anywhere and go either way round.

    Text is taken to run from left to right, or downwards if it is vertical. The page's `slant`, in radians, and its
    usual `text_height` settle what a shape cannot: which way a lone letter stands.
    """
    points = np.asarray(polygon, np.float64)
    best = straight_strip(points, _direction(points, slant, text_height))
    if len(points) > 4 and cv2.contourArea(points.astype(np.float32)) < _FILLED * best.length * best.height:
        outline = _resample(np.vstack([points, points[:1]]), 4 * _OUTLINE_POINTS + 1)[:-1]
        middle = _middle(outline[::4])
        for degree, share in _CURVES.items():
            strip = _around(_smooth(middle, degree), outline)
            if strip and strip.length * strip.height < share * best.length * best.height:
                best = strip
    return best


def stand_strip(polygon: np.ndarray, up: np.ndarray, slant: float = 0.0) -> Strip:
    """As `fit_strip`, for text whose letters' tops point about along `up`. A column stays standing."""
    points = np.asarray(polygon, np.float64)
    _, sides, degrees = cv2.minAreaRect(points.astype(np.float32))
    angle = nearest_upright(math.radians(degrees) if max(sides) >= _ELONGATED * min(sides) else slant, up)
    level = points @ levelling(angle)
    width, height = np.ptp(level, axis=0)
    strip = fit_strip(level) if width > height else straight_strip(level, 0)
    return Strip(strip.centre @ levelling(angle).T, strip.height)


def straight_strip(points: np.ndarray, angle: float) -> Strip:
    axes = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    level = points @ axes.T
    (left, top), (right, bottom) = level.min(axis=0), level.max(axis=0)
    middle = (top + bottom) / 2
    return Strip(np.array([[left, middle], [max(right, left + 1e-3), middle]]) @ axes, float(bottom - top))


def unroll(image: np.ndarray, strip: Strip, margin: float, pixel_aspect: float = 1.0) -> np.ndarray:
    """The strip's pixels at their own scale, with `margin` times its height to spare on each side.

    The strip lies in the image as it would be with square pixels. Beyond the image, its border is repeated.
    """
    spare = round(margin * strip.height)
    along = np.arange(-spare, round(strip.length) + spare + 1)
    across = np.arange(-spare, round(strip.height) + spare + 1) - strip.height / 2
    pieces = []
    for piece in np.array_split(along, math.ceil(len(along) / _PIECE)):
        centre, down = _follow(strip.centre, piece)
        places = (centre + across[:, None, None] * down + 0.5) / (1, pixel_aspect) - 0.5
        places = places.clip(0, np.array(image.shape[1::-1]) - 1).astype(np.float32)
        left, top = np.maximum(places.min(axis=(0, 1)).astype(int) - 1, 0)
        right, bottom = places.max(axis=(0, 1)).astype(int) + 3
        places -= np.array([left, top], np.float32)
        near = image[top:bottom, left:right]
        pieces.append(cv2.remap(near, places, None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE))
    return np.hstack(pieces)


def _direction(points: np.ndarray, slant: float, text_height: float) -> float:
    """The angle at which the text runs if it is straight."""
    _, (width, height), degrees = cv2.minAreaRect(points.astype(np.float32))
    length, thickness = max(width, height), min(width, height)
    if length < _ELONGATED * thickness:
        return slant
    degrees = (degrees + (90 if height > width else 0) + 75) % 180 - 75  # 105 is downwards, and leans a little
    short = length < 2 * thickness or length < 2.5 * text_height
    if abs(degrees) > 60 and short and cv2.contourArea(points.astype(np.float32)) >= _BENT * length * thickness:
        return slant  # such as "1" or "I"
    return math.radians(degrees)


def _middle(outline: np.ndarray) -> np.ndarray:
    """Points along the middle of a closed outline of evenly spaced points, short of its two ends.

    The outline is cut into two sides in every way, and the cut wins whose sides run closest together.
    """
    size, steps = len(outline), np.linspace(0.1, 0.9, 17)
    first = np.arange(size)[:, None, None]
    span = np.arange(size // 4, size // 2 + 1)[None, :, None]
    ring = outline @ (1, 1j)
    one, other = (
        np.interp(places, np.arange(size), ring, period=size).reshape(-1, len(steps))
        for places in (first + span * steps, first - (size - span) * steps)
    )
    best = (np.abs(one - other) ** 2).mean(axis=1).argmin()
    middle = (one[best] + other[best]) / 2
    if middle[0].real > middle[-1].real:
        middle = middle[::-1]
    return np.stack([middle.real, middle.imag], axis=1)


def _smooth(middle: np.ndarray, degree: int) -> np.ndarray:
    """A polynomial curve through the points. It goes on a little past them, as far as such a curve can be trusted."""
    fitted = np.polynomial.polynomial.polyfit(np.linspace(-1, 1, len(middle)), middle, degree)
    reach = 1.15 if degree < 5 else 1.05
    return np.polynomial.polynomial.polyval(np.linspace(-reach, reach, _CURVE_POINTS), fitted).T


def _around(curve: np.ndarray, outline: np.ndarray) -> Strip | None:
    """The strip parallel to `curve` that just holds the outline. None if it bends too sharply to be text."""
    distances = _distances(curve)
    if not np.all(np.diff(distances) > 0):
        return None
    _, down = _follow(curve, distances)
    nearest = np.linalg.norm(outline[:, None] - curve, axis=2).argmin(axis=1)
    offsets, normals = outline - curve[nearest], down[nearest]
    across = (offsets * normals).sum(axis=1)
    along = distances[nearest] + offsets[:, 0] * normals[:, 1] - offsets[:, 1] * normals[:, 0]
    centre, down = _follow(curve, np.linspace(along.min(), along.max(), _CURVE_POINTS))
    strip = Strip(centre + down * (across.min() + across.max()) / 2, float(np.ptp(across)))
    bend = np.linalg.norm(np.diff(down, axis=0), axis=1).max() * (_CURVE_POINTS - 1) / max(np.ptp(along), 1e-6)
    return strip if bend * strip.height < 2 and strip.length > _ELONGATED * strip.height else None


def _distances(line: np.ndarray) -> np.ndarray:
    return np.append(0, np.linalg.norm(np.diff(line, axis=0), axis=1).cumsum())


def _resample(line: np.ndarray, points: int) -> np.ndarray:
    distances = _distances(line)
    return _at(np.linspace(0, distances[-1], points), distances, line)


def _at(wanted: np.ndarray, distances: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.stack([np.interp(wanted, distances, column) for column in values.T], axis=1)


def _follow(line: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The points at these distances along a line, which goes straight on at its ends, and their downward normals."""
    distances = _distances(line)
    forward = _at(wanted, distances, np.gradient(line, axis=0))
    forward /= np.linalg.norm(forward, axis=1, keepdims=True).clip(min=1e-12)
    beyond = wanted - wanted.clip(0, distances[-1])
    return _at(wanted, distances, line) + beyond[:, None] * forward, forward[:, ::-1] * (-1, 1)
