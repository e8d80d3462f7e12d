"""What the line formats share: all but how a line is parsed."""

import os
import re
from collections.abc import Callable, Iterator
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
from psenet.datasets.formats.text import parse_lines, read_start, tidy
from psenet.datasets.problems import Problem
from psenet.datasets.records import Instance

_LINES_TO_SAMPLE = 50
_HEADER = re.compile(r'"?(x_?[01]?|x_?min|left)"?[,;\s]+"?(y_?[01]?|y_?min|top)\b', re.IGNORECASE)
_BETWEEN_FIELDS = re.compile(r"""[,;\s"']+""")
_STARTS_WITH_NUMBERS = re.compile(r'"?[-+]?[0-9.]+"?[,;\s]+"?[-+]?[0-9.]')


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
