"""Tells the result files of `psenet predict` from the labels among which they may lie."""

from collections.abc import Sequence

from psenet.datasets.files import File, folded
from psenet.datasets.formats.detection import fitting_formats
from psenet.datasets.formats.labels import image_stem
from psenet.datasets.formats.lines.fields import bare_numbers
from psenet.datasets.formats.lines.format import first_lines
from psenet.datasets.problems import Problem


def split_off_results(files: Sequence[File]) -> tuple[list[File], list[File]]:
    """The other files, and each `res_<image>.txt` that has no text in it and no image of its own name beside it."""
    stems = {folded(image_stem(file.name)) for file in files}
    others, results = list[File](), list[File]()
    for file in files:
        named_so = file.name.startswith("res_") and file.name.endswith(".txt")
        stray = named_so and folded(file.name.removesuffix(".txt")) not in stems
        (results if stray and all(map(bare_numbers, first_lines(file))) else others).append(file)
    return others, results


def without_results(files: Sequence[File]) -> tuple[list[File], list[Problem]]:
    """The files to read, and a warning about the rest. Where there are no other labels, these must be meant."""
    others, results = split_off_results(files)
    if not results or not fitting_formats(others):
        return list(files), []
    message = f"result files such as this are not labels, and are passed over ({len(results):,}). Keep them elsewhere."
    return others, [Problem(results[0].place, None, message, fatal=False)]
