"""FUNSD: a JSON file for each page, whose `form` has fields, and each field `words` with a `box`."""

from collections.abc import Iterator
from typing import Any

from psenet.datasets.files import File
from psenet.datasets.formats.json_values import box_of, has_key, member, parse_each, parse_json, text_of
from psenet.datasets.formats.labels import IGNORED_TEXT, Format, Reading, box, gather, named_image
from psenet.datasets.formats.text import read_text
from psenet.datasets.problems import Problem
from psenet.datasets.records import Instance


def _read(file: File) -> Reading:
    fields = member(parse_json(read_text(file)), "form", list)
    yield from gather(named_image(file), words_of(fields, "form", file), file)


def words_of(fields: list[Any], name: str, file: File) -> Iterator[Instance | Problem]:
    """A field's own `box` is that of all its words together."""
    for position, words in enumerate(parse_each(fields, lambda field: member(field, "words", list), name, file)):
        if isinstance(words, Problem):
            yield words
        else:
            yield from parse_each(words, _parse_word, f"{name}[{position}].words", file)


def _parse_word(word: Any) -> Instance:
    polygon, text = box(*box_of(word, "box")), text_of(word, "text")
    return Instance(polygon, text in ("", IGNORED_TEXT), text)


FORMAT = Format(
    name="funsd",
    title="FUNSD",
    looks_like="<image>.json with form",
    suffixes=(".json",),
    recognises=has_key("form"),
    read=_read,
)
