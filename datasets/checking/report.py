"""Examines each record's image, its polygons and whether they fit each other, and sums that up for a split."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from psenet.datasets.checking.duplicates import thumbnail
from psenet.datasets.formats.labels import shown
from psenet.datasets.formats.lines import MAX_SHARE
from psenet.datasets.images import Header
from psenet.datasets.problems import Problem
from psenet.datasets.records import Entry, Instance, Records
from psenet.datasets.sources.skipping import describe_failure
from psenet.datasets.text_sizes import text_height

#: Labelling tools let a point stray this far past the border.
_SLACK_PIXELS = 2
#: The network predicts at a quarter of its input's resolution, so lower words leave it no kernel to find.
MIN_TEXT_PIXELS = 6
#: No letter fits in less, so such labels were misread or are in other units.
_MIN_LABELLED_PIXELS = 2.5


@dataclass
class Findings:
    #: The image's path, or else the record's name.
    image: str
    is_file: bool = False
    problems: list[Problem] = field(default_factory=list)
    instances: Sequence[Instance] = ()
    #: The image's width and height, if it could be read.
    size: tuple[int, int] | None = None
    #: Its source's own, if that has one.
    short_size: int | None = None
    #: Of the words that are not ignored, in the image's pixels.
    heights: Sequence[float] = ()
    #: If the image was decoded.
    thumbnail: NDArray[np.float32] | None = None


def examine(records: Records, index: int, *, decode: bool) -> Findings:
    findings = Findings(records.name(index))
    try:
        entry = records.entry(index)
        findings.instances = entry.instances
        if isinstance(entry.image, Path):
            findings.image, findings.is_file = str(entry.image), True
        findings.problems += _shape_problems(entry)
        header = entry.header()
        if decode:
            findings.thumbnail = thumbnail(entry.load().image)
    except Exception as error:  # a user's class may raise anything
        message = describe_failure(findings.image, error).removeprefix(f"{findings.image}: ")
        findings.problems.append(Problem(findings.image, None, message))
        return findings
    findings.size, findings.short_size = header.size(entry.upright), entry.short_size
    findings.heights = [text_height(word.polygon) for word in entry.instances if not word.ignore]
    findings.problems += _placement_problems(entry, header)
    return findings


def _shape_problems(entry: Entry) -> Iterator[Problem]:
    if entry.instances and all(0 < word.polygon.max() <= MAX_SHARE for word in entry.instances):
        message = f"the words of {entry.name} all lie in its first pixel, as shares of its size would. Give pixels."
        yield Problem(entry.file or entry.name, entry.line, message)
        return
    for word in entry.instances:
        if len(word.polygon) < 3 or cv2.contourArea(cv2.convexHull(word.polygon)) < 1:
            yield _warning(entry, word, "has no area. Give it 3 or more points around the word, or remove it.")
        elif not shapely.is_simple(shapely.linearrings(word.polygon)):
            yield _warning(entry, word, "crosses itself. List its points in order around the word.")


def _placement_problems(entry: Entry, header: Header) -> Iterator[Problem]:
    width, height = size = header.size(entry.upright)
    outside = [word for word in entry.instances if _leaves(word, size)]
    if outside and not any(_leaves(word, header.size(not entry.upright)) for word in entry.instances):
        fit, setting = ("as it is stored", "ignore") if entry.upright else ("as its EXIF orientation turns it", "apply")
        message = f"the labels only fit {entry.name} {fit}. Set exif={setting} in its section of the config."
        is_certain = any((word.polygon.mean(axis=0) > size).any() for word in outside)
        yield Problem(entry.file or entry.name, entry.line, message, fatal=is_certain)
        return
    for word in outside:
        yield _warning(entry, word, f"reaches outside the {width}x{height} image. Check that it is this image's.")


def _leaves(word: Instance, size: tuple[int, int]) -> bool:
    return word.polygon.min() < -_SLACK_PIXELS or bool((word.polygon.max(axis=0) > np.add(size, _SLACK_PIXELS)).any())


def _warning(entry: Entry, word: Instance, fault: str) -> Problem:
    x, y = word.polygon[0]
    which = f"the polygon {f'of {shown(word.text)} ' if word.text else ''}at ({x:g}, {y:g})"
    where = "" if word.line or not entry.file else f" in {entry.name}"
    return Problem(entry.file or entry.name, word.line or entry.line, f"{which}{where} {fault}", fatal=False)


class SplitReport:
    def __init__(self, key: str, short_size: int | str, records: Records | None = None) -> None:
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
            self._heights.extend(findings.heights)
            short_size = findings.short_size or self.short_size
            if isinstance(short_size, int):  # else each image gets the scale that suits it
                self._scaled_heights.extend(height * short_size / min(findings.size) for height in findings.heights)
        if findings.is_file and findings.image in self._seen:
            message = "it is listed more than once, so it counts as several images. Keep one of them."
            self.problems.append(Problem(findings.image, None, message, fatal=False))
        self._seen.add(findings.image)

    def size_warnings(self) -> list[Problem]:
        if not self._heights:
            if not self.images or not self._has_no_words():
                return []
            message = "it has no words that are not ignored. Check the labels and their format."
            return [Problem(self.key, None, message, fatal=self.key == "data.train")]
        if (own := float(np.median(self._heights))) < _MIN_LABELLED_PIXELS:
            message = (
                f"half of the words are at most {own:.1f} pixels high in their own images, which no text is. "
                "Check the labels' format, and that their coordinates are in pixels."
            )
            return [Problem(self.key, None, message)]
        if not isinstance(self.short_size, int):
            return []
        median = float(np.median(self._scaled_heights))
        if median >= MIN_TEXT_PIXELS:
            return []
        message = (
            f"at short_size={self.short_size}, half of the words are at most {median:.1f} pixels high, and those "
            f"under {MIN_TEXT_PIXELS} cannot be detected. Raise {self.key}.short_size "
            f"to about {32 * round(self.short_size * 2 * MIN_TEXT_PIXELS / median / 32)}."
        )
        return [Problem(self.key, None, message, fatal=False)]

    def _has_no_words(self) -> bool:
        """Beyond those examined too, which may be a sample."""
        if self.instances > self.ignored or self.records is None or self.images == len(self.records):
            return self.instances == self.ignored
        return all(word.ignore for index in range(len(self.records)) for word in self.records.entry(index).instances)

    def summary(self) -> dict[str, Any]:
        """Text heights are the 5th, 50th and 95th percentiles, in pixels."""
        return {
            "format": None if self.records is None else self.records.format,
            "images": self.images,
            "instances": self.instances,
            "ignored": self.ignored,
            "images_without_text": self.without_text,
            "images_unchecked": 0 if self.records is None else int(self.records.unchecked().sum()),
            "text_height": _percentiles(self._heights),
            "scaled_text_height": _percentiles(self._scaled_heights),
        }


def _percentiles(values: "array[float]") -> list[float] | None:
    return [round(float(value), 1) for value in np.percentile(values, (5, 50, 95))] if values else None
