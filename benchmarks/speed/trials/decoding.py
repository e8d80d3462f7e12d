"""From maps to boxes."""

from collections.abc import Callable, Iterator, Sequence, Sized
from typing import TypeVar

import cv2
import numpy as np

from benchmarks.baseline import decoding as plain
from benchmarks.speed.inputs import scenes
from benchmarks.speed.settings import Measures, Settings
from psenet.configs.schema import TestConfig
from psenet.models.pse.decoding import decode

T = TypeVar("T")


def ours(settings: Settings, words: int | None = None, touching: bool = False) -> Iterator[Measures]:
    def to_boxes(logits: np.ndarray) -> Sized:
        return decode(logits, full_size(logits), full_size(logits), TestConfig())

    repeats = max(1, 3000 // (words or 3000))  # a small page is over too soon to time just once
    return rounds_of(settings, to_boxes, scenes(settings, words, touching) * repeats)


def baseline(settings: Settings, words: int | None = None, touching: bool = False) -> Iterator[Measures]:
    """It gets its maps at full size for nothing, while psenet's time includes the upsampling."""
    maps = [
        np.stack([cv2.resize(one, full_size(logits)[::-1]) for one in logits])
        for logits in scenes(settings, words, touching)
    ]
    return rounds_of(settings, lambda full: plain.decode(full, full.shape[1:]), maps)


def full_size(logits: np.ndarray) -> tuple[int, int]:
    return 4 * logits.shape[1], 4 * logits.shape[2]


def rounds_of(settings: Settings, to_boxes: Callable[[T], Sized], items: Sequence[T]) -> Iterator[Measures]:
    counts: list[int] = []
    while True:
        seconds = settings.seconds_each(lambda item: counts.append(len(to_boxes(item))), items)
        yield {"seconds": seconds, "boxes": sum(counts) / len(counts)}
