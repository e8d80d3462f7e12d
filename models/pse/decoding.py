"""Progressive scale expansion: seeds grow through ever larger kernels, and the first to arrive keeps a pixel.

The result is that of a breadth-first search, but little is searched. The last kernel is the text itself, so
a seed that is alone in its piece of text ends up with all of it. Only pieces with several seeds need the
kernels in between, and only at their own pixels. All such pieces then grow together, one wave of pixels at
a time, so the cost follows the area of the text and not the number of words.
"""

import math

import cv2
import numpy as np

from psenet.configs.schema import TestConfig
from psenet.models import bilinear
from psenet.models.postprocess import Detection, Instances, Size, mean_probabilities, trace


def decode(logits: np.ndarray, input_size: Size, image_size: Size, config: TestConfig) -> list[Detection]:
    maps = np.asarray(logits[: config.kernel_num], np.float32)
    seed_logit = math.log(config.seed_score / (1 - config.seed_score))
    instances = expand(maps, input_size, config.min_area, seed_logit)
    in_kernel = instances.seed_logits > min(seed_logit, 0)
    scored = in_kernel if config.score_inside else slice(None)
    scores = mean_probabilities(instances.labels[scored], instances.text_logits[scored])
    if config.score_seeds:
        scores *= mean_probabilities(instances.labels[in_kernel], instances.seed_logits[in_kernel])
    return trace(instances, scores, input_size, image_size, config)


def expand(logits: np.ndarray, size: Size, min_area: float, seed_logit: float = 0) -> Instances:
    """Find the instances in float32 `logits` (maps, h, w), as they are when upsampled to `size` (H, W).

    Map 0 is the text and the last map the smallest kernel. Its 4-connected components above `seed_logit` are the
    seeds, if they have at least `min_area` pixels.
    """
    text_logits, seed_logits = (cv2.resize(logits[index], size[::-1]) for index in (0, -1))
    text = text_logits > 0
    pixels = np.flatnonzero(text)
    ys, xs = np.divmod(pixels.astype(np.int32), size[1])

    pieces = _components(text).take(pixels)
    seeds = _components(text & (seed_logits > seed_logit)).take(pixels)
    seeds *= (np.bincount(seeds) >= min_area).take(seeds)

    piece_of_seed = np.zeros(seeds.max(initial=0) + 1, np.intp)
    piece_of_seed[seeds] = pieces
    piece_of_seed[0] = 0  # not a seed; like those that were dropped, it goes to the background's piece
    seed_counts = np.bincount(piece_of_seed, minlength=pieces.max(initial=0) + 1)
    seed_of_piece = np.zeros(len(seed_counts), np.int32)
    seed_of_piece[piece_of_seed] = np.arange(len(piece_of_seed))
    labels = seed_of_piece.take(pieces)

    contested = np.flatnonzero((seed_counts > 1).take(pieces))
    if contested.size:
        at = ys[contested], xs[contested]
        labels[contested] = _grow(*at, seeds[contested], bilinear.sample(logits[1:-1], size, *at)[::-1] > 0)

    kept = labels > 0
    pixels = pixels[kept]
    return Instances(ys[kept], xs[kept], labels[kept], text_logits.take(pixels), seed_logits.take(pixels))


def _components(mask: np.ndarray) -> np.ndarray:
    return cv2.connectedComponents(mask.view(np.uint8), connectivity=4)[1]


def _grow(ys: np.ndarray, xs: np.ndarray, seeds: np.ndarray, kernels: np.ndarray) -> np.ndarray:
    """Spread `seeds` (n,) through boolean `kernels` (k, n), smallest first, and then through all n pixels."""
    neighbours = _neighbours(ys, xs)
    labels = np.append(seeds, -1)  # the extra entry stands for everything outside, and is never free
    claims = np.empty(len(seeds), np.intp)
    front = np.flatnonzero(seeds)

    for kernel in (*kernels, np.ones(len(seeds), bool)):
        unclaimed = labels == 0
        free = unclaimed & np.append(kernel, False)
        front = front[unclaimed.take(neighbours.take(front, axis=0)).any(axis=1)]
        waves = [front]
        while (wave := waves[-1]).size:
            reached = neighbours.take(wave, axis=0).ravel()
            moves = np.flatnonzero(free.take(reached))
            reached = reached[moves]
            claims[reached[::-1]] = moves[::-1]  # the last write stays, so the earliest move wins
            won = claims[reached] == moves
            reached = reached[won]
            labels[reached] = labels[wave[moves[won] // 4]]
            free[reached] = False
            waves.append(reached)
        front = np.concatenate(waves)
    return labels[:-1]


def _neighbours(ys: np.ndarray, xs: np.ndarray) -> np.ndarray:
    """For n pixels, the indices (n, 4) of those above, below, left and right. Any other pixel is index n."""
    pitch = int(xs.max() - xs.min()) + 3
    places = (ys - ys.min() + 1) * pitch + (xs - xs.min() + 1)
    index = np.full(places.max() + pitch + 1, len(places), np.int32)
    index[places] = np.arange(len(places))
    return np.stack([index.take(places + step) for step in (-pitch, pitch, -1, 1)], axis=1)
