"""Finds the images that two splits have in common: as the same file, or renamed, rescaled or saved again."""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psenet.datasets.checking.report import Findings, SplitReport
from psenet.datasets.problems import Problem
from psenet.datasets.records import Records
from psenet.system.logs import counted

#: In grey levels. Saving an image again moves its thumbnail by less, and another word on it by more.
_TOLERANCE = 5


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


class Duplicates:
    """Remember all evaluation images first, and then compare each training image."""

    def __init__(self) -> None:
        self._images: list[tuple[str, NDArray[np.uint8], SplitReport]] = []

    def remember(self, findings: Findings, report: SplitReport) -> None:
        if findings.thumbnail is not None:
            self._images.append((findings.image, findings.thumbnail, report))

    def compare(self, findings: Findings) -> None:
        """Adds a warning to the report of each image that this one duplicates."""
        if findings.thumbnail is None or not self._images:
            return
        for position in self._tree.query_ball_point(_coarse(findings.thumbnail), _TOLERANCE, p=np.inf):
            image, thumbnail, report = self._images[position]
            if np.abs(thumbnail.astype(int) - findings.thumbnail).max() <= _TOLERANCE:
                message = f"it duplicates the training image {findings.image}, which flatters the score. Remove one."
                report.problems.append(Problem(image, None, message, fatal=False))

    @cached_property
    def _tree(self) -> Any:
        from scipy.spatial import KDTree  # slow to import, and training's quick check has no use for it

        return KDTree([_coarse(thumbnail) for _, thumbnail, _ in self._images])


def _coarse(thumbnail: NDArray[np.uint8]) -> NDArray[np.float64]:
    return thumbnail.reshape(4, 8, 4, 8).mean(axis=(1, 3)).ravel()
