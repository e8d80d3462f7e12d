"""PSENet's decoding as tensor operations, for programs that can only outline and average the pieces of one map.

Kernels grow through the text, but stop a cell short of each other, so that each piece is a whole word. That needs no
labels: a cell joins the piece behind it only if the three cells ahead of it are empty, and so never joins two pieces.
"""

import math

import numpy as np
import paddle
from paddle.nn import functional as F

from psenet.configs.schema import TestConfig
from psenet.models.paddleocr import sigmoid

#: The side of a cell, and the furthest that a kernel grows, in the input's pixels.
_CELL, _REACH = 2, 40
#: Cells hold 0, or from 0.5 to 1. This gives the left neighbour if a cell and the column to its right are empty, and
#: else less than 0.
_RIGHTWARDS = np.array([[0, 0, -4], [1, -4, -4], [0, 0, -4]], np.float32)


def db_map(logits: paddle.Tensor, size: paddle.Tensor, config: TestConfig) -> paddle.Tensor:
    """From logits (N, maps, h, w) to (N, 1, *size): over 0.25 in a word, with about its score as the mean; else 0."""
    text_logits, kernel_logits = (_resize(logits[:, at : at + 1], size) for at in (0, config.kernel_num - 1))
    text = _above(text_logits, 0)
    kernels = text * _above(kernel_logits, 0)
    filled = F.avg_pool2d(kernels, _CELL)
    words = _without_specks(filled, config.min_area / _CELL**2)
    words = _grown(words, F.max_pool2d(text, _CELL))
    return sigmoid(text_logits) * text * F.interpolate(words, size, mode="nearest")


def _resize(maps: paddle.Tensor, size: paddle.Tensor) -> paddle.Tensor:
    return F.interpolate(maps, size, mode="bilinear")


def _above(maps: paddle.Tensor, limit: float) -> paddle.Tensor:
    return (maps > limit).astype("float32")


def _sum(cells: paddle.Tensor, rows: int, columns: int) -> paddle.Tensor:
    """Over each cell and so many on each side."""
    return F.conv2d(cells, paddle.ones([1, 1, 2 * rows + 1, 2 * columns + 1]), padding=[rows, columns])


def _without_specks(filled: paddle.Tensor, min_area: float) -> paddle.Tensor:
    """The seeds, from each cell's share of kernel. What lies nearby stands for an area, so a word shields a speck."""
    radius = math.ceil(2 * math.sqrt(min_area))
    nearby = _sum(_sum(filled, 0, radius), radius, 0)
    return _above(filled, 0.4) * _above(nearby, min_area - 0.1)


def _grown(words: paddle.Tensor, text: paddle.Tensor) -> paddle.Tensor:
    """Each new cell takes the value of the one that it grew from."""
    directions = [paddle.assign(np.rot90(_RIGHTWARDS, turns)[None, None].copy()) for turns in range(4)]
    for direction in directions * (_REACH // _CELL):
        words = words + F.relu(F.conv2d(words, direction, padding=1)) * text
    return words
