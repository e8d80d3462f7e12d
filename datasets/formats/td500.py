"""MSRA-TD500: a line `index difficult x y width height radians` for each word, turned about its centre."""

import numpy as np

from psenet.datasets.formats.labels import LabelError, box, shown
from psenet.datasets.formats.lines import line_format, numbers_and_rest
from psenet.datasets.formats.shapes import turned
from psenet.datasets.records import Instance


def _parse(line: str) -> Instance:
    (_, difficult, x, y, width, height, radians), rest = numbers_and_rest(line, 7, "numbers")
    if rest:
        raise LabelError(f"expected 7 numbers and no more, found {shown(rest)} after them")
    if difficult not in (0, 1) or abs(radians) > 2 * np.pi:
        raise LabelError(f"expected a flag of 0 or 1 and an angle in radians, found {difficult:g} and {radians:g}")
    return Instance(turned(box(x, y, x + width, y + height), radians), ignore=bool(difficult))


FORMAT = line_format(
    "td500", "MSRA-TD500", "<image>.gt with lines of index difficult x y width height radians", _parse, None, (".gt",)
)
