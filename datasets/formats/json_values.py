"""Parses JSON, and takes values of the expected kind out of it."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from psenet.datasets.files import File
from psenet.datasets.formats.labels import LabelError, shown, to_polygon
from psenet.datasets.formats.shapes import outline
from psenet.datasets.formats.text import read_start
from psenet.datasets.limits import MAX_DEPTH
from psenet.datasets.problems import Problem

T = TypeVar("T")

#: The closing quote is optional, so that an unfinished string is scanned only once.
_STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"?'
#: What editing by hand, or printing a Python list, leaves in a file.
_SLIPS = re.compile(rf"{_STRING}|,(?=\s*[\]}}])|True|False|None")
_MENDED = {",": "", "True": "true", "False": "false", "None": "null"}
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_WORDING: dict[type, str] = {list: "a list", dict: "an object"}


def parse_json(text: str) -> Any:
    if text.count("[") + text.count("{") > MAX_DEPTH and (depth := _depth(text)) > MAX_DEPTH:
        raise LabelError(f"expected JSON nested at most {MAX_DEPTH} deep, found {depth:,}")
    try:
        try:
            return json.loads(text, strict=False)
        except json.JSONDecodeError:
            return json.loads(_SLIPS.sub(lambda found: _MENDED.get(found[0], found[0]), text), strict=False)
    except json.JSONDecodeError as error:
        raise LabelError(f"this is not valid JSON ({error.msg}: column {error.colno})", error.lineno) from None
    except ValueError:
        raise LabelError("this JSON holds a number with thousands of digits") from None


def has_key(*keys: str, value: str = "") -> Callable[[File], bool]:
    """Recognises a JSON file by a key near its start. `value` is a pattern for what follows the key."""
    pattern = re.compile(rf'"({"|".join(keys)})"\s*:\s*{value}')
    return lambda file: file.name.lower().endswith((".json", ".jsonl")) and bool(pattern.search(read_start(file)))


def member(holder: Any, key: str, kind: type = object) -> Any:
    if not isinstance(holder, dict) or key not in holder:
        raise LabelError(f"expected an object with {key!r}, found {shown(holder)}")
    if not isinstance(holder[key], kind):
        raise LabelError(f"expected {key!r} to be {_WORDING[kind]}, found {shown(holder[key])}")
    return holder[key]


def text_of(holder: dict[str, Any], *keys: str) -> str:
    return next((str(holder[key]).strip() for key in keys if holder.get(key) is not None), "")


def optional(holder: Any, key: str, kind: type[T]) -> T:
    """A list or an object that tools may leave out, or write as null."""
    return kind() if isinstance(holder, dict) and not holder.get(key) else member(holder, key, kind)


def entries(document: Any) -> list[tuple[str, Any]]:
    if not isinstance(document, dict):
        raise LabelError(f"expected an object with an entry for each image, found {shown(document)}")
    return list(document.items())


def polygon_of(points: Any) -> NDArray[np.float32]:
    """From `[[x, y], ...]` or `[x, y, ...]`. Some tools write the numbers as strings."""
    try:
        if isinstance(points, list):
            paired = all(isinstance(point, list) for point in points)
            flat = [value for x, y in points for value in (x, y)] if paired else points
            return to_polygon([float(value) for value in flat])
    except LabelError:
        raise
    except (TypeError, ValueError, OverflowError):
        pass
    raise LabelError(f"expected points as [[x, y], ...], found {shown(points)}")


def outline_of(holder: Any, key: str) -> NDArray[np.float32]:
    return outline(polygon_of(member(holder, key)))


def box_of(holder: Any, key: str = "bbox") -> list[float]:
    """The four numbers under `key`, whose meaning differs between formats."""
    numbers = polygon_of(member(holder, key)).ravel().tolist()
    if len(numbers) != 4:
        raise LabelError(f"expected 4 numbers in {key!r}, found {len(numbers)}")
    return numbers


def parse_each(
    items: Iterable[Any], parse: Callable[[Any], T], name: str, file: File, line: int | None = None
) -> Iterator[T | Problem]:
    """Parses the items of the list or object called `name`. JSON is often one line, so a problem names the item."""
    for position, item in items.items() if isinstance(items, dict) else enumerate(items):
        try:
            yield parse(item)
        except LabelError as error:
            yield Problem(file.place, line, f"{name}[{position}]: {error}. Fix or remove it.")


def descend(
    holder: Any, keys: Sequence[str], parse: Callable[[Any], T], name: str, file: File
) -> Iterator[T | Problem]:
    """Parses the items of lists within lists, such as the `words` of the `lines` of `holder`."""
    name = f"{name}.{keys[0]}".lstrip(".")
    try:
        items = member(holder, keys[0], list)
    except LabelError as error:
        yield Problem(file.place, None, f"{name}: {error}. Fix or remove it.")
        return
    if len(keys) == 1:
        yield from parse_each(items, parse, name, file)
    else:
        for position, item in enumerate(items):
            yield from descend(item, keys[1:], parse, f"{name}[{position}]", file)


def _depth(text: str) -> int:
    brackets = re.sub(_STRING, "", text).encode(errors="ignore").translate(None, _ALL_BUT_BRACKETS)
    opens = np.isin(np.frombuffer(brackets, np.uint8), list(b"[{"))
    return int(np.cumsum(2 * opens.astype(np.int8) - 1, dtype=np.int32).max(initial=0))
