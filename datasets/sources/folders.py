"""Finds the label folder and the image folder that a path stands for.

Training and test splits reuse file names, so matching names prove nothing: a wrong pair would train
without complaint and learn nothing. Hence folders named for different splits are never paired, and a
choice between equals is left to the user.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from psenet.datasets.files import folder_files, subfolders
from psenet.datasets.formats import known_formats
from psenet.datasets.formats.detection import fitting_formats
from psenet.datasets.images import IMAGE_SUFFIXES
from psenet.datasets.problems import Problem
from psenet.datasets.sources.strays import split_off_results
from psenet.errors import DataError

T = TypeVar("T")

_SEARCH_DEPTH = 3
_SPLIT_WORD = re.compile(r"(train|test|val)(ing|id|idation)?(s|sets?|data|images?|imgs?|labels?|gts?)?")


def find_label_folder(path: Path, key: str, format: str | None = None) -> Path:
    """`path` is the label folder itself, an image folder near it, or a folder above it."""
    if _holds_labels(path):
        return path
    found = [folder for folder in _descendants(path, _SEARCH_DEPTH) if _holds_labels(folder)]
    if not found and any(file.name.lower().endswith(tuple(IMAGE_SUFFIXES)) for file in folder_files(path)):
        found = _partners(path, _holds_labels)
    if len(found) > 1:
        raise DataError(
            f"{key}: {path} has several label folders. Give one of them, or to train on several, "
            f"list them in data.train.sources:{_listed(found)}"
        )
    if not found and format is None:
        raise DataError(
            f"{key}: found no label files for {path}. Give their folder, or name their format with --format "
            f"to see what is wrong with them. {known_formats()}"
        )
    return found[0] if found else path


def unread_subfolders(labels: Path) -> list[Problem]:
    """A warning for each folder of labels under `labels`, since only the files directly in it are read."""
    message = (
        f"its labels are left out: only those directly in {labels} are read. Move them, or list both in `sources`."
    )
    found = filter(_holds_labels, _descendants(labels, _SEARCH_DEPTH))
    return [Problem(str(folder), None, message, fatal=False) for folder in found]


def names_other_split(written: Sequence[str], folder: Path) -> bool:
    """Whether the folders of a path in the labels are named for a split that `folder` is not named for."""

    def nearest(names: Sequence[str]) -> set[str]:  # two levels, as in test/images
        return next(filter(None, (_splits(Path(name)) for name in reversed(names[-2:]))), set())

    return nearest(written) not in (set(), nearest(folder.parts))


def find_image_folder(labels: Path, holds_images: Callable[[Path], bool], example: str, key: str) -> Path:
    """The nearest folder around `labels`, a folder or a file, that holds their images."""
    if labels.is_dir():
        found = _partners(labels, holds_images)
    else:
        found = _partners(labels.parent, holds_images, _splits(labels))
    remedy = f"with --images or {key}.images"
    if not found:
        raise DataError(
            f"{key}: found no images, such as {example}, for the labels in {labels}. Give their folder {remedy}."
        )
    if len(found) > 1:
        raise DataError(
            f"{key}: several folders have images that the labels in {labels} name. "
            f"Give one of them {remedy}:{_listed(found)}"
        )
    return found[0]


def _partners(folder: Path, fits: Callable[[Path], bool], split: set[str] | None = None) -> list[Path]:
    """The nearest folders that fit. Those named for the same split go before those named for none."""
    folder = Path(os.path.abspath(folder))  # so that "." has a name and a parent
    split = split or _splits(folder)
    for ring in _rings(folder):
        found = [other for other in ring if _may_pair(split, _splits(other)) and fits(other)]
        if found:
            return [other for other in found if split and _splits(other) == split] or found
    return []


def _rings(folder: Path) -> Iterator[list[Path]]:
    """The folders around one, nearest first."""
    yield _children(folder)
    yield [folder.parent, *(other for other in _children(folder.parent) if other != folder)]
    if _SPLIT_WORD.fullmatch(folder.name.lower()):  # labels/train beside images/train
        cousins = (other for uncle in _children(folder.parent.parent) for other in _children(uncle))
        yield [other for other in cousins if other != folder and other.name.lower() == folder.name.lower()]


def _splits(folder: Path) -> set[str]:
    """Which of train, val and test a folder or a file is named for."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", folder.name)
    return {match[1] for word in words if (match := _SPLIT_WORD.fullmatch(word.lower()))}


def _may_pair(first: set[str], second: set[str]) -> bool:
    return not first or not second or first == second


def _descendants(folder: Path, depth: int) -> Iterator[Path]:
    for child in _children(folder):
        yield child
        if depth > 1:
            yield from _descendants(child, depth - 1)


def _children(folder: Path) -> list[Path]:
    return _unless_unreadable(subfolders, folder)


def _holds_labels(folder: Path) -> bool:
    return bool(fitting_formats(split_off_results(_unless_unreadable(folder_files, folder))[0]))


def _unless_unreadable(listing: Callable[[Path], Iterable[T]], folder: Path) -> list[T]:
    """The search passes folders that are none of the user's business, such as lost+found."""
    try:
        return list(listing(folder))
    except DataError:
        return []


def _listed(folders: Iterable[Path]) -> str:
    return "".join(f"\n  {folder}" for folder in folders)
