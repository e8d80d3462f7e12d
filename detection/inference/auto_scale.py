"""`short_size="auto"`: the scale for one image, chosen by the heights of the words that the network finds in it."""

import math
from collections.abc import Callable

import numpy as np

from psenet.detection.inference import ink
from psenet.models.postprocess import Size

#: The heights of the words that a model finds well, and the best of them, in the network's pixels.
LOWEST_TEXT, BEST_TEXT, HIGHEST_TEXT = 12, 24, 60
#: The first pass sees this many pixels, which is 1550x870 of a photograph or 1000x1340 of a page.
FIRST_PIXELS = 1_350_000
#: How far the first pass enlarges a small image, and how far any other does.
FIRST_ZOOM, _MAX_ZOOM = 1.5, 3
#: On a page of small print, it is enlarged until the taller letters have this height, by a factor in this range.
_LETTER_HEIGHT, _FOR_SMALL_PRINT = 12, (1.1, 1.3)
#: A page has at least so many labels, and their median then has about this height.
_WORDS_OF_A_PAGE, _WORD_HEIGHT = 15, 18
#: A first pass of up to this many costs so little that words within the range are brought to the best height too.
_CHEAP_PIXELS = FIRST_PIXELS / 2
#: A smaller change of scale is not worth a pass.
_LEAST_CHANGE = 1.25
#: Where the first pass finds nothing, these multiples of its scale look for larger text, and then for smaller.
_FAR, _NEAR = 1 / 4, 2
#: Words that are far too large are found in pieces, so one correction may fall short.
_CORRECTIONS = 2


def first_scale(size: Size) -> float:
    return min(FIRST_ZOOM, math.sqrt(FIRST_PIXELS / math.prod(size)))


def fit_to_print(image: np.ndarray) -> float:
    """A factor for the first pass's scale, at which `image` is. Small words that stand close would run together."""
    height = ink.letter_height(image)
    return _enlargement(_LETTER_HEIGHT / height) if height else 1


def scale_for_labels(image: np.ndarray, heights: np.ndarray) -> float:
    """About the scale that the image would get if the network found just the words of these `heights`."""
    size = image.shape[:2]
    first = first_scale(size)
    if len(heights) >= _WORDS_OF_A_PAGE and ink.is_plain_paper(image):
        first *= _enlargement(_WORD_HEIGHT / max(float(np.median(heights)) * first, 1))
    return choose_scale(size, first, math.inf, lambda scale: heights)


def choose_scale(size: Size, first: float, largest: float, heights_at: Callable[[float], np.ndarray]) -> float:
    """One of the scales that `heights_at` was asked for, from `first` on, and up to `largest`.

    That runs the network at a scale, and returns the heights of the words that it finds, in the image's own pixels.
    """
    scale = first
    if not (heights := heights_at(first)).size:
        near = min(first * _NEAR, 1, largest)  # only what shrinking has lost can come back
        for scale in (first * _FAR, *[near] * (near >= first * _LEAST_CHANGE)):
            heights = heights_at(scale)
            if heights.size and not _in_range(heights * first):  # else the first pass would have found them
                break
        else:
            return first
    is_cheap = math.prod(size) * first_scale(size) ** 2 <= _CHEAP_PIXELS
    for _ in range(_CORRECTIONS):
        if _in_range(heights * scale) and not (is_cheap and scale == first):
            break
        better = min(scale * _correction(heights * scale), _MAX_ZOOM, largest)
        if max(better / scale, scale / better) < _LEAST_CHANGE or not (heights := heights_at(better)).size:
            break
        scale = better
    return scale


def _enlargement(wanted: float) -> float:
    least, most = _FOR_SMALL_PRINT
    return min(wanted, most) if wanted > least else 1


def _in_range(heights: np.ndarray) -> bool:
    return bool(LOWEST_TEXT <= np.median(heights) <= HIGHEST_TEXT)


def _correction(heights: np.ndarray) -> float:
    """The factor that gives the median word the best height, as far as that pushes few others out of the range."""
    low, median, high = np.percentile(heights.clip(min=1), (10, 50, 90))
    if median < BEST_TEXT:
        return float(min(BEST_TEXT / median, max(HIGHEST_TEXT / high, LOWEST_TEXT / median, 1)))
    return float(max(BEST_TEXT / median, min(LOWEST_TEXT / low, HIGHEST_TEXT / median, 1)))
