"""XFUND: FUNSD's fields for all pages in one JSON file, as the `document` of each of `documents`."""

from typing import Any

from psenet.datasets.files import File
from psenet.datasets.formats.funsd import parse_word
from psenet.datasets.formats.json_values import descend, has_key, member, parse_each, parse_json
from psenet.datasets.formats.labels import Format, Reading, gather, image_path, stated_size
from psenet.datasets.formats.text import read_text
from psenet.datasets.problems import Problem


def _read(file: File) -> Reading:
    pages = member(parse_json(read_text(file)), "documents", list)
    for position, image in enumerate(parse_each(pages, _parse_image, "documents", file)):
        if isinstance(image, Problem):
            yield image
        else:
            words = descend(pages[position], ("document", "words"), parse_word, f"documents[{position}]", file)
            yield from gather(image[0], words, file, size=image[1])


def _parse_image(page: Any) -> tuple[str, tuple[int, int] | None]:
    image = member(page, "img", dict)
    return image_path(member(image, "fname")), stated_size(image.get("width"), image.get("height"))


FORMAT = Format(
    name="xfund",
    title="XFUND",
    looks_like="one JSON file with documents",
    suffixes=(".json",),
    per_image=False,
    recognises=has_key("document", value=r"\["),
    read=_read,
)
