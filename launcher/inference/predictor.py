"""The one path from an image to polygons."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from psenet.configs.schema import TestConfig
from psenet.launcher.inference.order import in_reading_order
from psenet.launcher.inference.scaling import ShortSize, rescale
from psenet.launcher.inference.tiling import Network, compute_logits
from psenet.models.families import Family
from psenet.models.postprocess import Detection, Size
from psenet.models.pse import PSE

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Logits:
    """What the network made of one image. It can be decoded many times, with other thresholds."""

    #: Float32 (maps, h, w), at the family's stride. Map 0 is the text.
    maps: np.ndarray
    #: Of the image as the network saw it, and as it was given.
    input_size: Size
    image_size: Size
    family: Family = PSE()

    def decode(self, config: TestConfig) -> list[Detection]:
        """In reading order, and in whole pixels as result files have them, so what is scored is what is shipped."""
        found = self.family.decode(self.maps, self.input_size, self.image_size, config)
        return in_reading_order([Detection(np.rint(one.polygon), one.score) for one in found])


@dataclass(frozen=True)
class Predictor:
    network: Network
    short_size: ShortSize
    config: TestConfig
    family: Family = PSE()

    def __call__(self, image: np.ndarray) -> list[Detection]:
        """`image` is uint8 (height, width, 3) RGB."""
        return self.logits(image).decode(self.config)

    def logits(self, image: np.ndarray) -> Logits:
        return self._run(*self._prepare(image))

    def many(self, images: Iterable[np.ndarray]) -> Iterator[list[Detection]]:
        """Like `map(self, images)`, but the next image is read and the last decoded while the network runs.

        A second thread advances `images`, at most two past the result that is due, so pass a generator that
        reads files. An error is raised in its image's turn, after the results of those before it.
        """
        return self.each(images, lambda logits: logits.decode(self.config))

    def each(self, images: Iterable[np.ndarray], finish: Callable[[Logits], T]) -> Generator[T, None, None]:
        """`many`, with `finish` in place of decoding. One thread calls it, in the images' order."""
        with ThreadPoolExecutor(1, "reader") as reader, ThreadPoolExecutor(1, "decoder") as decoder:
            yield from _one_behind(
                decoder.submit(finish, self._run(scaled, size))
                for scaled, size in _one_ahead(map(self._prepare, images), reader)
            )

    def _prepare(self, image: np.ndarray) -> tuple[np.ndarray, Size]:
        return rescale(image, self.short_size), image.shape[:2]

    def _run(self, scaled: np.ndarray, image_size: Size) -> Logits:
        return Logits(compute_logits(self.network, scaled), scaled.shape[:2], image_size, self.family)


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
