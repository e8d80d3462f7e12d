"""LabelMe: a JSON file for each image, with `imagePath` and `shapes`."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psenet.datasets.files import File
from psenet.datasets.formats.json_values import has_key, member, parse_each, parse_json, polygon_of, text_of
from psenet.datasets.formats.labels import (
    IGNORED_TEXT,
    Format,
    LabelError,
    Reading,
    box,
    gather,
    image_path,
    shown,
    to_polygon,
)
from psenet.datasets.formats.text import read_text
from psenet.datasets.problems import Problem
from psenet.datasets.records import Instance
from psenet.system.logs import counted

_recognises = has_key("shapes", "imagePath", "imageData")
#: Points and lines have no area. They are kept as they are, for the checker to report.
_OUTLINES = ("polygon", "oriented_rectangle", "rotation", "linestrip", "line", "point", "points")
_CIRCLE = np.exp(2j * np.pi * np.arange(16) / 16).view(float).reshape(-1, 2)


def _read(file: File) -> Reading:
    document = parse_json(read_text(file))
    if not _recognises(file) and not (isinstance(document, dict) and "shapes" in document):
        yield Problem(file.place, None, "it has no 'shapes', so the file is passed over.", fatal=False)
        return
    shapes = member(document, "shapes", list)
    image = image_path(document["imagePath"]) if document.get("imagePath") else os.path.splitext(file.name)[0]
    yield from gather(image, parse_each(shapes, _parse_shape, "shapes", file), file)


def _parse_shape(shape: Any) -> Instance:
    points, text = polygon_of(member(shape, "points")), text_of(shape, "label")
    return Instance(_outline(points, shape.get("shape_type") or "polygon"), text == IGNORED_TEXT, text)


def _outline(points: NDArray[np.float32], kind: object) -> NDArray[np.float32]:
    if kind == "rectangle" and len(points) == 2:  # any two opposite corners
        return box(*points.min(axis=0), *points.max(axis=0))
    if kind == "circle" and len(points) == 2:  # the centre, and a point on the rim
        return to_polygon((points[0] + np.linalg.norm(points[1] - points[0]) * _CIRCLE).ravel().tolist())
    if kind in _OUTLINES or (kind == "rectangle" and len(points) == 4):
        return points
    found = f"{shown(kind)} with {counted(len(points), 'point')}"
    raise LabelError(f"expected a polygon, a rectangle or a circle, found {found}")


FORMAT = Format(
    name="labelme",
    title="LabelMe",
    looks_like="<image>.json with imagePath and shapes",
    suffixes=(".json",),
    upright=True,
    recognises=_recognises,
    read=_read,
)
