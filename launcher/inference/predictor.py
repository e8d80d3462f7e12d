"""The one path from an image to polygons."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from psenet.configs.schema import TestConfig
from psenet.models.postprocess import Detection, decode
from psenet.models.preprocess import resize_for_test, to_input

T = TypeVar("T")
#: An image's height and width.
Size = tuple[int, int]


@dataclass(frozen=True)
class Predictor:
    #: Maps normalised float32 (1, 3, H, W) to logits (1, maps, H / 4, W / 4).
    network: Callable[[np.ndarray], np.ndarray]
    short_size: int
    config: TestConfig

    def __call__(self, image: np.ndarray) -> list[Detection]:
        """`image` is uint8 (height, width, 3) RGB."""
        inputs, size = self._prepare(image)
        return decode(self.network(inputs)[0], inputs.shape[2:], size, self.config)

    def many(self, images: Iterable[np.ndarray]) -> Iterator[list[Detection]]:
        """Like `map(self, images)`, but the next image is read and the last decoded while the network runs.

        A second thread advances `images`, at most two past the result that is due, so pass a generator that
        reads files. An error is raised in its image's turn, after the results of those before it.
        """
        with ThreadPoolExecutor(1, "reader") as reader, ThreadPoolExecutor(1, "decoder") as decoder:
            yield from _one_behind(
                decoder.submit(decode, self.network(inputs)[0], inputs.shape[2:], size, self.config)
                for inputs, size in _one_ahead(map(self._prepare, images), reader)
            )

    def _prepare(self, image: np.ndarray) -> tuple[np.ndarray, Size]:
        return to_input(resize_for_test(image, self.short_size)), image.shape[:2]


def _one_ahead(items: Iterator[T], thread: Executor) -> Iterator[T]:
    """Has `thread` fetch the next item while the caller works on this one."""

    def fetch() -> T | None:
        return next(items, None)

    upcoming = thread.submit(fetch)
    while (item := upcoming.result()) is not None:
        upcoming = thread.submit(fetch)
        yield item


def _one_behind(jobs: Iterator[Future[T]]) -> Iterator[T]:
    """Waits for each job's result only after the next job has been started."""
    job = next(jobs, None)
    while job:
        try:
            following = next(jobs, None)
        except Exception:
            yield job.result()
            raise
        yield job.result()
        job = following
