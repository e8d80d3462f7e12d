"""Reads text files as people really save them. Every text format goes through here."""

import codecs
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from psenet.datasets.files import File
from psenet.datasets.formats.labels import Problem

T = TypeVar("T")

#: The transcription of text that is neither trained on nor scored.
IGNORED_TEXT = "###"
#: Far beyond the side of any image, and within what float32 holds exactly.
MAX_COORDINATE = 1_000_000

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


class LineError(ValueError):
    """A line cannot be parsed. The message says what was expected and what was found."""


def decode(data: bytes) -> str:
    """Decodes UTF-8, UTF-16, UTF-32, GBK or Windows-1252.

    It never fails: digits and commas are the same in every 8-bit encoding, so a wrong guess can only
    garble a transcription, and a file that is not text is refused by its parser.
    """
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return data.decode(encoding, errors="replace")
    if b"\0" in data[:2]:
        return data.decode("utf-16-be" if data[0] == 0 else "utf-16-le", errors="replace")
    for encoding in ("utf-8", "gb18030"):
        with suppress(UnicodeDecodeError):
            return data.decode(encoding)
    return data.decode("cp1252", errors="replace")


def numbered_lines(file: File) -> Iterator[tuple[int, str]]:
    """The lines that hold something, numbered as an editor does, without trailing separators."""
    # Files that were joined have byte order marks inside them, and DOS tools end theirs with Ctrl-Z.
    text = decode(file.read()).replace("\ufeff", "").rstrip("\x1a")
    # Not splitlines(), which also breaks at characters that a transcription may hold.
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), start=1):
        if content := line.strip().rstrip(",; \t"):
            yield number, content


def parse_lines(file: File, parse: Callable[[str], T]) -> tuple[list[T], list[Problem]]:
    """Parses each line, and turns each `LineError` into a problem."""
    values, problems = [], []
    for number, line in numbered_lines(file):
        try:
            values.append(parse(line))
        except LineError as error:
            shown = line if len(line) <= 80 else f"{line[:77]}..."
            problems.append(Problem(file.place, number, f"{error} in {shown!r}. Mend or remove the line."))
    return values, problems


def split_fields(line: str, maxsplit: int = -1) -> list[str]:
    """Splits at commas, or at the semicolons or tabs of a spreadsheet.

    The first separator holds for the whole line, so that `10,5;20,5` is refused rather than misread.
    """
    separator = re.search(r"[,;\t]", line)
    return line.split(separator[0] if separator else ",", maxsplit)


def unquote(field: str) -> str:
    """A field without the spaces around it, and without the quotes that a spreadsheet adds."""
    field = field.strip()
    if len(field) > 2 and field[0] == field[-1] == '"':
        return field[1:-1].replace('""', '"')
    return field


def leading_numbers(fields: Sequence[str]) -> list[float]:
    """The fields up to the first that is not a plain decimal number."""
    numbers = []
    for field in map(unquote, fields):
        if not _NUMBER.fullmatch(field):  # float() alone would take "nan" and "1_0"
            break
        numbers.append(float(field))
    return numbers


def to_polygon(coordinates: Sequence[float]) -> NDArray[np.float32]:
    """x1, y1, x2, y2, ... as (points, 2)."""
    if abs(furthest := max(coordinates, key=abs)) > MAX_COORDINATE:
        raise LineError(f"expected coordinates within {MAX_COORDINATE:,} pixels, found {furthest:g}")
    return np.array(coordinates, np.float32).reshape(-1, 2)
