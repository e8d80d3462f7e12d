"""ICDAR 2015: a line `x1,y1,x2,y2,x3,y3,x4,y4,TEXT` for each word. The text may hold commas."""

import re

from psenet.datasets.formats.labels import IGNORED_TEXT, to_polygon
from psenet.datasets.formats.lines import GROUPED_NUMBER, leading_numbers, line_format, numbers_and_rest, separator_of
from psenet.datasets.formats.mlt import names_a_script
from psenet.datasets.formats.text import unquote
from psenet.datasets.records import Instance


def looks_like_points(text: str) -> bool:
    """Whether a transcription is rather the rest of a longer polygon, which this format would cut short."""
    fields = re.split(r"[,;\t]", text, maxsplit=3)
    return len(fields) > 2 and len(leading_numbers(fields)) >= 2 and not GROUPED_NUMBER.fullmatch(text)


def _parse(line: str) -> Instance:
    coordinates, rest = numbers_and_rest(line, 8)
    text = unquote(rest)
    return Instance(to_polygon(coordinates), text == IGNORED_TEXT, text)


def _typical(line: str, word: Instance) -> bool:
    rest = numbers_and_rest(line, 8)[1]
    runs_on = looks_like_points(rest if separator_of(line) else ",".join(rest.split()))
    return not (runs_on or names_a_script(line) or rest.startswith("####"))


FORMAT = line_format("icdar2015", "ICDAR 2015", "gt_<image>.txt with lines of x1,y1,...,x4,y4,TEXT", _parse, _typical)
