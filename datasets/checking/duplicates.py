"""Finds evaluation images that are also training images, even if they were renamed, rescaled or saved again."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psenet.datasets.checking.findings import Findings
from psenet.datasets.checking.report import SplitReport
from psenet.datasets.problems import Problem

#: In grey levels. Saving an image again moves its thumbnail by less, and another word on it by more.
_TOLERANCE = 5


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
