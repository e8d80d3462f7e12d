"""COCO: one JSON file with `images`, and `annotations` that have a `segmentation` or only a `bbox`."""

from typing import Any

from psenet.datasets.files import File
from psenet.datasets.formats.json_values import (
    box_of,
    flag_of,
    has_key,
    member,
    parse_each,
    parse_json,
    polygon_of,
    text_of,
)
from psenet.datasets.formats.labels import IGNORED_TEXT, Format, LabelError, Reading, box, gather, image_path, shown
from psenet.datasets.formats.text import read_text
from psenet.datasets.problems import Problem
from psenet.datasets.records import Instance


def _read(file: File) -> Reading:
    document = parse_json(read_text(file))
    images, annotations = member(document, "images", list), member(document, "annotations", list)
    paths: dict[str, str] = {}
    for image in parse_each(images, _parse_image, "images", file):
        if isinstance(image, Problem):
            yield image
        elif paths.setdefault(*image) != image[1]:
            raise LabelError(f"{paths[image[0]]} and {image[1]} both have the id {image[0]}")

    words: dict[str, list[Instance | Problem]] = {image_id: [] for image_id in paths}
    for position, parsed in enumerate(parse_each(annotations, _parse_words, "annotations", file)):
        image_id = text_of(annotations[position], "image_id") if isinstance(annotations[position], dict) else ""
        if image_id in words:
            words[image_id] += [parsed] if isinstance(parsed, Problem) else parsed
        else:
            message = f"annotations[{position}]: no image has the id {shown(image_id)}. Mend or remove it."
            yield Problem(file.place, None, message)
    for image_id, path in paths.items():
        yield from gather(path, words[image_id], file)


def _parse_image(image: Any) -> tuple[str, str]:
    return str(member(image, "id")), image_path(member(image, "file_name"))


def _parse_words(annotation: Any) -> list[Instance]:
    """A word for each part of the segmentation. A run-length mask, as crowds have, stands for its box."""
    member(annotation, "image_id")
    parts = annotation.get("segmentation")
    if isinstance(parts, list) and any(parts):
        is_one_polygon = not isinstance(parts[0], list) or len(parts[0]) == 2 < len(parts)
        polygons = [polygon_of(part) for part in ([parts] if is_one_polygon else parts)]
    else:
        x, y, width, height = box_of(annotation)
        polygons = [box(x, y, x + width, y + height)]
    text = text_of(annotation, "transcription", "text", "utf8_string")
    ignore = flag_of(annotation, "iscrowd") or flag_of(annotation, "ignore") or text == IGNORED_TEXT
    return [Instance(polygon, ignore, text) for polygon in polygons]


FORMAT = Format(
    name="coco",
    title="COCO",
    looks_like="one JSON file with images and annotations",
    suffixes=(".json",),
    per_image=False,
    recognises=has_key("file_name", "image_id"),
    read=_read,
)
