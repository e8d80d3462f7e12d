"""ICDAR 2013: a line `left top right bottom "TEXT"` for each word, with or without commas."""

from psenet.datasets.formats import icdar2015
from psenet.datasets.formats.labels import IGNORED_TEXT, box
from psenet.datasets.formats.lines import GROUPED_NUMBER, leading_numbers, line_format, numbers_and_rest, split_fields
from psenet.datasets.formats.text import unquote
from psenet.datasets.records import Instance


def _parse(line: str) -> Instance:
    sides, rest = numbers_and_rest(line, 4)
    runs_on = len(leading_numbers(split_fields(line, maxsplit=8))) >= 7 and not rest.startswith('"')
    if runs_on and not GROUPED_NUMBER.fullmatch(rest):  # a quadrilateral among the boxes, whole or not
        return icdar2015.FORMAT.parse(line)
    text = unquote(rest).replace('\\"', '"')
    return Instance(box(*sides), text == IGNORED_TEXT, text)


def _typical(line: str, _: Instance) -> bool:
    return len(leading_numbers(split_fields(line))) <= 5  # the fifth is a text of digits


FORMAT = line_format(
    "icdar2013", "ICDAR 2013", 'gt_<image>.txt with lines of left top right bottom "TEXT"', _parse, _typical
)
