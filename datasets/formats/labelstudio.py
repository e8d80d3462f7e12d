"""Label Studio's JSON and JSON-MIN: a list of tasks, whose regions are in per cent of the image's size."""

import math
import re
from typing import Any
from urllib.parse import unquote

import numpy as np

from psenet.datasets.files import File
from psenet.datasets.formats.attributes import described_word, means_ignored
from psenet.datasets.formats.json_values import has_key, member, optional, parse_each, parse_json, polygon_of
from psenet.datasets.formats.labels import (
    Format,
    LabelError,
    Reading,
    box,
    gather,
    image_path,
    image_stem,
    number,
    shown,
    stated_size,
)
from psenet.datasets.formats.shapes import Polygon, checked, ellipse, outline, turned
from psenet.datasets.formats.text import read_start, read_text
from psenet.datasets.problems import Problem
from psenet.datasets.records import Instance

Region = dict[str, Any]

#: What the server puts before the path of a local file, an upload or a file in a bucket.
_SERVED = re.compile(r"(\w+://[^/]*)?(/data/local-files/\?d=|/data/upload/(\d+/)?|/)?")
_SHAPE_KEYS = ("points", "width", "radiusX", "rle", "vertices")
_has_results, _has_sizes = has_key("from_name", "was_cancelled"), has_key("original_width")


def _recognises(file: File) -> bool:
    return _has_results(file) or (_has_sizes(file) and read_start(file).lstrip().startswith("["))


def _read(file: File) -> Reading:
    document = parse_json(read_text(file))
    tasks = document if isinstance(document, list) else [document]
    for position, task in enumerate(parse_each(tasks, _parse_task, "tasks", file)):
        if isinstance(task, Problem):
            yield task
            continue
        image, versions = task
        if len(versions) != 1:
            fate = "only the ground truth, or else the last, is read" if versions else "it is left out"
            yield Problem(file.place, None, f"{image} has {len(versions)} annotations, so {fate}.", fatal=False)
        for regions in versions[-1:]:
            words = parse_each(regions, _parse_region, f"tasks[{position}].result", file)
            yield from gather(image, words, file, size=next(filter(None, map(_size, regions)), None))


def _parse_task(task: Any) -> tuple[str, list[list[Region]]]:
    """Its image, and the regions of each annotation that was not skipped."""
    if not (data := optional(task, "data", dict)):
        return _image(task), [_minimal_regions(task)]
    listed = optional(task, "completions" if "completions" in task else "annotations", list)
    results = [(optional(annotation, "result", list), annotation) for annotation in listed]
    results.sort(key=lambda pair: bool(pair[1].get("ground_truth")))
    return _image(data), [_regions(result) for result, annotation in results if not annotation.get("was_cancelled")]


def _image(data: dict[str, Any]) -> str:
    addresses = (value for key in ("ocr", "image", *data) if isinstance(value := data.get(key), str))
    for address in addresses:
        path = unquote(_SERVED.sub("", address, count=1).partition("?")[0])
        if image_stem(path) != path.rpartition("/")[2]:
            return image_path(path)
    raise LabelError(f"expected the address of an image, found {shown(data)}")


def _regions(results: list[Any]) -> list[Region]:
    """A region's shape, label and text are separate results with one `id`."""
    regions: dict[str, Region] = {}
    for position, result in enumerate(results):
        value = optional(result, "value", dict)  # a relation has none
        regions.setdefault(str(result.get("id", position)), {}).update(result | value)
    return [region for region in regions.values() if any(key in region for key in _SHAPE_KEYS)]


def _minimal_regions(task: dict[str, Any]) -> list[Region]:
    """JSON-MIN has no ids. It repeats a region's shape under each control, and lists the texts apart."""
    regions: dict[str, Region] = {}
    for values in task.values():
        for value in values if isinstance(values, list) else ():
            if isinstance(value, dict) and any(key in value for key in _SHAPE_KEYS):
                regions.setdefault(repr([value.get(key) for key in ("x", "y", "height", *_SHAPE_KEYS)]), {}).update(
                    value
                )
    texts = task.get("transcription")
    if len(texts := texts if isinstance(texts, list) else [texts]) != len(regions):
        return list(regions.values())
    return [{"text": text} | region for region, text in zip(regions.values(), texts, strict=True)]


def _size(region: Region) -> tuple[int, int] | None:
    return stated_size(region.get("original_width"), region.get("original_height"))


def _parse_region(region: Region) -> Instance:
    def texts(key: str) -> list[str]:
        return list(map(str, value if isinstance(value := region.get(key) or [], list) else [value]))

    labels = [label for key in region if key.endswith("labels") for label in texts(key)]
    attributes = {"text": " ".join(texts("text")), "ignore": any(map(means_ignored, labels + texts("choices")))}
    return described_word(_polygon(region), attributes, labels[0] if labels else "")


def _polygon(region: Region) -> Polygon:
    """A rectangle turns about its corner x, y, and in pixels."""
    if not (size := _size(region)):
        raise LabelError("expected the image's size as 'original_width' and 'original_height'")
    pixels = np.divide(size, 100)

    def pair(*names: str) -> Any:
        return pixels * [number(member(region, name), name) for name in names]

    if "points" in region:
        return outline(checked(pixels * polygon_of(region["points"])))
    if "rle" in region or "vertices" in region:
        raise LabelError("expected a rectangle, a polygon or an ellipse, found a brush mask or a path")
    start, angle = pair("x", "y"), math.radians(number(region.get("rotation") or 0, "rotation"))
    if "radiusX" in region:
        return turned(ellipse(start, pair("radiusX", "radiusY")), angle)
    if "height" not in region:  # a key point has the width of its mark
        return checked(start)
    end = start + pair("width", "height")
    return turned(box(*np.minimum(start, end), *np.maximum(start, end)), angle, start)


FORMAT = Format(
    name="labelstudio",
    title="Label Studio",
    looks_like="one JSON file with a list of tasks",
    suffixes=(".json",),
    per_image=False,
    upright=True,
    relative=True,
    recognises=_recognises,
    read=_read,
)
