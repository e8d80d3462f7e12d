"""Paddle's ways of resizing an axis, each as a float32 (target, source) matrix. Like Paddle, they place in float32."""

import numpy as np


def nearest(source: int, target: int) -> np.ndarray:
    return np.eye(source, dtype=np.float32)[np.minimum(_places(source / target, target).astype(np.intp), source - 1)]


def corner_to_corner(source: int, target: int) -> np.ndarray:
    """Bilinear, with `align_corners`."""
    return _between(_places((source - 1) / max(1, target - 1), target), source)


def from_the_corner(source: int, target: int) -> np.ndarray:
    """Bilinear, with `align_mode=1`."""
    return _between(_places(source / target, target), source)


def averages(source: int, target: int) -> np.ndarray:
    """Adaptive pooling."""
    matrix = np.zeros((target, source), np.float32)
    for number, row in enumerate(matrix):
        start = number * source // target
        end = -(-(number + 1) * source // target)
        row[start:end] = 1 / (end - start)
    return matrix


def _places(step: float, count: int) -> np.ndarray:
    return np.float32(step) * np.arange(count, dtype=np.float32)


def _between(places: np.ndarray, source: int) -> np.ndarray:
    distances = np.abs(np.minimum(places, source - 1)[:, np.newaxis] - np.arange(source, dtype=np.float32))
    return np.maximum(0, 1 - distances).astype(np.float32)
