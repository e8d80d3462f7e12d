"""What copiers, scanners and cameras do to a page."""

from random import Random

import cv2
import numpy as np
from numpy.typing import NDArray

from psenet.datasets.generated import noise
from psenet.datasets.generated.sheet import ZOOM, Sheet

Pixels = NDArray[np.uint8]


def skew(sheet: Sheet, degrees: float) -> NDArray[np.float64]:
    """Turns the ink, with the steps that a scanner leaves in a rule. Returns the words' corners, turned with it."""
    middle = np.array([sheet.width, sheet.height]) / 2
    fine = cv2.getRotationMatrix2D((middle * ZOOM - 0.5).tolist(), degrees, 1)
    sheet.ink = cv2.warpAffine(sheet.ink, fine, sheet.ink.shape[::-1], flags=cv2.INTER_NEAREST)
    return (sheet.corners() - (middle - 0.5)) @ fine[:, :2].T + (middle - 0.5)


def photocopy(sheet: Sheet, height: float) -> None:
    """Makes the ink black or white, with strokes that break or bleed. Small type, by its `height`, is spared more."""
    rng, ink = sheet.rng, sheet.ink
    harshness = rng.random() * min(height / 8, 1.2)
    if rng.random() < 0.15 and height > 6.5:  # a fax has half as many rows
        ink = np.repeat(cv2.addWeighted(ink[::2], 0.5, ink[1::2], 0.5, 0), 2, axis=0)
    ink = cv2.GaussianBlur(ink, (3, 3), 0)
    threshold = 105 + harshness * rng.uniform(-60, 35)
    ink = noise.disturb(rng, ink, 2, min(8 + 30 * harshness, threshold / 3.8))
    if threshold > 80:
        ink = noise.disturb(rng, ink, rng.choice((16, 64)), 10 * harshness)
    sheet.ink = cv2.threshold(ink, threshold, 255, cv2.THRESH_BINARY)[1]


def thermal(sheet: Sheet, height: float) -> None:
    """A till prints in coarse dots, and its print fades in patches."""
    rng, size = sheet.rng, sheet.ink.shape[::-1]
    dot = height * ZOOM / rng.uniform(8, 16)
    if dot > 1.3 and rng.random() < 0.5:
        dots = cv2.resize(sheet.ink, None, fx=1 / dot, fy=1 / dot, interpolation=cv2.INTER_AREA)
        dots = cv2.threshold(dots, rng.uniform(70, 125), 255, cv2.THRESH_BINARY)[1]
        sheet.ink = cv2.resize(dots, size, interpolation=cv2.INTER_NEAREST_EXACT)
    if height > 9 and rng.random() < 0.25:  # pins leave gaps between their rows
        sheet.ink[:: rng.choice((3, 4))] //= 4
    if rng.random() < 0.5:
        strength = cv2.convertScaleAbs(noise.field(rng, sheet.ink.shape, rng.choice((4, 64))), beta=rng.uniform(10, 90))
        sheet.ink = cv2.multiply(sheet.ink, strength, scale=1 / 255)


def show_through(rng: Random, coverage: Pixels) -> Pixels:
    """The print on the back of thin paper, which is no text to be found."""
    back = cv2.GaussianBlur(np.roll(coverage[:, ::-1], rng.randrange(len(coverage)), axis=0), (5, 5), 1.2)
    return cv2.addWeighted(coverage, 1, back, rng.uniform(0.04, 0.14), 0)


def overprint(rng: Random, image: Pixels, coverage: Pixels) -> Pixels:
    """Adds a second ink, mostly red, through which the first can be read."""
    ink = rng.choice(((235, 70, 70), (235, 70, 70), (240, 130, 140), (90, 100, 220)))
    return cv2.multiply(image, colourise(coverage, (255, 255, 255), ink), scale=1 / 255)


def streaks(sheet: Sheet) -> None:
    """The lines that a dirty or a dead sensor leaves."""
    rng = sheet.rng
    ink = sheet.ink if rng.random() < 0.4 else sheet.ink.T
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(ink))
        lines = ink[start : start + rng.randint(1, 2)]
        lines[noise.field(rng, lines.shape, 16) > rng.uniform(60, 150)] = rng.choice((0, 255))


def colourise(coverage: Pixels, paper: tuple[float, ...], ink: tuple[float, ...]) -> Pixels:
    """(height, width, 3) RGB."""
    spans = zip(paper, ink, strict=True)
    return cv2.merge([cv2.convertScaleAbs(coverage, alpha=(dark - light) / 255, beta=light) for light, dark in spans])


def uneven_light(rng: Random, image: Pixels) -> Pixels:
    """A slow change of brightness, and sometimes the edge of a shadow."""
    darkest = rng.uniform(140, 240)
    light = np.array([[rng.uniform(darkest, 255) for _ in range(3)] for _ in range(3)], np.uint8)
    light = cv2.resize(light, (40, 40), interpolation=cv2.INTER_CUBIC)
    if rng.random() < 0.3:
        shadow = np.array([(rng.randint(-30, 70), rng.randint(-30, 70)) for _ in range(3)], np.int32)
        cv2.fillPoly(light, [shadow], round(darkest * 0.85))
    return cv2.multiply(image, cv2.merge([cv2.resize(light, image.shape[1::-1])] * 3), scale=1 / 255)


def soften(rng: Random, image: Pixels, height: float) -> Pixels:
    """Blurs as far as type of that `height` stays legible."""
    return cv2.GaussianBlur(image, (5, 5), rng.uniform(0.3, min(0.1 * height, 1.6)))


def compress(rng: Random, image: Pixels) -> Pixels:
    _, data = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, rng.randint(25, 85)])
    return np.asarray(cv2.imdecode(data, cv2.IMREAD_UNCHANGED))
