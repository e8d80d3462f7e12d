"""The label formats. To add one, write a module that defines a `Format`, and list it in `FORMATS`."""

from collections.abc import Sequence
from itertools import islice

from psenet.datasets.files import File
from psenet.datasets.formats.icdar2015 import ICDAR2015
from psenet.datasets.formats.labels import Format
from psenet.errors import DataError

FORMATS = {format.name: format for format in (ICDAR2015,)}

_FILES_TO_SAMPLE = 50


def is_label_file(name: str) -> bool:
    return any(format.owns(name) for format in FORMATS.values())


def known_formats() -> str:
    """A sentence for messages."""
    formats = "; ".join(f"{format.name} ({format.looks_like})" for format in FORMATS.values())
    return f"The formats are: {formats}."


def choose_format(files: Sequence[File], name: str | None, place: str, setting: str) -> Format:
    """The format called `name`, or else the only one that fits the files.

    For messages, `place` is where the files are, and `setting` is how the user names a format.
    """
    if name is not None:
        if name not in FORMATS:
            raise DataError(f"{setting}: there is no format {name!r}. {known_formats()}")
        return FORMATS[name]
    if not any(is_label_file(file.name) for file in files):
        raise DataError(f"{place} holds no label files. Check the path. {known_formats()}")
    fitting = [format for format in FORMATS.values() if _fits(format, files)]
    if len(fitting) != 1:
        raise DataError(
            f"{place}: cannot tell the format of the labels from their lines. "
            f"Convert them, or name their format with {setting}. {known_formats()}"
        )
    return fitting[0]


def _fits(format: Format, files: Sequence[File]) -> bool:
    sample = list(islice((file for file in files if format.owns(file.name)), _FILES_TO_SAMPLE))
    return bool(sample) and format.recognises(sample)
