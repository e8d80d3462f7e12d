"""CTW1500: a line of 32 integers for each word. A box comes first, then 14 points as offsets from its top left."""

import numpy as np

from psenet.datasets.formats.labels import LabelError, shown, to_polygon
from psenet.datasets.formats.lines import leading_numbers, line_format, numbers_and_rest, split_fields
from psenet.datasets.records import Instance

_SLACK_PIXELS = 3


def fills_its_box(line: str) -> bool:
    """Whether the points reach all four sides of the box, which 16 plain points would not do by chance."""
    gaps = _gaps(line)
    return gaps is not None and bool((np.abs(gaps) <= _SLACK_PIXELS).all())


def _gaps(line: str) -> np.ndarray | None:
    """How far the points stay inside each side of the box."""
    fields = split_fields(line)
    numbers = leading_numbers(fields)
    if not len(numbers) == len(fields) == 32:
        return None
    points = to_polygon(numbers)
    return np.array([points[2:].min(axis=0), points[1] - points[0] - points[2:].max(axis=0)])


def _parse(line: str) -> Instance:
    numbers, rest = numbers_and_rest(line, 32, "numbers")
    if rest:
        raise LabelError(f"expected 32 numbers and no more, found {shown(rest)} after them")
    points = to_polygon(numbers)
    return Instance(points[2:] + points[0])


def _typical(line: str, _: Instance) -> bool:
    gaps = _gaps(line)
    return gaps is not None and bool((gaps >= -_SLACK_PIXELS).all())


FORMAT = line_format("ctw1500", "CTW1500", "<image>.txt with lines of a box and 14 offsets", _parse, _typical)
