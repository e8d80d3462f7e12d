"""Runs the network on an image of any size in bounded memory.

A large image goes through in overlapping tiles, and each tile gives the logits of its middle. The logits are
joined before any word is looked for, so a seam can neither cut a word nor find it twice, however long it is.
Tiles start on the grid of the coarsest features, so a pixel's logits differ from those of one big pass only
by what lies beyond the margin.
"""

import math
from collections.abc import Callable
from itertools import pairwise, product
from typing import NamedTuple

import cv2
import numpy as np

from psenet.models.preprocess import to_input

#: Maps normalised float32 (1, 3, H, W) to logits (1, maps, H / STRIDE, W / STRIDE). H and W are multiples of GRID.
Network = Callable[[np.ndarray], np.ndarray]
STRIDE, GRID = 4, 32

#: One pass takes up to the square of this many pixels, in any shape.
_TILE = 1280
#: The context that a tile has on each side of the part that is kept.
_MARGIN = 128


class _Span(NamedTuple):
    """Along one axis, in pixels: what a tile shows the network, and the part of that which is kept."""

    seen: slice
    kept: slice


def compute_logits(network: Network, image: np.ndarray) -> np.ndarray:
    """Float32 (maps, H / STRIDE, W / STRIDE) for uint8 (H, W, 3) RGB, whose sides are multiples of STRIDE."""
    height, width = image.shape[:2]
    if height % GRID or width % GRID:
        image = cv2.copyMakeBorder(image, 0, -height % GRID, 0, -width % GRID, cv2.BORDER_REPLICATE)
    rows, columns = _spans(*image.shape[:2]), _spans(*image.shape[1::-1])
    logits = None
    for row, column in product(rows, columns):
        tile = network(to_input(image[row.seen, column.seen]))[0]
        if logits is None:
            logits = np.empty((len(tile), image.shape[0] // STRIDE, image.shape[1] // STRIDE), np.float32)
        middle = tile[:, _cells(row.kept, row.seen.start), _cells(column.kept, column.seen.start)]
        logits[:, _cells(row.kept), _cells(column.kept)] = middle
    assert logits is not None
    return logits[:, : height // STRIDE, : width // STRIDE]


def _spans(length: int, across: int) -> list[_Span]:
    """Even cuts of one axis. The narrower the image is `across` it, the longer its tiles can be."""
    longest = _TILE**2 // min(across, _TILE) // GRID * GRID
    count = 1 if length <= longest else math.ceil(length / (longest - 2 * _MARGIN))
    cuts = [length // GRID * number // count * GRID for number in range(count + 1)]
    return [_Span(slice(max(start - _MARGIN, 0), stop + _MARGIN), slice(start, stop)) for start, stop in pairwise(cuts)]


def _cells(pixels: slice, origin: int = 0) -> slice:
    return slice((pixels.start - origin) // STRIDE, (pixels.stop - origin) // STRIDE)
