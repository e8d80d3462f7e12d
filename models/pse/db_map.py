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
#: How far a kernel may reach beyond its seed.
_RIM = 8
#: The left neighbour, and what stops it from growing: the cell itself, and the column to its right.
_BEHIND = np.array([[0, 0, 0], [1, 0, 0], [0, 0, 0]], np.float32)
_IN_THE_WAY = np.array([[0, 0, 1], [0, 1, 1], [0, 0, 1]], np.float32)
#: They even out a kernel over about four cells, which is the width of its soft edge.
_EVENING_STEPS = 16


def db_map(logits: paddle.Tensor, size: paddle.Tensor, config: TestConfig) -> paddle.Tensor:
    """From logits (N, maps, h, w) to (N, 1, *size): 0 outside words, and in each word about its score on average."""
    text_logits, kernel_logits = (_resize(logits[:, at : at + 1], size) for at in (0, config.kernel_num - 1))
    text, kernel = _above(text_logits, 0), sigmoid(kernel_logits)
    words = _without_specks(F.avg_pool2d(text * _above(kernel, config.seed_score), _CELL), config.min_area / _CELL**2)
    least = min(config.seed_score, 0.5)
    overall, inside = sigmoid(text_logits) * text, kernel if config.score_seeds else text
    if config.score_inside:
        overall, inside = text, inside * overall
    if config.score_seeds or config.score_inside:
        scored = text * _above(kernel, least)
        shares = F.avg_pool2d(scored, _CELL)
        if config.seed_score > least:
            words = _grown(words, _above(shares, 0.4), _RIM, 1)
        words = _evened(F.avg_pool2d(scored * inside, _CELL), words) / _evened(shares, words).clip(min=0.1)
    words = _grown(words, F.max_pool2d(text, _CELL), _REACH, least / 2)
    return overall * F.interpolate(words, size, mode="nearest")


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


def _evened(values: paddle.Tensor, seeds: paddle.Tensor) -> paddle.Tensor:
    """Lets the values flow within each seed, like heat, so that those at its edge come near its mean."""
    values, staying, ninths = values * seeds, 9 - _sum(seeds, 1, 1), seeds / 9
    for _ in range(_EVENING_STEPS):
        values = (_sum(values, 1, 1) + staying * values) * ninths
    return values


def _grown(words: paddle.Tensor, room: paddle.Tensor, pixels: int, least: float) -> paddle.Tensor:
    """Cells hold 0, or from `least` to 1. Each new one takes the value of the one that it grew from."""
    rightwards = _BEHIND - 2 / least * _IN_THE_WAY
    directions = [paddle.assign(np.rot90(rightwards, turns)[None, None].copy()) for turns in range(4)]
    for direction in directions * (pixels // _CELL):
        words = words + F.relu(F.conv2d(words, direction, padding=1)) * room
    return words
