"""Finds the image files that two splits have in common, and whether their labels agree."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from psenet.datasets.problems import Problem
from psenet.datasets.records import Records
from psenet.system.logs import counted


def shared_files(some: Records, many: Records) -> Iterator[tuple[int, int]]:
    """An index into each, wherever both lead to one file."""
    by_target, names = defaultdict(list), set()
    for index, path in _files(some):
        by_target[target := os.path.realpath(path)].append(index)
        names |= {path.name, os.path.basename(target)}
    for other, path in _files(many) if names else ():
        if path.name in names:  # resolving every path of a large set would take minutes on a network disk
            yield from ((index, other) for index in by_target.get(os.path.realpath(path), ()))


def mispairing(records: Records, train: Records, key: str) -> Problem | None:
    """Splits reuse file names, so with the wrong folder the labels of `key` still find images: the training ones."""
    agrees: dict[int, bool] = {}
    for index, other in shared_files(records, train):
        agrees[index] = agrees.get(index, False) or _boxes(records, index) == _boxes(train, other)
    if not (wrong := [index for index, same in agrees.items() if not same]):
        return None
    message = (
        f"{len(wrong):,} of its {counted(len(records), 'image')}, such as {records.image_file(wrong[0])}, "
        f"{'is a file' if len(wrong) == 1 else 'are files'} that training uses with other labels. "
        f"Give this split's own images with -o {key}.images=DIR."
    )
    return Problem(key, None, message)


def _files(records: Records) -> Iterator[tuple[int, Path]]:
    return ((index, path) for index in range(len(records)) if (path := records.image_file(index)))


def _boxes(records: Records, index: int) -> list[tuple[float, ...]]:
    """What stays the same when labels are written in another format or order."""
    polygons = (word.polygon.round() for word in records.entry(index).instances)
    return sorted((*polygon.min(axis=0), *polygon.max(axis=0)) for polygon in polygons)
