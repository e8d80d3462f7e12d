"""Decodes image files, whatever their depth and channels, to 8-bit RGB."""

import io
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from psenet.errors import DataError

IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp"})

#: For each EXIF orientation: whether to mirror first, and how many quarter turns to make anticlockwise.
_ORIENTATIONS = {
    2: (True, 0),
    3: (False, 2),
    4: (True, 2),
    5: (True, 1),
    6: (False, 3),
    7: (True, 3),
    8: (False, 1),
}


def read_image(path: str | Path, *, upright: bool = False) -> NDArray[np.uint8]:
    """Reads a file as `decode_image` does."""
    try:
        data = Path(path).read_bytes()  # cv2.imread cannot open non-ASCII paths on Windows
    except OSError as error:
        raise DataError(f"{path}: cannot read the image ({error.strerror}). Check the file.") from error
    return decode_image(data, str(path), upright=upright)


def decode_image(data: bytes, name: str, *, upright: bool = False) -> NDArray[np.uint8]:
    """Returns (height, width, 3) RGB. `name` is for messages.

    The pixels come as they are stored, which is how the academic sets are labelled. `upright` applies the
    EXIF orientation, as a viewer does.
    """
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error:  # no bytes, or more pixels than OpenCV allows
        pixels = None
    if pixels is None or pixels.dtype not in (np.uint8, np.uint16):
        raise DataError(
            f"{name}: cannot decode these {len(data):,} bytes as an 8-bit or 16-bit image. "
            "Replace it with a complete JPEG, PNG, BMP, TIFF or WebP file."
        )
    image = _to_rgb(pixels)
    return _turn_upright(image, data) if upright else image


def _to_rgb(pixels: NDArray) -> NDArray[np.uint8]:
    if pixels.dtype == np.uint16:
        pixels = (pixels >> 8).astype(np.uint8)
    if pixels.ndim == 2:
        return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    if pixels.shape[2] == 4:
        # Transparent pixels are usually stored as black, which would swallow black text. Lay them on white.
        alpha = cv2.cvtColor(pixels[..., 3], cv2.COLOR_GRAY2RGB)
        return ~cv2.multiply(~cv2.cvtColor(pixels, cv2.COLOR_BGRA2RGB), alpha, scale=1 / 255)
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels)


def _turn_upright(image: NDArray[np.uint8], data: bytes) -> NDArray[np.uint8]:
    try:
        orientation = Image.open(io.BytesIO(data)).getexif().get(ExifTags.Base.Orientation, 1)
    except (OSError, SyntaxError):  # Pillow's errors for a damaged header, which viewers pass over too
        return image
    mirror, turns = _ORIENTATIONS.get(orientation, (False, 0))
    return np.ascontiguousarray(np.rot90(image[:, ::-1] if mirror else image, turns))
