"""FUNSD: a JSON file for each page, whose `form` has fields, and each field `words` with a `box`."""

from typing import Any

from psenet.datasets.files import File
from psenet.datasets.formats.json_values import box_of, descend, has_key, parse_json, text_of
from psenet.datasets.formats.labels import IGNORED_TEXT, Format, Reading, box, gather, named_image
from psenet.datasets.formats.text import read_text
from psenet.datasets.records import Instance


def _read(file: File) -> Reading:
    words = descend(parse_json(read_text(file)), ("form", "words"), parse_word, "", file)
    yield from gather(named_image(file), words, file)


def parse_word(word: Any) -> Instance:
    """A field has a `box` too, which is that of all its words together."""
    polygon, text = box(*box_of(word, "box")), text_of(word, "text")
    return Instance(polygon, text in ("", IGNORED_TEXT), text)


FORMAT = Format(
    name="funsd",
    title="FUNSD",
    looks_like="<image>.json with form",
    suffixes=(".json",),
    recognises=has_key("form", value=r"\["),
    read=_read,
)
