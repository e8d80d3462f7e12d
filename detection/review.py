"""`review.json`: what the latest evaluation got wrong, in a form that needs neither the model nor the data."""

import base64
import bisect
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from psenet.configs.schema.data import PER_IMAGE
from psenet.datasets.images import decode_image
from psenet.datasets.records import Record, Records
from psenet.datasets.scoring.mistakes import sort_mistakes
from psenet.datasets.scoring.protocols import Matching
from psenet.datasets.text_sizes import text_height
from psenet.detection.samples import short_size_for
from psenet.launcher.runs.checkpoint import Damaged
from psenet.system import files
from psenet.system.outages import patiently

#: Version 1 had no `mistakes`, and marked merges and splits as misses and false alarms.
FORMAT_VERSION = 2

Kind = Literal["hit", "miss", "false_alarm", "merged", "split", "ignored"]
#: As RGB. They stay apart for the colour-blind, and show on most photographs.
COLOURS: dict[Kind, tuple[int, int, int]] = {
    "hit": (0, 214, 160),
    "miss": (255, 59, 78),
    "false_alarm": (255, 196, 0),
    "merged": (190, 110, 255),
    "split": (40, 150, 255),
    "ignored": (160, 168, 180),
}


@dataclass(frozen=True)
class Mark:
    """A hit or a false alarm outlines a detection, and the others a label."""

    kind: Kind
    #: x, y in the image's own pixels.
    polygon: list[list[float]]
    text: str


@dataclass(frozen=True)
class Picture:
    name: str
    hmean: float
    #: Of the image, not of its thumbnail.
    width: int
    height: int
    #: A JPEG file in base64, with nothing drawn on it.
    thumbnail: str
    marks: list[Mark]


@dataclass(frozen=True)
class SizeBand:
    """The words from this height up to that of the next band, in pixels at `short_size`."""

    least: int
    words: int
    found: int


@dataclass(frozen=True)
class Review:
    split: str
    step: int
    images: int
    short_size: int | str
    sizes: list[SizeBand]
    #: The lowest-scoring images that have a mistake, worst first.
    worst: list[Picture]
    #: How many marks of each kind all the images have.
    mistakes: dict[Kind, int] = field(default_factory=dict)


def write_review(path: Path, review: Review) -> None:
    with files.writing_to(path), files.replacing(path) as file:
        file.write(encode_review(review))


def encode_review(review: Review) -> bytes:
    return json.dumps({"format_version": FORMAT_VERSION, **asdict(review)}).encode()


def read_review(path: Path) -> Review | None:
    """None if there is no such file. Raises `Damaged` if there is one that this release cannot use."""
    try:
        content = json.loads(path.read_bytes())
        if (version := content.pop("format_version")) not in (1, FORMAT_VERSION):
            raise Damaged(f"{path} has format_version {version}, which takes a newer psenet to read")
        sizes = [SizeBand(int(band["least"]), int(band["words"]), int(band["found"])) for band in content["sizes"]]
        short_size = PER_IMAGE if content["short_size"] == PER_IMAGE else int(content["short_size"])
        worst = list(map(_parse_picture, content["worst"]))
        mistakes = {kind: int(count) for kind, count in content.get("mistakes", {}).items() if kind in COLOURS}
        return Review(
            str(content["split"]), int(content["step"]), int(content["images"]), short_size, sizes, worst, mistakes
        )
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Damaged(f"{path} is damaged or cannot be read") from error


def _parse_picture(saved: dict[str, Any]) -> Picture:
    marks = [
        Mark(mark["kind"], [[float(x), float(y)] for x, y in mark["polygon"]], str(mark["text"]))
        for mark in saved["marks"]
        if mark["kind"] in COLOURS
    ]
    width, height = int(saved["width"]), int(saved["height"])
    return Picture(str(saved["name"]), float(saved["hmean"]), width, height, str(saved["thumbnail"]), marks)


WORST_IMAGES = 12
#: The first images of the split, which dashboards show at every evaluation so that progress can be seen.
SAMPLE_IMAGES = 4
#: Where each band of text heights starts.
_BANDS = (0, 8, 12, 16, 24, 32, 48, 64, 96)
_THUMBNAIL_SIDE = 960
_JPEG_QUALITY = 75

#: What one rank saw. It fits JSON.
Share = dict[str, Any]


class _Seen(NamedTuple):
    """Sorts worst first: by hmean, and then by the number of mistakes."""

    hmean: float
    minus_mistakes: int
    position: int
    marks: list[tuple[Kind, list[list[float]], str]]


