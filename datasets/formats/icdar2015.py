"""ICDAR 2015: a `gt_<image>.txt` for each image, with a line `x1,y1,x2,y2,x3,y3,x4,y4,TEXT` for each word."""

import re
from collections.abc import Iterator, Sequence

from psenet.datasets.files import File
from psenet.datasets.formats.labels import Format, ImageLabels, Problem
from psenet.datasets.formats.text import (
    IGNORED_TEXT,
    LineError,
    leading_numbers,
    parse_lines,
    split_fields,
    to_polygon,
    unquote,
)
from psenet.datasets.records import Instance

_FILE_NAME = re.compile(r"gt_(.+)\.txt", re.IGNORECASE)

#: The text may be anything, so the lines of related formats would parse, and be misread.
_OTHER_FORMATS_TEXT = re.compile(
    r"""(?![0-9]{1,3}(,[0-9]{3})+$) -?[0-9.]+, \s*-?[0-9.]+(,|$)  # a fifth point, unlike 1,000,000
      | (Arabic|Bangla|Chinese|Hindi|Japanese|Korean|Latin|Mixed|None|Symbols),  # MLT's script""",
    re.VERBOSE,
)
_MAX_ODD_SHARE = 0.1


def _recognises(files: Sequence[File]) -> bool:
    texts = [word.text for file in files for word in parse_lines(file, _parse_word)[0]]
    return sum(bool(_OTHER_FORMATS_TEXT.match(text)) for text in texts) <= _MAX_ODD_SHARE * len(texts)


def _read(file: File) -> Iterator[ImageLabels | Problem]:
    words, problems = parse_lines(file, _parse_word)
    yield from problems
    yield ImageLabels(file.name[len("gt_") : -len(".txt")], tuple(words), file.place)


def _parse_word(line: str) -> Instance:
    fields = split_fields(line, maxsplit=8)  # the text may hold commas
    coordinates = leading_numbers(fields[:8])
    if len(coordinates) < 8:
        raise LineError(f"expected 8 coordinates separated by commas, found {len(coordinates)}")
    text = unquote(fields[8]) if len(fields) > 8 else ""
    return Instance(to_polygon(coordinates), ignore=text == IGNORED_TEXT, text=text)


ICDAR2015 = Format(
    name="icdar2015",
    title="ICDAR 2015",
    looks_like="gt_<image>.txt files with lines of x1,y1,x2,y2,x3,y3,x4,y4,TEXT",
    owns=lambda name: bool(_FILE_NAME.fullmatch(name)),
    recognises=_recognises,
    read=_read,
)
