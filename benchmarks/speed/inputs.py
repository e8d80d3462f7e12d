"""What the contenders work on: photographs, and the maps that a trained network would make of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import cv2
import numpy as np

from benchmarks.speed.settings import Settings
from psenet.datasets.records import Instance
from psenet.datasets.sources import open_split
from psenet.datasets.sources.layouts import LAYOUTS
from psenet.models.pse.targets import draw_targets

MAPS = 7
#: The height and width of an ICDAR 2015 photograph, and of the network's input for it.
PHOTOGRAPH, INPUT = (720, 1280), (736, 1312)
#: For each number of words, a page's lines and the words in each. 600 fill the network's input.
_PAGES = {60: (10, 6), 600: (30, 20), 6000: (100, 60)}
_LINE_PITCH, _WORD_PITCH, _WORD_HEIGHT = 24, 64, 18


class Photograph(NamedTuple):
    record: int
    path: str
    words: Sequence[Instance]


def photographs(settings: Settings, split: Literal["train", "test"], count: int) -> list[Photograph]:
    records = open_split(settings.config().data, split, seed=0)
    folder = Path(settings.data, LAYOUTS["PSENET_IC15"].splits[split][1])
    chosen = {index: records[index] for index in (len(records) * part // count for part in range(count))}
    return [Photograph(index, str(folder / Path(one.name).name), one.instances) for index, one in chosen.items()]


def photograph_logits(photograph: Photograph) -> np.ndarray:
    scale = np.divide(INPUT, PHOTOGRAPH)[::-1]
    return _drawn([word.polygon * scale for word in photograph.words], INPUT)


def page_logits(words: int, touching: bool) -> np.ndarray:
    """Lines of words of one height, so the page's area grows with their number. Touching words share a border."""
    lines, columns = _PAGES[words]
    rng = np.random.default_rng(0)
    polygons = []
    for line, column in np.ndindex(lines, columns):
        width = _WORD_PITCH if touching else rng.integers(36, 56)
        corner = 16 + column * _WORD_PITCH, 8 + line * _LINE_PITCH
        polygons.append(corner + np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * (width - 1, _WORD_HEIGHT - 1))
    return _drawn(polygons, (lines * _LINE_PITCH + 16, columns * _WORD_PITCH + 32))


def scenes(settings: Settings, words: int | None, touching: bool) -> list[np.ndarray]:
    """The logits of a page of so many `words`, or else of test photographs."""
    if words:
        return [page_logits(words, touching)]
    return [photograph_logits(photograph) for photograph in photographs(settings, "test", 15)]


def unpacked(masks: np.ndarray) -> np.ndarray:
    """From packed (..., 1, H, W) to float32 (..., 8, H, W): the training mask, the text and the kernels."""
    return np.unpackbits(masks, axis=-3, bitorder="little").astype(np.float32)


def logits_like(masks: np.ndarray) -> np.ndarray:
    """Float32 (maps, H / 4, W / 4) that follow packed targets (1, H, W), with a network's soft, uneven edges."""
    cover = np.stack([cv2.resize(one, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA) for one in unpacked(masks)])
    noise = np.random.default_rng(0).standard_normal(cover.shape[1:], np.float32)
    return 12 * (cover[1:] - 0.5) + 0.5 * noise


def _drawn(polygons: Sequence[np.ndarray], size: tuple[int, int]) -> np.ndarray:
    outline = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * size[::-1]
    words = [Instance(polygon.astype(np.float32)) for polygon in polygons]
    return logits_like(
        draw_targets(
            [word.polygon for word in words], [word.ignore for word in words], outline, size, MAPS, min_scale=0.4
        )
    )