class Reviewer:
    def __init__(self, short_size: int | str) -> None:
        self._short_size = short_size
        self._mistakes = Counter[Kind]()
        self._words, self._found = [0] * len(_BANDS), [0] * len(_BANDS)
        self._worst: list[_Seen] = []
        self._samples: list[_Seen] = []

    def see(self, index: int, record: Record, polygons: Sequence[NDArray], matching: Matching) -> None:
        scale = short_size_for(record, self._short_size) / min(record.image.shape[:2])
        missed = set(matching.misses)
        marks = list(_marks(record, polygons, matching))
        self._mistakes.update(kind for kind, _, _ in marks)
        for position, word in enumerate(record.instances):
            if not word.ignore:
                band = bisect.bisect_right(_BANDS, text_height(word.polygon) * scale) - 1
                self._words[band] += 1
                self._found[band] += position not in missed

        mistakes = len(matching.misses) + len(matching.false_alarms)
        seen = _Seen(matching.counts.hmean, -mistakes, index, [])
        if mistakes:
            bisect.insort(self._worst, seen)
            del self._worst[WORST_IMAGES:]
        if index < SAMPLE_IMAGES:
            self._samples.append(seen)
        if seen in self._worst or seen in self._samples:
            seen.marks.extend(
                (kind, np.round(np.asarray(polygon, float), 1).tolist(), text) for kind, polygon, text in marks
            )

    def share(self) -> Share:
        counts = {"words": self._words, "found": self._found, "mistakes": dict(self._mistakes)}
        return counts | {"worst": self._worst, "samples": self._samples}

    def review(self, shares: Sequence[Share], records: Records, split: str, step: int) -> Review:
        words, found = (np.sum([share[key] for share in shares], axis=0).tolist() for key in ("words", "found"))
        sizes = [SizeBand(*band) for band in zip(_BANDS, words, found, strict=True)]
        worst = sorted(_Seen(*seen) for share in shares for seen in share["worst"])[:WORST_IMAGES]
        pictures = [_picture(seen, records) for seen in worst]
        mistakes = {kind: sum(share["mistakes"].get(kind, 0) for share in shares) for kind in COLOURS}
        return Review(split, step, len(records), self._short_size, sizes, pictures, mistakes)

    @staticmethod
    def samples(shares: Sequence[Share], records: Records) -> Iterator[Picture]:
        """Reads no image until it is asked for one."""
        samples = [_Seen(*seen) for share in shares for seen in share["samples"]]
        return (_picture(seen, records) for seen in sorted(samples, key=lambda seen: seen.position))


def _marks(record: Record, polygons: Sequence[NDArray], matching: Matching) -> Iterator[tuple[Kind, NDArray, str]]:
    """In the order to draw them, so that mistakes lie on top."""
    words = record.instances
    yield from (("ignored", word.polygon, word.text) for word in words if word.ignore)
    yield from (("hit", polygons[detection], words[word].text) for word, detection in matching.hits)
    mistakes = sort_mistakes(polygons, words, matching)
    yield from (("miss", words[word].polygon, words[word].text) for word in mistakes.missed)
    yield from (("merged", words[word].polygon, words[word].text) for word in mistakes.merged)
    yield from (("split", words[word].polygon, words[word].text) for word in mistakes.split)
    yield from (("false_alarm", polygons[detection], "") for detection in mistakes.false_alarms)


def _picture(seen: _Seen, records: Records) -> Picture:
    record = patiently(lambda: records[seen.position])
    height, width = record.image.shape[:2]
    scale = min(1, _THUMBNAIL_SIDE / max(height, width))
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    pixels = cv2.cvtColor(cv2.resize(record.image, size, interpolation=cv2.INTER_AREA), cv2.COLOR_RGB2BGR)
    jpeg = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1]
    marks = [Mark(*mark) for mark in seen.marks]
    return Picture(record.name, seen.hmean, width, height, base64.b64encode(jpeg.tobytes()).decode(), marks)


def draw_marks(picture: Picture) -> bytes:
    """The thumbnail with its marks drawn on it, as a JPEG file."""
    pixels = decode_image(base64.b64decode(picture.thumbnail), picture.name)
    scale = pixels.shape[1] / picture.width
    for mark in picture.marks:
        points = np.rint(np.array(mark.polygon) * scale).astype(np.int32)
        cv2.polylines(pixels, [points], True, COLOURS[mark.kind], 2, cv2.LINE_AA)
    return cv2.imencode(".jpg", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, 85])[1].tobytes()
