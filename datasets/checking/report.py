"""Sums up the findings of one split."""

from array import array
from typing import Any

import numpy as np

from psenet.datasets.checking.findings import Findings
from psenet.datasets.problems import Problem
from psenet.datasets.records import Records

#: The network predicts at a quarter of its input's resolution, so lower words leave it no kernel to find.
MIN_TEXT_PIXELS = 6


class SplitReport:
    def __init__(self, key: str, short_size: int, records: Records | None = None) -> None:
        self.key, self.short_size = key, short_size
        #: None if the split could not be opened.
        self.records = records
        self.problems: list[Problem] = []
        self.images = self.instances = self.ignored = self.without_text = 0
        self._heights, self._scaled_heights = array("f"), array("f")
        self._seen: set[str] = set()

    def add(self, findings: Findings) -> None:
        ignored = sum(word.ignore for word in findings.instances)
        self.images += 1
        self.instances += len(findings.instances)
        self.ignored += ignored
        self.without_text += ignored == len(findings.instances)
        self.problems += findings.problems
        if findings.size:
            scale = self.short_size / min(findings.size)
            self._heights.extend(findings.heights)
            self._scaled_heights.extend(height * scale for height in findings.heights)
        if findings.is_file and findings.image in self._seen:
            message = "it is labelled more than once, so each copy lacks the other's words. Join the labels."
            self.problems.append(Problem(findings.image, None, message, fatal=False))
        self._seen.add(findings.image)

    def size_warnings(self) -> list[Problem]:
        if not self._heights:
            message = "it has no words that are not ignored. Check the labels and their format."
            return [Problem(self.key, None, message, fatal=False)] if self.images else []
        median = float(np.median(self._scaled_heights))
        if median >= MIN_TEXT_PIXELS:
            return []
        message = (
            f"at short_size={self.short_size}, half of the words are at most {median:.1f} pixels high, and those "
            f"under {MIN_TEXT_PIXELS} cannot be detected. Raise {self.key}.short_size"
        )
        if median >= 0.5:
            message += f" to about {32 * round(self.short_size * 2 * MIN_TEXT_PIXELS / median / 32)}."
        else:
            message += ", or check that the coordinates are in pixels."
        return [Problem(self.key, None, message, fatal=False)]

    def summary(self) -> dict[str, Any]:
        """Text heights are the 5th, 50th and 95th percentiles, in pixels."""
        return {
            "format": None if self.records is None else self.records.format,
            "images": self.images,
            "instances": self.instances,
            "ignored": self.ignored,
            "images_without_text": self.without_text,
            "text_height": _percentiles(self._heights),
            "scaled_text_height": _percentiles(self._scaled_heights),
        }


def _percentiles(values: "array[float]") -> list[float] | None:
    return [round(float(value), 1) for value in np.percentile(values, (5, 50, 95))] if values else None
