"""A page with the words that were found on it."""

from dataclasses import dataclass, field

import cv2
import numpy as np

from psenet.launcher.inference.documents import Picture
from psenet.launcher.inference.predictor import Predictor
from psenet.models.postprocess import Detection


@dataclass(frozen=True, eq=False)
class Page:
    """One page of a document, or a plain image."""

    #: From 1.
    number: int
    #: In the pixels of `image`, by row and then from left to right.
    words: list[Detection] = field(repr=False)
    _picture: Picture = field(repr=False)

    @property
    def image(self) -> np.ndarray:
        """Uint8 (height, width, 3) RGB."""
        return self._picture.image

    @property
    def width(self) -> int:
        return self.image.shape[1]

    @property
    def height(self) -> int:
        return self.image.shape[0]

    @property
    def dpi(self) -> float | None:
        """What a PDF's page was drawn at, so that a pixel is 72 / dpi points. None for other files."""
        return self._picture.dpi


def read_page(predictor: Predictor, number: int, picture: Picture) -> Page:
    return to_page(number, picture, predictor(with_square_pixels(picture)))


def with_square_pixels(picture: Picture) -> np.ndarray:
    """What the network is shown, since it knows no letters that are squashed as in a fax."""
    if picture.pixel_aspect == 1:
        return picture.image
    height, width = picture.image.shape[:2]
    return cv2.resize(picture.image, (width, max(1, round(height * picture.pixel_aspect))))


def to_page(number: int, picture: Picture, found: list[Detection]) -> Page:
    """`found` lies in `with_square_pixels(picture)`."""
    if picture.pixel_aspect != 1:
        scale = np.array([1, picture.pixel_aspect], np.float32)
        last = np.array(picture.image.shape[1::-1], np.float32) - 1
        found = [Detection(np.rint((word.polygon + 0.5) / scale - 0.5).clip(0, last), word.score) for word in found]
    return Page(number, found, picture)
