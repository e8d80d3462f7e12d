"""MMOCR: one JSON file, whose `data_list` has an `img_path` and `instances` for each image."""

from typing import Any

from psenet.datasets.files import File
from psenet.datasets.formats.attributes import described_word
from psenet.datasets.formats.json_values import (
    box_of,
    has_key,
    member,
    outline_of,
    parse_each,
    parse_json,
)
from psenet.datasets.formats.labels import Format, Reading, box, gather, image_path, stated_size
from psenet.datasets.formats.text import read_text
from psenet.datasets.problems import Problem
from psenet.datasets.records import Instance


def _read(file: File) -> Reading:
    images = member(parse_json(read_text(file)), "data_list", list)
    for position, parsed in enumerate(parse_each(images, _parse_image, "data_list", file)):
        if isinstance(parsed, Problem):
            yield parsed
        else:
            words = parse_each(parsed[1], _parse_word, f"data_list[{position}].instances", file)
            size = stated_size(images[position].get("width"), images[position].get("height"))
            yield from gather(parsed[0], words, file, size=size)


def _parse_image(image: Any) -> tuple[str, list[Any]]:
    return image_path(member(image, "img_path")), member(image, "instances", list)


def _parse_word(word: Any) -> Instance:
    has_only_box = isinstance(word, dict) and "bbox" in word and not word.get("polygon")
    return described_word(box(*box_of(word)) if has_only_box else outline_of(word, "polygon"), word)


FORMAT = Format(
    name="mmocr",
    title="MMOCR",
    looks_like="one JSON file with data_list",
    suffixes=(".json",),
    per_image=False,
    recognises=has_key("data_list"),
    read=_read,
)
