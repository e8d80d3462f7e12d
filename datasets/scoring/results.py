"""Scores result files: `res_<image>.txt` or `<image>.txt`, with a polygon a line."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from psenet.datasets.files import File, open_files
from psenet.datasets.formats.detection import choose_labels, without_results
from psenet.datasets.formats.labels import ImageLabels, LabelError, image_stem, to_polygon
from psenet.datasets.formats.lines import leading_numbers, split_fields
from psenet.datasets.formats.text import parse_lines
from psenet.datasets.problems import Problem, without_problems
from psenet.datasets.records import Instance
from psenet.datasets.result_files import distinct_names, result_entry_name, result_file_name
from psenet.datasets.scoring.protocols import Counts, score_image
from psenet.datasets.sources.location import find_label_folder, unread_subfolders
from psenet.datasets.sources.pack import Pack, is_pack
from psenet.errors import DataError
from psenet.system.logs import counted

_NAMES_TO_SHOW = 3
#: Each image's words, under the name that its result file has.
Truth = dict[str, tuple[Instance, ...]]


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


def _assign_to_images(files: Sequence[File], names: Collection[str], ground_truth: Path) -> dict[str, File]:
    by_image: dict[str, File] = {}
    ours = {spell(name): name for spell in (result_entry_name, result_file_name) for name in names}
    for file in files:
        if not file.name.lower().endswith(".txt"):
            continue
        stem = file.name[: -len(".txt")]
        name = ours.get(file.name, stem.removeprefix("res_"))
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
        raise LabelError(f"expected x,y for 3 points or more, found {counted(len(coordinates), 'coordinate')}")
    return to_polygon(coordinates)


def _missing_notice(missing: Sequence[str], total: int) -> str:
    shown = ", ".join(missing[:_NAMES_TO_SHOW]) + (", ..." if len(missing) > _NAMES_TO_SHOW else "")
    return f"No result file for {len(missing):,} of {counted(total, 'image')} ({shown}): counted as no detections."


def read_ground_truth(path: Path, format_name: str | None) -> tuple[Truth, list[str]]:
    """The words in a folder, a zip, a label file or a pack, and the warnings about them."""
    if is_pack(path):
        pack = Pack(path)
        names = distinct_names([pack.name(index) for index in range(len(pack))])
        return {name: pack.entry(index).instances for index, name in enumerate(names)}, []
    if path.is_dir():
        path = find_label_folder(path, "ground truth", format_name)
    with open_files(path) as files:
        labels, passed_over = without_results(files)
        format, chosen = choose_labels(labels, format_name, str(path), "--format")
        entries = [*unread_subfolders(path), *passed_over, *format.read_all(chosen)]
    images: dict[str, ImageLabels] = {}
    entry: ImageLabels
    for entry in without_problems(entries):
        image = image_stem(entry.image) if format.per_image else entry.image
        if (first := images.setdefault(image, entry)) is not entry:
            raise DataError(f"{entry.file}: {first.file} labels {image} too. Keep one of them.")
    if not images:
        raise DataError(f"{path} holds no labels. Give {format.looks_like}.")
    names = list(images) if format.per_image else distinct_names(list(images))
    truth = {name: entry.instances for name, entry in zip(names, images.values(), strict=True)}
    return truth, [str(problem) for problem in entries if isinstance(problem, Problem)]
