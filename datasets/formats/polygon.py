"""Polygon text: a line `x1,y1,...,xn,yn,TEXT` for each word. Some sets write `####TEXT`."""

import re

from psenet.datasets.formats import ctw1500
from psenet.datasets.formats.labels import IGNORED_TEXT, LabelError, to_polygon
from psenet.datasets.formats.lines import GROUPED_NUMBER, leading_numbers, line_format, separator_of, split_fields
from psenet.datasets.formats.mlt import names_a_script
from psenet.datasets.formats.text import unquote
from psenet.datasets.limits import MAX_POINTS
from psenet.datasets.records import Instance

#: The 000 of 1,000. Nobody writes a coordinate so.
_PADDED = re.compile(r"0[0-9]{2}")


def _parse(line: str) -> Instance:
    fields = split_fields(line, maxsplit=2 * MAX_POINTS + 2)
    numbers = leading_numbers(fields)
    count = _coordinate_count(fields, len(numbers))
    text = unquote((separator_of(line) or " ").join(fields[count:])).removeprefix("####")
    return Instance(to_polygon(numbers[:count]), text == IGNORED_TEXT, text)


def _coordinate_count(fields: list[str], numbers: int) -> int:
    """Where the text starts, which may itself be a number."""
    for start in range(8, numbers - 1, 2):
        tail = fields[start : start + 6]
        if any(map(_PADDED.fullmatch, tail[1:3])) and GROUPED_NUMBER.fullmatch(",".join(tail)):
            return start
    if numbers % 2 and numbers < len(fields):
        raise LabelError(f"expected x and y for each point (quote a text that starts with a number), found {numbers}")
    return numbers - numbers % 2


def _typical(line: str, word: Instance) -> bool:
    """Triangles are no evidence, since a quadrilateral that lost a point looks the same."""
    priced = GROUPED_NUMBER.fullmatch(",".join(split_fields(line)[8:])) and len(word.polygon) == 5
    return len(word.polygon) >= 4 and not (priced or names_a_script(line) or ctw1500.fills_its_box(line))


FORMAT = line_format("polygon", "polygon text", "<image>.txt with lines of x1,y1,...,xn,yn,TEXT", _parse, _typical)
