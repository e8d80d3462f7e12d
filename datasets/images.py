"""Decodes image files, whatever their depth and channels, to 8-bit RGB."""

import io
import struct
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from psenet.datasets.limits import MAX_PIXELS
from psenet.errors import DataError

IMAGE_SUFFIXES = frozenset({".bmp", ".jfif", ".jpeg", ".jpg", ".mpo", ".png", ".tif", ".tiff", ".webp"})

_JPEG_START = b"\xff\xd8\xff"
#: From OpenCV 4.11 on. It saves a pass over the pixels.
_DECODES_TO_RGB = hasattr(cv2, "IMREAD_COLOR_RGB")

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


class Header(NamedTuple):
    """The size of the stored pixels, and the EXIF orientation, which is 1 for a picture that is stored upright."""

    width: int
    height: int
    orientation: int

    def size(self, upright: bool) -> tuple[int, int]:
        return (self.height, self.width) if upright and self.orientation > 4 else (self.width, self.height)


def read_header(image: Path | bytes, name: str) -> Header:
    """Decodes no pixel, and refuses an image that has too many."""
    try:
        with io.BytesIO(image) if isinstance(image, bytes) else image.open("rb") as stream:
            opened = _identify(stream)
            if opened.width * opened.height <= MAX_PIXELS:
                return Header(*opened.size, _orientation(opened))
            found = f"{opened.width}x{opened.height} pixels"
    except Image.DecompressionBombError:
        found = "too many pixels"
    except Exception as error:  # Pillow's readers raise what they like on a damaged header
        raise _undecodable(name) from error
    raise DataError(f"{name}: the image has {found}, and the limit is {MAX_PIXELS:,}. Scale it down, or cut it up.")


def read_encoded(path: str | Path) -> bytes:
    try:
        return Path(path).read_bytes()  # cv2.imread cannot open non-ASCII paths on Windows
    except OSError as error:
        raise DataError(f"{path}: cannot read the image ({error.strerror}). Check the file.") from error
    except ValueError as error:
        raise DataError(f"{str(path)!r}: no file can have this name ({error}). Check the path.") from error


def read_image(path: str | Path, *, upright: bool = False) -> NDArray[np.uint8]:
    """Reads a file as `decode_image` does."""
    return decode_image(read_encoded(path), str(path), upright=upright)


def decode_image(data: bytes, name: str, *, upright: bool = False) -> NDArray[np.uint8]:
    """Returns (height, width, 3) RGB. `name` is for messages.

    The pixels come as they are stored, which is how the academic sets are labelled. `upright` applies the
    EXIF orientation, as a viewer does.
    """
    header = read_header(data, name)
    as_rgb = _DECODES_TO_RGB and data.startswith(_JPEG_START)  # other formats may have alpha, or 16 bits
    flags = cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION if as_rgb else cv2.IMREAD_UNCHANGED
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    except cv2.error:
        pixels = None
    if pixels is None or pixels.dtype not in (np.uint8, np.uint16):
        raise _undecodable(name)
    image = pixels if as_rgb else _to_rgb(pixels)
    if not upright or header.orientation == 1:
        return image
    mirror, turns = _ORIENTATIONS[header.orientation]
    return np.ascontiguousarray(np.rot90(image[:, ::-1] if mirror else image, turns))


def encode_png(image: NDArray[np.uint8]) -> bytes:
    return cv2.imencode(".png", cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes()


def _identify(stream: IO[bytes]) -> Image.Image:
    """`Image.open` without its warning below MAX_PIXELS, which only a change to the whole process could silence."""
    Image.init()
    start = stream.read(16)
    for reader, accepts in list(Image.OPEN.values()):
        with suppress(SyntaxError, IndexError, TypeError, struct.error):  # how a reader says that it is another's
            if accepts and accepts(start):
                stream.seek(0)
                return reader(stream, "")
    raise UnidentifiedImageError


def _undecodable(name: str) -> DataError:
    return DataError(
        f"{name}: cannot decode it as an 8-bit or 16-bit image. "
        "Replace it with a complete JPEG, PNG, BMP, TIFF or WebP file."
    )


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


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # its decoder always turns it
        return 1
    try:
        # The base class's method, since PNG's own decodes the whole picture.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # damaged EXIF, which viewers pass over too
        return 1
    return int(orientation) if orientation in _ORIENTATIONS else 1
