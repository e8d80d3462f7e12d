"""Finds a word's text, and whether it is ignored, among the attributes that tools and their users give a shape."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from psenet.datasets.formats.labels import IGNORED_TEXT, LabelError, shown
from psenet.datasets.formats.shapes import Polygon
from psenet.datasets.records import Instance

TEXT_KEYS = ("transcription", "text", "utf8string", "transcript", "ocr", "word", "content", "value")
#: As an attribute that is set, or as a category.
_IGNORING = frozenset({"ignore", "ignored", "illegible", "illegibility", "unreadable", "dontcare", "donotcare"})
_IGNORING_FLAGS = _IGNORING | {"iscrowd", "difficult"}
_FLAGS = {"": False, "0": False, "0.0": False, "false": False, "no": False, "none": False, "unspecified": False}
_FLAGS |= {"1": True, "1.0": True, "true": True, "yes": True}


@lru_cache(maxsize=1024)
def plain(name: str) -> str:
    """`X_min`, `xMin` and `x min` are one name."""
    return re.sub(r"[\W_]", "", name).lower()


def means_ignored(category: str) -> bool:
    return category == IGNORED_TEXT or plain(category) in _IGNORING


def described_word(polygon: Polygon, attributes: Mapping[str, Any], category: str = "") -> Instance:
    values = {plain(key): value for key, value in attributes.items() if value is not None}
    texts = (str(values[key]).strip() for key in TEXT_KEYS if isinstance(values.get(key), str | int | float))
    text = next(filter(None, texts), "")
    marks = [_flag(values, key) for key in values if key in _IGNORING_FLAGS]
    illegible = values.get("legibility") == "illegible" or ("legible" in values and not _flag(values, "legible"))
    ignore = any(marks) or illegible or text == IGNORED_TEXT or means_ignored(category)
    return Instance(polygon, ignore, text, category=category)


def _flag(values: Mapping[str, Any], key: str) -> bool:
    if (flag := _FLAGS.get(str(values[key]).strip().lower())) is None:
        raise LabelError(f"expected {key!r} to be true or false, found {shown(values[key])}")
    return flag
