"""Total-Text: a `poly_gt_<image>.mat` for each image, whose `polygt` has a row for each word."""

from typing import Any

import numpy as np

from psenet.datasets.files import File
from psenet.datasets.formats.json_values import parse_each
from psenet.datasets.formats.labels import IGNORED_TEXT, Format, LabelError, Reading, gather, named_image, to_polygon
from psenet.datasets.formats.matlab import numbers_in, read_variables, strings_in
from psenet.datasets.records import Instance


def _read(file: File) -> Reading:
    [rows] = read_variables(file, "polygt")
    yield from gather(
        named_image(file), parse_each(np.atleast_2d(rows) if rows.size else [], _parse_row, "polygt", file), file
    )


def _parse_row(row: Any) -> Instance:
    """The columns are "x:", the x, "y:", the y, the text and the orientation, where # means ignore."""
    if len(row) < 6:
        raise LabelError(f"expected 6 columns, found {len(row)}")
    x, y = numbers_in(row[1]).ravel(), numbers_in(row[3]).ravel()
    if len(x) != len(y):
        raise LabelError(f"expected as many x as y, found {len(x)} and {len(y)}")
    ignore = strings_in(row[5]) == ["#"]
    text = IGNORED_TEXT if ignore else "".join(strings_in(row[4]))
    return Instance(to_polygon(np.column_stack([x, y]).ravel().tolist()), ignore, text)


FORMAT = Format(
    name="total_text",
    title="Total-Text",
    looks_like="poly_gt_<image>.mat with polygt",
    suffixes=(".mat",),
    recognises=lambda file: file.name.lower().endswith(".mat") and file.name.lower().startswith(("poly_gt_", "gt_")),
    read=_read,
)
