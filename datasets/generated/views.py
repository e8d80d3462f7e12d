"""How a flat thing lies before a camera. Points are x, y, and a view is a (3, 3) homography."""

from random import Random

import numpy as np
from numpy.typing import NDArray

Points = NDArray[np.float64]


def perspective(
    rng: Random, width: int, height: int, centre: tuple[float, float], degrees: float, tilt: float
) -> NDArray[np.float64]:
    """A view that moves a rectangle's middle to `centre`, turns it, and shortens its far sides by up to `tilt`."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    depth = (rng.uniform(-2, 2) * tilt / max(width, height) for _ in range(2))
    centred = np.array([(1, 0, -width / 2), (0, 1, -height / 2), (0, 0, 1)])
    tilted = np.array([(1 - 2 * tilt * rng.random(), rng.uniform(-2, 2) * tilt, 0), (0, 1, 0), (*depth, 1)])
    return np.array([(cos, -sin, centre[0]), (sin, cos, centre[1]), (0, 0, 1)]) @ tilted @ centred


def project(points: Points, view: NDArray[np.float64]) -> Points:
    projected = points @ view[:, :2].T + view[:, 2]
    return projected[..., :2] / projected[..., 2:]


def rectangle(left: float, top: float, right: float, bottom: float) -> Points:
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)], np.float64)
