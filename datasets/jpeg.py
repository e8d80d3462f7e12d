"""Decodes JPEG files in silence, and tells one that is slightly off from one that is cut short.

Cameras and editors leave stray bytes, odd scan headers and no end marker. libjpeg reads all of these with a warning,
which OpenCV lets through to standard error and Pillow does not. So Pillow decodes here, to the same pixels.
"""

import re
import threading
from collections.abc import Iterator

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

START, END = b"\xff\xd8\xff", b"\xff\xd9"

_SCAN, _EXIF_OR_XMP = 0xDA, 0xE1
#: Those that a length follows, and the end marker.
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
#: Stands for more of a scan, whichever restart marker is due.
_FILLER = b"".join(bytes(range(37, 250, 3)) + bytes([0xFF, restart]) for restart in range(0xD0, 0xD8)) + bytes(64)
#: The side of the last block, and of the pixels that its colour is smoothed into.
_LAST_BLOCK = 18
_SCRATCH_BYTES = 2**25
_thread = threading.local()


class CutShortError(ValueError):
    """The file ends before the picture does."""


def decode(data: bytes, opened: Image.Image) -> NDArray[np.uint8]:
    """(height, width, 3) RGB as stored. `opened` has read the header of `data`. Raises `ValueError`."""
    body = data.rstrip(b"\0")  # a download that broke off may have left zeros
    try:
        pixels = _pixels(body, opened)
    except ValueError:  # perhaps only the end marker is missing
        if opened.info.get("progressive") and not _has_every_scan(body, len(opened.getbands())):
            raise CutShortError from None
        pixels = _pixels(body + END, opened)
    else:
        # Where the data ends early but with an end marker, libjpeg fills the rest with grey.
        if not set(pixels[-1, -1].tolist()) <= ({64, 65} if opened.mode == "CMYK" else {128}):
            return pixels
        body = body[: next((start for marker, start, _ in _segments(body) if marker == END[1]), None)]
    # If more data would change the picture, some is missing.
    changed = _pixels(body.rstrip(b"\xff") + _FILLER + END, opened) != pixels
    changed[-_LAST_BLOCK:, -_LAST_BLOCK:] = False
    if changed.any():
        raise CutShortError
    return pixels


def without_orientation(data: bytes) -> bytes:
    """The same pixels with no EXIF or XMP, either of which may tell a program to turn them."""
    for marker, start, end in reversed(list(_segments(data))):
        if marker == _EXIF_OR_XMP:
            data = data[:start] + data[end:]
    return data


def _pixels(data: bytes, opened: Image.Image) -> NDArray[np.uint8]:
    """Decodes straight into an array. `np.array(opened)` would take twice as long."""
    mode = "RGBX" if opened.mode == "RGB" else opened.mode
    samples = _scratch(opened.height * opened.width * len(mode)).reshape(opened.height, opened.width, -1)
    view = Image.frombuffer(mode, opened.size, samples, "raw", mode, 0, 1)
    view.readonly = False  # or Pillow may write to a copy
    view.frombytes(data, "jpeg", opened.mode, "")
    if mode == "CMYK":  # inverted, as Adobe's programs store it
        inks, black = np.split(samples.astype(np.uint16), [3], axis=2)
        return (black - ((255 - inks) * black >> 8)).astype(np.uint8)
    return cv2.cvtColor(samples, cv2.COLOR_GRAY2RGB if mode == "L" else cv2.COLOR_RGBA2RGB)


def _scratch(size: int) -> NDArray[np.uint8]:
    """Each thread keeps its memory, since the page faults of fresh memory cost half as much as decoding."""
    if size > _SCRATCH_BYTES:
        return np.empty(size, np.uint8)
    if not hasattr(_thread, "scratch"):
        _thread.scratch = np.empty(_SCRATCH_BYTES, np.uint8)  # a page takes no memory until it is used
    return _thread.scratch[:size]


def _has_every_scan(data: bytes, components: int) -> bool:
    """Whether the scans of a progressive file get to the last bit of all 64 coefficients of each component."""
    scans = (data[start + 4 : end] for marker, start, end in _segments(data) if marker == _SCAN and end < len(data))
    finished = sum(scan[0] * (scan[-2] - scan[-3] + 1) for scan in scans if len(scan) > 3 and not scan[-1] & 15)
    return finished >= 64 * components


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each marker up to the end marker, with where its segment starts and ends. A scan's data lies between them."""
    end = 2
    while found := _MARKER.search(data, end):
        start, end = found.span()
        if found[0] == END:
            yield END[1], start, end
            return
        end += int.from_bytes(data[end : end + 2], "big")
        yield found[0][1], start, end
