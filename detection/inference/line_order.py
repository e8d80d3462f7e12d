"""Orders lines: columns of running text one after another, and all else by rows.

The work is done on boxes (n, 4) of left, top, right and bottom, on the page turned level. Distances are counted in
heights of the text.
"""

import numpy as np

from psenet.detection.inference.reading_order import by_rows

#: Narrower columns are those of a table or a form, which is read by rows.
NARROWEST_COLUMN = 8
_LINES_IN_COLUMN = 3


def order_lines(boxes: np.ndarray) -> list[int]:
    height = max(1.0, float(np.median(boxes[:, 3] - boxes[:, 1])))
    return _order(boxes, np.arange(len(boxes)), height)


def _order(boxes: np.ndarray, chosen: np.ndarray, height: float) -> list[int]:
    """The `chosen` lines: those above the tallest pair of columns, its left side, its right side, and those below."""
    pairs = [pair for x in _column_starts(boxes[chosen], height) for pair in _columns(boxes, chosen, x, height)]
    if not pairs:
        return [chosen[index] for index in by_rows(boxes[chosen])]
    left, right = max(pairs, key=lambda pair: np.ptp(boxes[np.concatenate(pair), 1]))
    rest = np.setdiff1d(chosen, [*left, *right])
    above = boxes[rest][:, 1::2].mean(axis=1) < boxes[[*left, *right]][:, 1::2].mean()
    return [index for part in (rest[above], left, right, rest[~above]) for index in _order(boxes, part, height)]


def _column_starts(boxes: np.ndarray, height: float) -> list[float]:
    """Just left of each place where several long lines start."""
    lefts = np.sort(boxes[boxes[:, 2] - boxes[:, 0] >= NARROWEST_COLUMN * height, 0])
    starts: list[float] = []
    for left, later in zip(lefts, lefts[_LINES_IN_COLUMN - 1 :], strict=False):
        if later - left < 2 * height and (not starts or left > starts[-1] + height):
            starts.append(left - 0.3 * height)
    return starts


def _columns(boxes: np.ndarray, chosen: np.ndarray, x: float, height: float) -> list[tuple[np.ndarray, np.ndarray]]:
    """The left and right lines of each stretch where no line crosses `x`, and running text is on both sides."""
    chosen = chosen[(boxes[chosen, 1] + boxes[chosen, 3]).argsort(kind="stable")]
    crosses = (boxes[:, 0] < x) & (boxes[:, 2] > x)
    pairs = []
    for stretch in np.split(chosen, np.flatnonzero(crosses[chosen])):
        stretch = _without_margins(boxes, stretch[~crosses[stretch]], height)
        left, right = stretch[boxes[stretch, 0] < x], stretch[boxes[stretch, 0] >= x]
        if _is_running_text(boxes[left], height) and _is_running_text(boxes[right], height):
            top, bottom = max(boxes[left[0], 1], boxes[right[0], 1]), min(boxes[left[-1], 3], boxes[right[-1], 3])
            if bottom - top > height:
                pairs.append((left, right))
    return pairs


def _without_margins(boxes: np.ndarray, lines: np.ndarray, height: float) -> np.ndarray:
    """Drops a first or last row that stands apart, such as a page's header or number. `lines` go downwards."""
    gaps = boxes[lines[1:], 1] - np.maximum.accumulate(boxes[lines[:-1], 3])
    if not (gaps > 0).any():
        return lines
    blocks = np.split(lines, np.flatnonzero(gaps > max(1.5 * height, 2 * np.median(gaps[gaps > 0]))) + 1)
    for end in (0, -1):
        if len(blocks) > 1 and np.ptp(boxes[blocks[end], 1]) < height:
            del blocks[end]
    return np.concatenate(blocks)


def _is_running_text(boxes: np.ndarray, height: float) -> bool:
    """Whether most of the text is in long lines of about one width."""
    if len(boxes) < _LINES_IN_COLUMN:
        return False
    widths = np.sort(boxes[:, 2] - boxes[:, 0])
    usual = widths[np.searchsorted(widths.cumsum(), widths.sum() / 2)]
    full = widths[np.abs(widths - usual) < 0.2 * usual]
    return usual >= NARROWEST_COLUMN * height and len(full) >= _LINES_IN_COLUMN and full.sum() >= widths.sum() / 2
