"""The arithmetic of bilinear resizing with `align_corners=False`, which is also OpenCV's `INTER_LINEAR`."""

import cv2
import numpy as np

#: Interpolating one chosen pixel costs about as much as OpenCV takes to resize this many.
_COST_OF_A_SAMPLE = 16


def taps(source: int, target: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each of `target` pixels: the source pixel before it, the one after it, and the latter's weight."""
    position = np.clip((np.arange(target) + 0.5) * source / target - 0.5, 0, source - 1)
    before = position.astype(np.intp)
    return before, np.minimum(before + 1, source - 1), (position - before).astype(np.float32)


def matrix(source: int, target: int) -> np.ndarray:
    """The float32 (target, source) matrix that resizes one axis."""
    before, after, weight = taps(source, target)
    weights = np.zeros((target, source), np.float32)
    weights[np.arange(target), before] = 1 - weight
    weights[np.arange(target), after] += weight
    return weights


def sample(maps: np.ndarray, size: tuple[int, int], ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
    """The values (C, n) that `maps` (C, h, w) would have at n pixels, were they resized to `size` (H, W)."""
    count, height, width = maps.shape
    if count and len(ys) * _COST_OF_A_SAMPLE > size[0] * size[1]:
        pixels = ys.astype(np.intp) * size[1] + xs
        return np.stack([cv2.resize(one, size[::-1]).take(pixels) for one in maps])

    top, bottom, down = (column[ys] for column in taps(height, size[0]))
    left, right, across = (column[xs] for column in taps(width, size[1]))
    flat = maps.reshape(count, height * width)

    def along(row: np.ndarray) -> np.ndarray:
        start = row * width
        return flat.take(start + left, axis=1) * (1 - across) + flat.take(start + right, axis=1) * across

    return along(top) * (1 - down) + along(bottom) * down
