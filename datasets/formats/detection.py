"""Tells which files are labels, and their format, from their content. Where two readings fit, the user chooses."""

from collections.abc import Sequence

import numpy as np

from psenet.datasets.files import File, folded
from psenet.datasets.formats import FORMATS, icdar2013, icdar2015, known_formats, polygon
from psenet.datasets.formats.labels import Format, image_stem
from psenet.datasets.formats.lines import LineFormat, bare_numbers, first_lines
from psenet.datasets.problems import Problem
from psenet.errors import DataError

_FILES_TO_SAMPLE = 100
#: Up to this share of longer polygons among quadrilaterals may as well be texts such as 1,2,3.
_FEW_LINES = 0.2
_LINE_FORMATS = [format for format in FORMATS.values() if isinstance(format, LineFormat)]


def choose_labels(files: Sequence[File], name: str | None, place: str, setting: str) -> tuple[Format, list[File]]:
    """The format called `name`, or else the only one that fits, and those of the files that it is to read.

    For messages, `place` is where the files are, and `setting` is how the user names a format.
    """
    format = _detect(files, place, setting) if name is None else _named(name, setting)
    chosen = list(files) if len(files) == 1 and name else [file for file in files if format.owns(file)]
    if not format.per_image and len(chosen) > 1:
        chosen = [file for file in chosen if format.recognises(file)]
        if len(chosen) > 1:  # most likely the splits of a set, which must not be mixed
            listed = "".join(f"\n  {file.place}" for file in chosen)
            raise DataError(f"{place} has several {format.title} label files. Give one of them:{listed}")
    return format, chosen


def fitting_formats(files: Sequence[File]) -> list[Format]:
    rivals = [format for format in _LINE_FORMATS if format.typical]
    others = [format for format in FORMATS.values() if format not in rivals]
    fitting = [format for format in others if any(map(format.recognises, _sample(files, format)))]
    sample = [file for file in _sample(files, rivals[0]) if not any(other.recognises(file) for other in fitting)]
    best = _best_readings(rivals, [line for file in sample for line in first_lines(file)])
    if best or fitting:
        return [*best, *fitting]
    return [rivals[0]] if any(map(rivals[0].recognises, sample)) else []  # empty or broken, but named as labels


def _best_readings(rivals: Sequence[LineFormat], lines: Sequence[str]) -> list[LineFormat]:
    """These formats share file names, and parse many of each other's lines. The most typical lines win."""
    votes = [sum(map(format.claims, lines)) for format in rivals]
    best = [format for format, count in zip(rivals, votes, strict=True) if count == max(votes) > 0]
    if best == [polygon.FORMAT] and _nearly_all_quadrilaterals(lines):
        return [icdar2015.FORMAT, polygon.FORMAT]
    return best[:1] + [other for other in best[1:] if not all(_agree(best[0], other, line) for line in lines)]


def _nearly_all_quadrilaterals(lines: Sequence[str]) -> bool:
    plain = [icdar2015.FORMAT.claims(line) for line in lines if polygon.FORMAT.claims(line)]
    return any(plain) and plain.count(False) <= max(1, _FEW_LINES * len(plain))


def _only_five_numbers(files: Sequence[File]) -> bool:
    lines = (line for file in _sample(files, icdar2013.FORMAT) for line in first_lines(file))
    return all(bare_numbers(line) == 5 for line in lines if icdar2013.FORMAT.claims(line))


def _agree(first: LineFormat, second: LineFormat, line: str) -> bool:
    if not (first.claims(line) or second.claims(line)):
        return True
    ours, theirs = first.try_parse(line), second.try_parse(line)
    if ours is None or theirs is None:
        return False
    return ours.ignore == theirs.ignore and np.array_equal(ours.polygon, theirs.polygon)


def _sample(files: Sequence[File], format: Format) -> list[File]:
    owned = [file for file in files if format.owns(file)]
    return owned[:: len(owned) // _FILES_TO_SAMPLE + 1]


def _named(name: str, setting: str) -> Format:
    if name.lower() not in FORMATS:
        raise DataError(f"{setting}: there is no format {name!r}. {known_formats()}")
    return FORMATS[name.lower()]


def _detect(files: Sequence[File], place: str, setting: str) -> Format:
    fitting = fitting_formats(files)
    if not fitting:
        raise DataError(
            f"{place} holds no labels in a known format. Check the path, or name the format with {setting} "
            f"to see what is wrong with them. {known_formats()}"
        )
    if len(fitting) > 1:
        listed = "".join(f"\n  {format.name:<11}{format.looks_like}" for format in fitting)
        raise DataError(f"{place}: the labels fit more than one format. Name theirs with {setting}:{listed}")
    if fitting[0] is icdar2013.FORMAT and _only_five_numbers(files):
        raise DataError(
            f"{place}: every line is five bare numbers, which may be a box with a class or a score. If they are "
            f"left, top, right, bottom and a text, name the format icdar2013 with {setting}. Otherwise convert them."
        )
    return fitting[0]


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
