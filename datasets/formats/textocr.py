"""TextOCR and COCO-Text: one JSON file, whose `imgs` and `anns` are objects by id."""

from dataclasses import replace
from typing import Any

from psenet.datasets.files import File
from psenet.datasets.formats import coco
from psenet.datasets.formats.attributes import described_word
from psenet.datasets.formats.json_values import box_of, has_key, member, outline_of, parse_json
from psenet.datasets.formats.labels import Format, Reading, box
from psenet.datasets.formats.text import read_text
from psenet.datasets.records import Instance


def _read(file: File) -> Reading:
    document = parse_json(read_text(file))
    listed = member(document, "imgs", dict).items()
    images = {key: {"id": key} | image if isinstance(image, dict) else image for key, image in listed}
    yield from coco.join(images, member(document, "anns", dict), _parse_word, ("imgs", "anns"), file)


def _parse_word(annotation: Any) -> list[Instance]:
    """COCO-Text says `legibility`. TextOCR gives an illegible word the text `.`."""
    member(annotation, "image_id")
    if key := next((key for key in ("points", "mask", "polygon") if annotation.get(key)), None):
        polygon = outline_of(annotation, key)
    else:
        x, y, width, height = box_of(annotation)
        polygon = box(x, y, x + width, y + height)
    word = described_word(polygon, annotation)
    return [replace(word, ignore=True) if word.text == "." and "legibility" not in annotation else word]


FORMAT = Format(
    name="textocr",
    title="TextOCR or COCO-Text",
    looks_like="one JSON file with imgs and anns",
    suffixes=(".json",),
    per_image=False,
    names_splits=True,
    recognises=has_key("imgs", "anns", "imgToAnns", value=r"\{"),
    read=_read,
)
