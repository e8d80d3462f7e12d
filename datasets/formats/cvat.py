"""CVAT for images 1.1: one XML file, with the shapes of each `image`."""

import math
import re
from dataclasses import replace

from psenet.datasets.files import File
from psenet.datasets.formats.attributes import described_word
from psenet.datasets.formats.json_values import polygon_of
from psenet.datasets.formats.labels import (
    Format,
    LabelError,
    Reading,
    box,
    gather,
    image_path,
    number,
    shown,
    stated_size,
)
from psenet.datasets.formats.shapes import Polygon, checked, ellipse, run_outlines, turned
from psenet.datasets.formats.xml_values import Element, has_tag, parse_elements, parse_xml
from psenet.datasets.problems import Problem
from psenet.datasets.records import Instance


def _read(file: File) -> Reading:
    root = parse_xml(file)
    if tracks := root.all("track"):
        message = 'it has the tracks of a video. Export the task as "CVAT for images".'
        yield Problem(file.place, tracks[0].line, message)
    images = root.all("image")
    for image, path in zip(images, parse_elements(images, _parse_path, file), strict=True):
        if isinstance(path, Problem):
            yield path
            continue
        facts = image.attributes
        words = parse_elements((shape for shape in image.children if shape.tag != "tag"), _parse_shape, file)
        size = stated_size(facts.get("width"), facts.get("height"))
        yield from gather(path, words, file, image.line, size=size, split=facts.get("subset", ""))


def _parse_path(image: Element) -> str:
    """A project's export has a folder of images for each subset."""
    name, subset = image_path(image.attributes.get("name")), image.attributes.get("subset")
    return image_path(f"{subset}/{name}") if subset else name


def _parse_shape(shape: Element) -> list[Instance]:
    own = {attribute.attributes.get("name", ""): attribute.text for attribute in shape.all("attribute")}
    angle = math.radians(number(shape.attributes.get("rotation", 0), "rotation"))
    label = shape.attributes.get("label", "")
    return [replace(described_word(turned(part, angle), own, label), line=shape.line) for part in _polygons(shape)]


def _polygons(shape: Element) -> list[Polygon]:
    match shape.tag:
        case "box":
            return [box(*shape.numbers("xtl", "ytl", "xbr", "ybr"))]
        case "polygon" | "polyline" | "points":  # those with no area are for the checker to report
            return [polygon_of(re.split(r"[,;]", shape.attributes.get("points", "").strip("; ")))]
        case "ellipse":
            return [ellipse(shape.numbers("cx", "cy"), shape.numbers("rx", "ry"))]
        case "mask":
            if not re.fullmatch(r"[0-9, ]*", runs := shape.attributes.get("rle", "")) or re.search(r"[0-9]{10}", runs):
                raise LabelError(f"expected 'rle' to be run lengths, found {shown(runs)}")
            width, height = map(int, shape.numbers("width", "height"))
            parts = run_outlines(list(map(int, runs.replace(",", " ").split())), width, height)
            return [checked(part + shape.numbers("left", "top")) for part in parts]
    raise LabelError("expected a box, a polygon, an ellipse or a mask")


FORMAT = Format(
    name="cvat",
    title="CVAT",
    looks_like="one XML file with annotations, as CVAT for images",
    suffixes=(".xml",),
    per_image=False,
    upright=True,
    names_splits=True,
    recognises=has_tag("annotations"),
    read=_read,
)
