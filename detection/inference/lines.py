"""A page's lines in reading order: those that its model has found, or else those that rules make of its words."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import cv2
import numpy as np

from psenet.detection.inference.line_order import order_lines
from psenet.detection.inference.line_rules import join_words
from psenet.detection.inference.merging import overlapping, shared_part
from psenet.detection.inference.reading_order import boxes_of, levelling, reading_angle
from psenet.models.postprocess import Detection, Size

#: A word belongs to the line that holds most of it, if that is at least this share.
_INSIDE = 0.5


@dataclass(frozen=True, eq=False)
class Line(Detection):
    """A line of text, or a column of characters that runs downwards."""

    #: In reading order. It is empty where the model is sure of a line, but not of any word in it.
    words: tuple[Detection, ...] = field(repr=False)


def find_lines(
    words: Sequence[Detection], size: Size, pixel_aspect: float = 1.0, shapes: Sequence[Detection] | None = None
) -> list[Line]:
    """In reading order. Each word is in one line. `shapes` are the lines that the model has found, if it can."""
    if not (words or shapes):
        return []
    square = np.array([1, pixel_aspect])
    lines = _by_rules(words, size, square) if shapes is None else _within(shapes, words)
    return [lines[index] for index in order_lines(_level_boxes(lines, square))]


def as_rows(lines: Sequence[Line], pixel_aspect: float = 1.0) -> list[list[Line]]:
    """Groups lines that are in reading order. Those of a row stand side by side, as the cells of a table do."""
    rows: list[list[Line]] = []
    before = np.zeros(4)
    for line, box in zip(lines, _level_boxes(lines, np.array([1, pixel_aspect])), strict=True):
        shared = min(box[3], before[3]) - max(box[1], before[1])
        height = min(box[3] - box[1], before[3] - before[1])
        if not rows or box[0] < before[2] - height or shared <= height / 3:
            rows.append([])
        rows[-1].append(line)
        before = box
    return rows


def _level_boxes(lines: Sequence[Line], square: np.ndarray) -> np.ndarray:
    level = levelling(reading_angle(lines, square))
    return boxes_of([line.polygon * square @ level for line in lines])


def _by_rules(words: Sequence[Detection], size: Size, square: np.ndarray) -> list[Line]:
    quarters = round(reading_angle(words, square) / (np.pi / 2))
    frame = np.diag(square) @ levelling(quarters * np.pi / 2).round()
    lines = []
    for group, outline in join_words([word.polygon @ frame for word in words]):
        members = tuple(words[at] for at in group)
        polygon = members[0].polygon
        if len(members) > 1:
            polygon = np.rint(outline @ np.linalg.inv(frame)).clip(0, np.array(size[::-1]) - 1).astype(np.float32)
        lines.append(Line(polygon, float(np.mean([word.score for word in members])), members))
    return lines


def _within(shapes: Sequence[Detection], words: Sequence[Detection]) -> list[Line]:
    """A word that lies in none of the shapes is a line of its own."""
    boxes = boxes_of([shape.polygon for shape in shapes])
    members: list[list[Detection]] = [[] for _ in shapes]
    lines = []
    for word in words:
        home = _home(word, shapes, boxes)
        if home is None:
            lines.append(Line(word.polygon, word.score, (word,), up=word.up))
        else:
            members[home].append(word)
    for shape, own in zip(shapes, members, strict=True):
        lines.append(Line(shape.polygon, shape.score, _along(shape, own), up=shape.up))
    return lines


def _home(word: Detection, shapes: Sequence[Detection], boxes: np.ndarray) -> int | None:
    def fit(at: int) -> tuple[float, float]:
        other = shapes[at].polygon
        return round(shared_part(word.polygon, other), 1), -abs(cv2.contourArea(other) - cv2.contourArea(word.polygon))

    return max(overlapping(word.polygon, shapes, boxes, _INSIDE), key=fit, default=None)


def _along(line: Detection, words: Sequence[Detection]) -> tuple[Detection, ...]:
    if len(words) < 2:
        return tuple(words)
    centres = np.array([word.polygon.mean(axis=0) for word in words])
    up_x, up_y = (0, -1) if line.up is None else line.up
    axis = np.linalg.svd(centres - centres.mean(axis=0))[2][0]
    onwards = np.sign(axis @ (-up_y - up_x, up_x - up_y)) or 1  # to the right of up, or down
    return tuple(words[at] for at in np.argsort(centres @ axis * onwards))
