"""Colours that text is legible in, and pictures to put it on."""

from random import Random

import cv2
import numpy as np
from numpy.typing import NDArray

from psenet.datasets.generated import noise

Colour = tuple[int, ...]


def tone(rng: Random, light: bool) -> Colour:
    """An RGB colour. Every light one is brighter by at least 60 levels than every dark one."""
    grey = rng.triangular(165, 255, 255) if light else rng.triangular(0, 105, 10)
    vividness: float = rng.choice((0, 15, 60, 140))
    while True:
        red, blue = (grey + rng.uniform(-vividness, vividness) for _ in range(2))
        colour = red, (grey - 0.299 * red - 0.114 * blue) / 0.587, blue
        if min(colour) >= -0.5 and max(colour) < 255.5:
            return tuple(map(round, colour))
        vividness *= 0.9


def clutter(rng: Random, width: int, height: int) -> NDArray[np.uint8]:
    """Stands in for a photograph: patches of colour, edges, grilles and texture."""
    blots = np.array([[tone(rng, rng.random() < 0.5) for _ in range(3)] for _ in range(3)], np.uint8)
    image = cv2.resize(blots, (width, height))
    for _ in range(rng.randint(4, 16)):
        colour, kind = tone(rng, rng.random() < 0.5), rng.random()
        x, y, size = rng.randrange(width), rng.randrange(height), rng.randint(4, 90)
        if kind < 0.35:
            corners = [(x + rng.randint(-size, size), y + rng.randint(-size, size)) for _ in range(4)]
            cv2.fillPoly(image, [np.array(corners, np.int32)], colour)
        elif kind < 0.55:
            cv2.circle(image, (x, y), size // 2, colour, rng.choice((-1, 1, 3)))
        elif kind < 0.75:
            cv2.line(image, (x, y), (rng.randrange(width), rng.randrange(height)), colour, rng.randint(1, 5))
        else:
            step, tall = rng.randint(4, 18), rng.randint(4, 40)
            for left in range(x, x + step * rng.randint(3, 10), step):
                cv2.rectangle(image, (left, y), (left + step // 2, y + tall), colour, -1 if kind < 0.9 else 1)
    return noise.disturb(rng, image, rng.choice((2, 4, 16)), rng.uniform(2, 22))


def blend(ground: NDArray[np.uint8], ink: NDArray[np.uint8], coverage: NDArray[np.uint8]) -> NDArray[np.uint8]:
    alpha = cv2.merge([coverage] * 3)
    return cv2.add(cv2.multiply(ground, ~alpha, scale=1 / 255), cv2.multiply(ink, alpha, scale=1 / 255))


def paint(area: NDArray[np.uint8], colour: Colour) -> None:
    """Many times as fast as assigning the colour to each pixel."""
    area[:1] = colour
    area[1:] = area[:1]
