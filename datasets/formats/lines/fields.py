"""Splits a line into its numbers and its text."""

import re
from collections.abc import Sequence

from psenet.datasets.formats.labels import LabelError
from psenet.datasets.formats.text import unquote

#: A transcription such as 1,000 or $12,500.50, which commas split into what look like coordinates.
GROUPED_NUMBER = re.compile(r"[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?")

_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_SEPARATOR = re.compile(r" *([,;\t])| +")


def separator_of(line: str) -> str | None:
    """The first separator holds for the whole line, so that `10,5;20,5` is refused rather than misread."""
    found = _SEPARATOR.search(line[:100])
    return found[1] if found else ","


def split_fields(line: str, maxsplit: int = -1) -> list[str]:
    """Splits at commas, at spaces, or at the semicolons or tabs of a spreadsheet."""
    return line.split(separator_of(line), maxsplit)


def leading_numbers(fields: Sequence[str]) -> list[float]:
    """The fields up to the first that is not a plain decimal number."""
    numbers = []
    for field in map(unquote, fields):
        if not _NUMBER.fullmatch(field):  # float() alone would take "nan" and "1_0"
            break
        numbers.append(float(field))
    return numbers


def bare_numbers(line: str) -> int:
    """How many fields a line has, if all are numbers without quotes. Otherwise 0."""
    fields = split_fields(line)
    return len(fields) if all(_NUMBER.fullmatch(field.strip()) for field in fields) else 0


def numbers_and_rest(line: str, count: int, meaning: str = "coordinates") -> tuple[list[float], str]:
    """The first `count` fields as numbers, and what follows them, which may hold separators."""
    fields = split_fields(line, maxsplit=count)
    numbers = leading_numbers(fields[:count])
    if len(numbers) < count:
        raise LabelError(f"expected {count} {meaning}, found {len(numbers)}")
    return numbers, fields[count].strip() if len(fields) > count else ""
