"""Examines one record: its image, its polygons, and whether they fit each other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
import shapely
from numpy.typing import NDArray

from psenet.datasets.formats.labels import shown
from psenet.datasets.formats.lines.icdar2015 import looks_like_points
from psenet.datasets.images import Header
from psenet.datasets.problems import Problem
from psenet.datasets.records import Entry, Instance, Records
from psenet.datasets.sources.skipping import describe_failure
from psenet.datasets.text_sizes import text_height

#: Labelling tools let a point stray this far past the border.
_SLACK_PIXELS = 2
_THUMBNAIL = (32, 32)


@dataclass
class Findings:
    #: The image's path, or else the record's name.
    image: str
    is_file: bool = False
    problems: list[Problem] = field(default_factory=list)
    instances: Sequence[Instance] = ()
    #: The image's width and height, if it could be read.
    size: tuple[int, int] | None = None
    #: Of the words that are not ignored, in the image's pixels.
    heights: Sequence[float] = ()
    #: In grey, if the image was decoded.
    thumbnail: NDArray[np.uint8] | None = None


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
            grey = cv2.cvtColor(entry.load().image, cv2.COLOR_RGB2GRAY)
            findings.thumbnail = cv2.resize(grey, _THUMBNAIL, interpolation=cv2.INTER_AREA)
    except Exception as error:  # a user's class may raise anything
        message = describe_failure(findings.image, error).removeprefix(f"{findings.image}: ")
        findings.problems.append(Problem(findings.image, None, message))
        return findings
    findings.size = header.size(entry.upright)
    findings.heights = [text_height(word.polygon) for word in entry.instances if not word.ignore]
    findings.problems += _placement_problems(entry, header)
    return findings


def _shape_problems(entry: Entry) -> Iterator[Problem]:
    for word in entry.instances:
        if len(word.polygon) < 3 or cv2.contourArea(cv2.convexHull(word.polygon)) < 1:
            yield _warning(entry, word, "has no area. Give it 3 or more points around the word, or remove it.")
        elif not shapely.is_simple(shapely.linearrings(word.polygon)):
            yield _warning(entry, word, "crosses itself. List its points in order around the word.")
        if len(word.polygon) == 4 and "," in word.text and looks_like_points(word.text):
            yield _warning(entry, word, "has a text that looks like more points. If it is, use --format polygon.")


def _placement_problems(entry: Entry, header: Header) -> Iterator[Problem]:
    width, height = size = header.size(entry.upright)
    outside = [word for word in entry.instances if _leaves(word, size)]
    if outside and not any(_leaves(word, header.size(not entry.upright)) for word in entry.instances):
        fit, setting = ("as it is stored", "ignore") if entry.upright else ("as its EXIF orientation turns it", "apply")
        message = f"the labels only fit {entry.name} {fit}. Set exif={setting} in its section of the config."
        yield Problem(entry.file or entry.name, entry.line, message, fatal=False)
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
