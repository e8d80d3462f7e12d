"""`review.json`: what the latest evaluation got wrong, in a form that needs neither the model nor the data."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from psenet.launcher.checkpoints import storage
from psenet.launcher.checkpoints.checkpoint import Damaged

FORMAT_VERSION = 1

Kind = Literal["hit", "miss", "false_alarm", "ignored"]
#: As RGB. They stay apart for the colour-blind, and show on most photographs.
COLOURS: dict[Kind, tuple[int, int, int]] = {
    "hit": (0, 214, 160),
    "miss": (255, 59, 78),
    "false_alarm": (255, 196, 0),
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
    short_size: int
    sizes: list[SizeBand]
    #: The lowest-scoring images that have a mistake, worst first.
    worst: list[Picture]


def write_review(path: Path, review: Review) -> None:
    with storage.writing_to(path):
        storage.save_text(path, json.dumps({"format_version": FORMAT_VERSION, **asdict(review)}))


def read_review(path: Path) -> Review | None:
    """None if there is no such file. Raises `Damaged` if there is one that this release cannot use."""
    try:
        content = json.loads(path.read_bytes())
        if (version := content.pop("format_version")) != FORMAT_VERSION:
            raise Damaged(f"{path} has format_version {version}, which takes a newer psenet to read")
        sizes = [SizeBand(int(band["least"]), int(band["words"]), int(band["found"])) for band in content["sizes"]]
        step, images, short_size = (int(content[key]) for key in ("step", "images", "short_size"))
        return Review(str(content["split"]), step, images, short_size, sizes, [*map(_picture, content["worst"])])
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise Damaged(f"{path} is damaged or cannot be read") from error


def _picture(saved: dict[str, Any]) -> Picture:
    marks = [
        Mark(mark["kind"], [[float(x), float(y)] for x, y in mark["polygon"]], str(mark["text"]))
        for mark in saved["marks"]
        if mark["kind"] in COLOURS
    ]
    width, height = int(saved["width"]), int(saved["height"])
    return Picture(str(saved["name"]), float(saved["hmean"]), width, height, str(saved["thumbnail"]), marks)
