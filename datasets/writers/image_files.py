"""Image files that any tool shows as we read them, under names that any tool and system can take."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

import cv2

from psenet.datasets import jpeg
from psenet.datasets.formats.labels import image_stem
from psenet.datasets.images import (
    decode_image,
    encode_png,
    looks_the_same_everywhere,
    read_encoded,
    read_header,
    require_whole,
)
from psenet.datasets.records import Entry
from psenet.datasets.result_files import distinct_names, fitted_name

#: What Windows forbids, what would break a line of labels or hide the file, and bytes that are not UTF-8.
_UNSAFE = re.compile(r'[\x00-\x1f\x7f-\x9f\u2028\u2029\ufeff\ufffd\\:*?"<>|]|(?<![^/])[.\s]|\s$')
#: As long as the most that a writer adds to a stem.
_ROOM = "gt_.txt"


class ImageFile(NamedTuple):
    data: bytes
    suffix: str
    width: int
    height: int
    #: How it differs from its source, if that matters to the user.
    change: str | None = None


def portable_stems(names: Sequence[str]) -> list[str]:
    """A distinct one for each record's name."""
    paths = [_UNSAFE.sub("_", os.fsencode(name).decode(errors="replace")) for name in names]
    return [fitted_name(stem, _ROOM).removesuffix(_ROOM) for stem in distinct_names(paths, _stem)]


def portable_image(entry: Entry, tools_turn: bool) -> ImageFile:
    """The source's own bytes where they will do. `tools_turn` says that the EXIF orientation will be applied."""
    if not isinstance(entry.image, os.PathLike | bytes):
        return ImageFile(encode_png(entry.image), ".png", *entry.header().size(False))
    if isinstance(entry.image, bytes):
        data, place = entry.image, entry.name
    else:
        data, place = read_encoded(entry.image), str(entry.image)
    header, is_jpeg = read_header(data, place), data.startswith(jpeg.START)
    size, plain = header.size(entry.upright), looks_the_same_everywhere(data)
    if plain and (header.orientation == 1 or (tools_turn if entry.upright else is_jpeg)):
        require_whole(data, place)
        if not is_jpeg:
            return ImageFile(data, ".png", *size)
        data += b"" if data.endswith(jpeg.END) else jpeg.END  # Pillow insists on one
        if header.orientation == 1 or entry.upright:
            return ImageFile(data, ".jpg", *size)
        change = "An EXIF orientation that the labels do not follow is removed"
        return ImageFile(jpeg.without_orientation(data), ".jpg", *size, change)
    pixels = decode_image(data, place, upright=entry.upright)
    if plain and is_jpeg:
        turned = cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, 95])[1]
        return ImageFile(turned.tobytes(), ".jpg", *size, "A JPEG is turned by its EXIF orientation and saved again")
    return ImageFile(encode_png(pixels), ".png", *size, "An image that tools may show differently becomes a plain PNG")


def _stem(path: str) -> str:
    """From `a.jpg.png`, a reader would take `gt_a.jpg.txt` for the labels of `a.jpg`."""
    stem = image_stem(path)
    return stem if image_stem(stem) == stem else stem.replace(".", "_")
