"""Looks for one rule by which the detections miss the labels, which points to the labels more than to the model.

Each guess moves the detections' bounding boxes, and stands or falls by how many then land on a word.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from psenet.datasets.scoring.protocols import MIN_IOU
from psenet.launcher.detection.evidence import Evidence

#: A rule must account for this share of the boxes, and for so many that chance is unlikely.
_MIN_SHARE, _MIN_BOXES = 0.3, 3
_CLEARLY_MORE = 0.1
#: A box with this share of its area in another lies inside it.
_INSIDE = 0.7
#: In each image, so many of the widest words are paired with the widest detections to guess at a rule.
_GUESSES = 3

#: (n, 2, 2): two opposite corners of each box, as x and y.
Boxes = NDArray[np.float64]
#: Takes an image's detections, and its width and height.
Move = Callable[[Boxes, NDArray], Boxes]

_EXIF = "If the images have an EXIF orientation, try the other value of the data section's `exif`."
_TURNS: dict[str, Move] = {
    "have the right bounding boxes but other outlines. For curved text set test_cfg.bbox_type=poly; otherwise "
    "check the order of the labels' points.": lambda boxes, size: boxes,
    "would fit with x and y swapped. Write the labels as x,y.": lambda boxes, size: boxes[..., ::-1],
    f"would fit if mirrored left to right. {_EXIF}": lambda boxes, size: boxes * (-1, 1) + size * (1, 0),
    "would fit if mirrored top to bottom. Measure y from the top.": lambda boxes, size: boxes * (1, -1) + size * (0, 1),
    f"would fit if turned by 180 degrees. {_EXIF}": lambda boxes, size: size - boxes,
    f"would fit if turned right. {_EXIF}": lambda boxes, size: (boxes * (1, -1) + size * (0, 1))[..., ::-1],
    f"would fit if turned left. {_EXIF}": lambda boxes, size: (boxes * (-1, 1) + size * (1, 0))[..., ::-1],
    "would fit as fractions of the image's size. Write the labels in pixels.": lambda boxes, size: boxes / size,
}


class _Page(NamedTuple):
    words: Boxes
    detections: Boxes
    size: NDArray


class _Finding(NamedTuple):
    wording: str
    explained: int
    boxes: float

    @property
    def share(self) -> float:
        return self.explained / self.boxes


def regular_misfit(sample: Sequence[Evidence]) -> str | None:
    pages = [
        _Page(_boxes(image.word_boxes), _boxes(image.detection_boxes), np.array([image.width, image.height]))
        for image in sample
    ]
    pairs = [pair for page in pages for pair in zip(page.words[:_GUESSES], page.detections, strict=False)]
    pairs = [(word, found) for word, found in pairs if _sides(word).all() and _sides(found).all()]
    findings = [
        *_best_rule(pages, list(_TURNS.items())),
        *_best_rule(pages, [rule for pair in pairs for rule in _displacements(*pair)]),
        *_groupings(pages),
        *_best_rule(pages, [_resizing(*pair) for pair in pairs]),
    ]
    findings = [finding for finding in findings if finding.explained >= _MIN_BOXES and finding.share >= _MIN_SHARE]
    # The fewer numbers a rule may choose, the earlier it is listed, and a later one has to be clearly better.
    top = max((finding.share for finding in findings), default=0)
    return next((finding.wording for finding in findings if finding.share >= top - _CLEARLY_MORE), None)


def _displacements(word: Boxes, found: Boxes) -> Iterator[tuple[str, Move]]:
    """The moves that take one detection to one word."""
    shift, scale = _centres(word) - _centres(found), _centres(word) / _centres(found)
    yield (
        f"would fit if moved by {shift[0]:+.0f} pixels in x and {shift[1]:+.0f} in y. "
        "Were the images cropped or padded after labelling?",
        lambda boxes, size: boxes + shift,
    )
    yield (
        f"would fit if their coordinates were multiplied by {scale[0]:.2f} in x and {scale[1]:.2f} in y. "
        "Were the images resized after labelling?",
        lambda boxes, size: boxes * scale,
    )


def _resizing(word: Boxes, found: Boxes) -> tuple[str, Move]:
    ratio = _sides(word) / _sides(found)
    return (
        f"are in the right places, but the labels are {ratio[0]:.1f} times as wide and {ratio[1]:.1f} times as "
        "high. Fine-tune on labels that are drawn this way.",
        lambda boxes, size: (boxes - _centres(boxes)[:, None]) * ratio + _centres(boxes)[:, None],
    )


def _best_rule(pages: Sequence[_Page], rules: Sequence[tuple[str, Move]]) -> Iterator[_Finding]:
    def fits(move: Move) -> NDArray:
        ious = np.concatenate([_best_ious(page.words, move(page.detections, page.size)) for page in pages])
        return ious[ious > MIN_IOU]

    if rules:
        wording, move = max(rules, key=lambda rule: fits(rule[1]).sum())
        boxes = sum(len(page.words) + len(page.detections) for page in pages) / 2
        yield _Finding(f"the detections {wording}", len(fits(move)), boxes)


def _groupings(pages: Sequence[_Page]) -> Iterator[_Finding]:
    remedy = "Fine-tune on these labels, or give part credit with the deteval protocol."
    words, detections = [page.words for page in pages], [page.detections for page in pages]
    for parts, wholes, wording in (
        (detections, words, "each label holds several detections, as when lines are labelled and words are found."),
        (words, detections, "each detection covers several labels: the model runs words together."),
    ):
        yield _Finding(f"{wording} {remedy}", sum(map(_count_grouped, parts, wholes)), sum(map(len, parts)))


def _count_grouped(parts: Boxes, wholes: Boxes) -> int:
    """How many parts lie, with others, in a whole that they come near to filling."""
    shared = _shared_areas(parts, wholes)
    inside = shared > _INSIDE * _areas(parts)[:, None]
    made_of_parts = (inside.sum(axis=0) > 1) & ((shared * inside).sum(axis=0) > _MIN_SHARE * _areas(wholes))
    return int(inside[:, made_of_parts].any(axis=1).sum())


def _best_ious(words: Boxes, detections: Boxes) -> NDArray:
    shared = _shared_areas(words, np.sort(detections, axis=1))  # a mirror swaps the corners
    union = _areas(words)[:, None] + _areas(detections) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0).max(axis=1, initial=0)


def _shared_areas(rows: Boxes, columns: Boxes) -> NDArray:
    sides = np.minimum(rows[:, None, 1], columns[:, 1]) - np.maximum(rows[:, None, 0], columns[:, 0])
    return sides.clip(min=0).prod(axis=-1)


def _boxes(values: list[list[float]]) -> Boxes:
    return np.array(values, np.float64).reshape(-1, 2, 2)


def _centres(boxes: Boxes) -> NDArray:
    return boxes.mean(axis=-2)


def _sides(boxes: Boxes) -> NDArray:
    return np.ptp(boxes, axis=-2)


def _areas(boxes: Boxes) -> NDArray:
    return _sides(boxes).prod(axis=-1)
