"""RCTW: a line `x1,y1,...,x4,y4,DIFFICULT,"TEXT"` for each word. Difficult means ignore."""

import re

from psenet.datasets.formats.labels import IGNORED_TEXT, LabelError, to_polygon
from psenet.datasets.formats.lines import leading_numbers, line_format, numbers_and_rest, separator_of, split_fields
from psenet.datasets.formats.text import unquote
from psenet.datasets.records import Instance


def has_flag(line: str) -> bool:
    """The 1 of a text such as 1,000 is none. In a line of spaces, only quotes tell it from the 1 of `1 kg`."""
    fields = split_fields(line, maxsplit=9)
    if len(fields) < 10 or leading_numbers(fields[8:9]) not in ([0], [1]):
        return False
    return fields[9].lstrip().startswith('"') or (
        bool(separator_of(line)) and not re.match(r"\s*[-+]?[0-9]", fields[9])
    )


def _parse(line: str) -> Instance:
    (*coordinates, difficult), rest = numbers_and_rest(line, 9, "numbers")
    if difficult not in (0, 1):
        raise LabelError(f"expected a flag of 0 or 1 after the coordinates, found {difficult:g}")
    text = unquote(rest)
    return Instance(to_polygon(coordinates), bool(difficult) or text == IGNORED_TEXT, text)


FORMAT = line_format(
    "rctw", "RCTW", '<image>.txt with lines of x1,y1,...,x4,y4,DIFFICULT,"TEXT"', _parse, lambda line, _: has_flag(line)
)
