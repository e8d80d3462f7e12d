"""Scores any detector's result files, and spells ours: `res_<image>.txt` or `<image>.txt`, one polygon a line."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from psenet.datasets.files import File, open_files
from psenet.datasets.formats.labels import LabelError, to_polygon
from psenet.datasets.formats.lines.fields import leading_numbers, split_fields
from psenet.datasets.formats.text import parse_lines
from psenet.datasets.problems import without_problems
from psenet.datasets.scoring.counts import Counts
from psenet.datasets.scoring.protocols import score_image
from psenet.datasets.scoring.truth import read_ground_truth
from psenet.errors import DataError

_NAMES_TO_SHOW = 3


@dataclass(frozen=True)
class ResultScores:
    #: By the name of the image's result file, in the ground truth's order.
    per_image: dict[str, Counts]
    #: What the user should know before quoting the figures.
    notices: list[str]

    @property
    def total(self) -> Counts:
        return sum(self.per_image.values(), Counts())


def score_results(
    results: Path,
    ground_truth: Path,
    protocol: str = "iou",
    format: str | None = None,
) -> ResultScores:
    """Each path is a folder, a zip or a file. The ground truth may also be a pack."""
    truth, warnings = read_ground_truth(ground_truth, format)
    with open_files(results) as files:
        by_image = _assign_to_images(files, truth.keys(), ground_truth)
        if not by_image:
            raise DataError(f"{results} holds no results. Give a folder or a zip of res_<image>.txt files.")
        per_image = {
            name: score_image(_read_result(by_image[name]) if name in by_image else [], words, protocol)
            for name, words in truth.items()
        }
    missing = [name for name in truth if name not in by_image]
    return ResultScores(per_image, warnings + ([_missing_notice(missing, len(truth))] if missing else []))


def format_result(polygons: Sequence[NDArray]) -> str:
    """The text of one image's result file, as the ICDAR server wants it: in integers, and clockwise on screen."""
    lines = []
    for polygon in polygons:
        points = np.rint(polygon).astype(np.int64)
        x, y = points.T
        # Rounding can turn a sliver inside out, and for one such line the server refuses a whole submission.
        clockwise = points if x @ np.roll(y, -1) >= y @ np.roll(x, -1) else points[::-1]
        lines.append(",".join(map(str, clockwise.flat)) + "\n")
    return "".join(lines)


def _assign_to_images(files: Sequence[File], names: Collection[str], ground_truth: Path) -> dict[str, File]:
    by_image: dict[str, File] = {}
    for file in files:
        if not file.name.lower().endswith(".txt"):
            continue
        stem = file.name[: -len(".txt")]
        name = stem.removeprefix("res_")
        if name not in names and stem in names:  # the image's own name starts with res_
            name = stem
        if name not in names:
            raise DataError(
                f"{file.place}: {ground_truth} has no labels for the image {name!r}. "
                "Remove the file, or give the ground truth that these results are for."
            )
        if (first := by_image.setdefault(name, file)) is not file:
            raise DataError(f"{file.place}: {first.place} has results for {name} too. Keep one of them.")
    return by_image


def _read_result(file: File) -> list[NDArray[np.float32]]:
    return [polygon for _, polygon in without_problems(parse_lines(file, _parse_detection))]


def _parse_detection(line: str) -> NDArray[np.float32]:
    fields = split_fields(line)
    if len(fields) > 8 and len(fields) % 2:  # the ICDAR server allows a confidence or a transcription
        fields.pop()
    coordinates = leading_numbers(fields)
    if len(coordinates) < max(len(fields), 6) or len(coordinates) % 2:
        raise LabelError(f"expected x,y for 3 points or more, found {len(coordinates)} coordinates")
    return to_polygon(coordinates)


def _missing_notice(missing: Sequence[str], total: int) -> str:
    shown = ", ".join(missing[:_NAMES_TO_SHOW]) + (", ..." if len(missing) > _NAMES_TO_SHOW else "")
    return f"No result file for {len(missing):,} of {total:,} images ({shown}): counted as no detections."
