"""A training sample, stage by stage: scale the image, draw eight maps, then rotate and crop all nine."""

from collections.abc import Sequence

import cv2
import numpy as np
import pyclipper
from PIL import Image, ImageEnhance

SIZE, MAPS, MIN_SCALE = 736, 7, 0.4
_MEAN, _STD = np.array([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)], np.float32)


def read(path: str) -> np.ndarray:
    return cv2.cvtColor(cv2.imread(path), cv2.COLOR_BGR2RGB)


def normalise(image: np.ndarray) -> np.ndarray:
    """From uint8 (H, W, 3) to float32 (3, H, W)."""
    return (image.transpose(2, 0, 1).astype(np.float32, order="C") / 255 - _MEAN[:, None, None]) / _STD[:, None, None]


def make_sample(
    image: np.ndarray, polygons: Sequence[np.ndarray], ignored: Sequence[bool], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    size = image.shape[1::-1]
    stretch = np.sqrt(rng.uniform(0.9, 1.1))
    scales = rng.uniform(0.7, 1.3) * SIZE / min(size) * np.array([1 / stretch, stretch])
    image = cv2.resize(image, np.round(size * scales).astype(int).tolist())
    maps = draw_maps([np.rint(polygon * scales).astype(np.int32) for polygon in polygons], ignored, image.shape[:2])

    degrees = rng.uniform(-10, 10)
    image = rotate(image, degrees, cv2.INTER_LINEAR)
    maps = [rotate(one, degrees, cv2.INTER_NEAREST) for one in maps]
    corner = _choose_corner(maps[1], rng)
    image, training, text, *kernels = (crop(one, corner, SIZE) for one in (image, *maps))

    picture = ImageEnhance.Brightness(Image.fromarray(image)).enhance(1 + rng.uniform(-32, 32) / 255)
    picture = ImageEnhance.Color(picture).enhance(rng.uniform(0.5, 1.5))
    return {
        "image": normalise(np.asarray(picture)),
        "training": training.astype(np.float32),
        "text": text.astype(np.float32),
        "kernels": np.array(kernels, np.float32),
    }


def draw_maps(polygons: Sequence[np.ndarray], ignored: Sequence[bool], shape: tuple[int, ...]) -> list[np.ndarray]:
    """The training mask, the text, and the kernels from largest to smallest."""
    training, text = np.ones(shape, np.uint8), np.zeros(shape, np.uint8)
    kernels = [np.zeros(shape, np.uint8) for _ in range(MAPS - 1)]
    for polygon, ignore in zip(polygons, ignored, strict=True):
        cv2.fillPoly(text, [polygon], 1)
        if ignore:
            cv2.fillPoly(training, [polygon], 0)
        for level, kernel in enumerate(kernels, start=1):
            cv2.fillPoly(kernel, [_shrink(polygon, 1 - (1 - MIN_SCALE) * level / (MAPS - 1))], 1)
    return [training, text, *kernels]


def rotate(image: np.ndarray, degrees: float, interpolation: int) -> np.ndarray:
    height, width = image.shape[:2]
    matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, 1)
    return cv2.warpAffine(image, matrix, (width, height), flags=interpolation)


def crop(image: np.ndarray, corner: Sequence[int], size: int) -> np.ndarray:
    top, left = corner
    part = image[top : top + size, left : left + size]
    return cv2.copyMakeBorder(part, 0, size - part.shape[0], 0, size - part.shape[1], cv2.BORDER_CONSTANT)


def _shrink(polygon: np.ndarray, ratio: float) -> np.ndarray:
    distance = cv2.contourArea(polygon) * (1 - ratio**2) / (cv2.arcLength(polygon, True) + 0.001)
    offsetter = pyclipper.PyclipperOffset()
    offsetter.AddPath(polygon.tolist(), pyclipper.JT_ROUND, pyclipper.ET_CLOSEDPOLYGON)
    pieces = offsetter.Execute(-min(int(distance + 0.5), 20))
    return np.array(pieces[0], np.int32) if pieces else polygon


def _choose_corner(text: np.ndarray, rng: np.random.Generator) -> list[int]:
    slack = np.maximum(np.subtract(text.shape, SIZE), 0)
    low, high = np.zeros(2, int), slack
    if rng.random() < 5 / 8 and text.any():
        pixels = np.array(np.where(text > 0))
        low, high = ((end - SIZE).clip(0, slack) for end in (pixels.min(axis=1), pixels.max(axis=1)))
    return rng.integers(low, high, endpoint=True).tolist()
