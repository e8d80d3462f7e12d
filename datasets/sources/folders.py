"""What the names of folders say, and which folders around one may hold its images or its labels.

Splits, tasks and neighbouring data sets reuse file names, so matching names prove nothing: a wrong pair would train
without complaint and learn nothing. Hence folders named for different splits are never paired, and a choice between
equals is left to the user.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from psenet.datasets.files import File, folded, folder_files, subfolders
from psenet.errors import DataError

Kind = re.Pattern[str]

#: The words that say what a folder holds, and not whose it is.
LABELS = re.compile(r"(label|annotation|annot|anno|ann|gt|xml|json|txt)s?|ground|(ground)?truth|标注|标签")
IMAGES = re.compile(r"(image|img|photo|picture|pic|scan|frame|jpe?g|png)s?|jpegimages|图片|图像")
_SPLIT_WORD = re.compile(r"(train|test|val)(ing|id|idation)?(s|sets?|data|images?|imgs?|labels?|gts?)?")
_ALSO_VALIDATION = {"dev", "eval", "evaluation"}
_LEVELS_TO_MIRROR = 3


def split_of(names: Sequence[str]) -> str:
    """Train, val or test, by the last of the names that is named for one. Otherwise nothing."""
    for name in reversed(names):
        if splits := _splits(name) or ({"val"} if _ALSO_VALIDATION & set(_words(name)) else set()):
            return splits.pop() if len(splits) == 1 else ""
    return ""


def names_other_split(written: Sequence[str], folder: Path) -> bool:
    """Whether the folders of a path in the labels are named for a split that `folder` is not named for."""

    def nearest(names: Sequence[str]) -> set[str]:  # two levels, as in test/images
        return next(filter(None, map(_splits, reversed(names[-2:]))), set())

    return nearest(written) not in (set(), nearest(folder.parts))


def is_named_as(kind: Kind, *folders: Path) -> bool:
    return any(kind.fullmatch(word) for folder in folders for word in _words(folder.name))


def own_words(name: str) -> set[str]:
    """`day_2_labels` and `Day2Images` have the same."""
    return {word for word in _words(name) if not (LABELS.fullmatch(word) or IMAGES.fullmatch(word))}


def partners(path: Path, kind: Kind, fits: Callable[[Path], bool]) -> list[Path]:
    """The nearest folders that fit, around a folder or a file. Those that are named like it go before the others."""
    path = Path(os.path.abspath(path))  # so that "." has a name and a parent
    folder = path if path.is_dir() else path.parent
    split, words = _splits(path.name) or _splits(folder.name), own_words(path.name)
    for ring in _rings(folder, kind):
        found = [other for other in ring if _may_pair(split, _splits(other.name)) and fits(other)]
        if found:
            found = [other for other in found if split and _splits(other.name) == split] or found
            return [other for other in found if set() < own_words(other.name) <= words] or found
    return []


def _rings(folder: Path, kind: Kind) -> Iterator[list[Path]]:
    """The folders around one, nearest first."""
    inside, beside = children(folder), [other for other in children(folder.parent) if other != folder]
    yield inside
    yield [other for holder in inside if is_named_as(kind, holder) for other in children(holder)]
    yield [folder.parent, *beside]
    if is_named_as(LABELS, folder):  # annotations/instances_train.json beside images/train
        yield [other for holder in beside if is_named_as(kind, holder) for other in children(holder)]
    for branch in list(folder.parents)[:_LEVELS_TO_MIRROR]:  # labels/train beside images/train
        uncles = [uncle for uncle in children(branch.parent) if uncle != branch]
        of_kind = [uncle for uncle in uncles if is_named_as(kind, uncle)]
        of_kind = of_kind if is_named_as(IMAGES if kind is LABELS else LABELS, branch) else []
        by_split = branch == folder.parent and _SPLIT_WORD.fullmatch(folder.name.lower())
        tail = folder.relative_to(branch).parts
        for names in dict.fromkeys([tail, tail[-1:]]):
            yield [other for uncle in (uncles if by_split else of_kind) for other in _below(uncle, names)]
        yield of_kind if kind is IMAGES else []


def _below(folder: Path, names: Sequence[str]) -> list[Path]:
    if not names:
        return [folder]
    same = (child for child in children(folder) if folded(child.name) == folded(names[0]))
    return [found for child in same for found in _below(child, names[1:])]


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+|[^\0-\x7f]+", name)]


def _splits(name: str) -> set[str]:
    return {match[1] for word in _words(name) if (match := _SPLIT_WORD.fullmatch(word))}


def _may_pair(first: set[str], second: set[str]) -> bool:
    return not first or not second or first == second


def children(folder: Path) -> list[Path]:
    """A search passes folders that are none of the user's business, such as lost+found."""
    try:
        return subfolders(folder)
    except DataError:
        return []


def readable_files(folder: Path) -> list[File]:
    try:
        return folder_files(folder)
    except DataError:
        return []


def listed(paths: Iterable[object]) -> str:
    """The end of a message."""
    return "".join(f"\n  {path}" for path in paths)
