"""What the formats with a file for each image and a line for each word share: all but the meaning of the fields."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from psenet.datasets.files import File
from psenet.datasets.formats.labels import (
    IGNORED_TEXT,
    Format,
    LabelError,
    Reading,
    gather,
    image_stem,
    named_image,
    shown,
)
from psenet.datasets.formats.text import parse_lines, read_start, tidy, unquote
from psenet.datasets.problems import Problem
from psenet.datasets.records import Instance

_LINES_TO_SAMPLE = 50
_HEADER = re.compile(r'"?(x_?[01]?|x_?min|left)"?[,;\s]+"?(y_?[01]?|y_?min|top)\b', re.IGNORECASE)
_BETWEEN_FIELDS = re.compile(r"""[,;\s"']+""")
_STARTS_WITH_NUMBERS = re.compile(r'"?[-+]?[0-9.]+"?[,;\s]+"?[-+]?[0-9.]')
#: A transcription such as 1,000 or $12,500.50, which commas split into what look like coordinates.
GROUPED_NUMBER = re.compile(r"[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?")
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_SEPARATOR = re.compile(r" *([,;\t])| +")


@dataclass(frozen=True, kw_only=True)
class LineFormat(Format):
    parse: Callable[[str], Instance]
    #: Whether a line, and the word parsed from it, speak for this format. None where the suffix says it all.
    typical: Callable[[str, Instance], bool] | None

    def try_parse(self, line: str) -> Instance | None:
        try:
            return self.parse(line)
        except LabelError:
            return None

    def claims(self, line: str) -> bool:
        word = self.try_parse(line)
        if word is None or self.typical is None:
            return False
        # Shares of the image's size, as YOLO writes them after a class number, are not pixels.
        return word.polygon[:, 1].max() > 1 and self.typical(line, word)


def line_format(
    name: str,
    title: str,
    looks_like: str,
    parse: Callable[[str], Instance],
    typical: Callable[[str, Instance], bool] | None,
    suffixes: tuple[str, ...] = (".txt", ".csv"),
) -> LineFormat:
    return LineFormat(
        name=name,
        title=title,
        looks_like=looks_like,
        suffixes=suffixes,
        recognises=_is_named_as_labels if typical else lambda file: file.name.lower().endswith(suffixes),
        read=partial(_read, parse),
        parse=parse,
        typical=typical,
    )


def first_lines(file: File) -> list[str]:
    return [line for line in map(tidy, read_start(file).split("\n")[:_LINES_TO_SAMPLE]) if line]


def _is_named_as_labels(file: File) -> bool:
    """As `gt_a.txt` and `a.jpg.txt` are, and `README.txt` is not."""
    return image_stem(named_image(file)) != os.path.splitext(file.name)[0]


def _read(parse: Callable[[str], Instance], file: File) -> Reading:
    if not _is_named_as_labels(file) and (lines := first_lines(file)) and not any(map(_has_labels_shape, lines)):
        yield Problem(file.place, None, "no line starts with coordinates, so the file is passed over.", fatal=False)
    else:
        yield from gather(named_image(file), _words(parse, file), file)


def _has_labels_shape(line: str) -> bool:
    return bool(_STARTS_WITH_NUMBERS.match(line) or _HEADER.match(line))


def _words(parse: Callable[[str], Instance], file: File) -> Iterator[Instance | Problem]:
    for parsed in parse_lines(file, lambda line: None if _HEADER.match(line) else parse(line)):
        if isinstance(parsed, Problem):
            yield parsed
        elif word := parsed[1]:
            if not word.ignore and IGNORED_TEXT in _BETWEEN_FIELDS.split(word.text):
                message = (
                    f"the text {shown(word.text)} counts as a word, although it has a {IGNORED_TEXT} field. "
                    f"To ignore it, make {IGNORED_TEXT} the whole text, or choose another --format."
                )
                yield Problem(file.place, parsed[0], message, fatal=False)
            yield Instance(word.polygon, word.ignore, word.text, line=parsed[0])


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
