"""ArT and LSVT: one JSON object, from each image's stem to its words with `points` and `illegibility`."""

import re
from typing import Any

from psenet.datasets.files import File
from psenet.datasets.formats.attributes import described_word
from psenet.datasets.formats.json_values import entries, has_key, member, outline_of, parse_each, parse_json
from psenet.datasets.formats.labels import Format, Reading, gather, image_path
from psenet.datasets.formats.text import read_start, read_text
from psenet.datasets.records import Instance

_START = re.compile(r'\s*(?:(?://|```).*\n\s*)?\{\s*"[^"]*"\s*:\s*\[')
_has_points, _has_texts = has_key("points"), has_key("transcription", "illegibility")


def _recognises(file: File) -> bool:
    return _has_points(file) and _has_texts(file) and bool(_START.match(read_start(file)))


def _read(file: File) -> Reading:
    document = parse_json(read_text(file))
    for name, _ in entries(document):
        yield from gather(image_path(name), parse_each(member(document, name, list), _parse_word, name, file), file)


def _parse_word(word: Any) -> Instance:
    return described_word(outline_of(word, "points"), word)


FORMAT = Format(
    name="art",
    title="ArT or LSVT",
    looks_like="one JSON file with a list of points and transcription for each image",
    suffixes=(".json",),
    per_image=False,
    recognises=_recognises,
    read=_read,
)
