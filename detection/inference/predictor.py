"""The one path from an image to polygons: scale and turn it, run the network on its tiles, and decode the logits."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from typing import Literal, NamedTuple, TypeVar

import cv2
import numpy as np

from psenet.configs.schema import Config, TestConfig
from psenet.datasets.text_sizes import text_height
from psenet.detection.inference.auto_scale import HIGHEST_TEXT, LOWEST_TEXT, choose_scale, first_scale, fit_to_print
from psenet.detection.inference.logits import Logits, Pass
from psenet.detection.inference.small_print import plan_look
from psenet.detection.inference.turning import choose_turns, turned, uprightness
from psenet.errors import ConfigError
from psenet.models.families import Family, family_of
from psenet.models.postprocess import Detection, Size
from psenet.models.preprocess import GRID, resize_for_test, to_input
from psenet.models.pse import PSE

T = TypeVar("T")
#: Maps normalised float32 (1, 3, H, W) to logits (1, maps, H / stride, W / stride). H and W are multiples of GRID.
Network = Callable[[np.ndarray], np.ndarray]
#: A multiple of every family's stride.
_CELL = 4

#: One pass takes up to the square of this many pixels, in any shape.
_TILE = 1280
#: The context that a tile has on each side of the part that is kept.
_MARGIN = 128

#: The length to give an image's short side, `native` to keep its own, or `auto` for one that suits its words.
ShortSize = int | Literal["native", "auto"]

_MIN_SHORT_SIZE = 32
#: Beyond this a tiny image's letters grow larger than any that were trained on.
_MAX_ZOOM = 4
#: A strip is a cutting from a picture, and its short side says nothing of the size of its text. It is
#: enlarged only until its long side is this many times `short_size`.
_MAX_ASPECT = 4
#: What decoding, which takes the whole image at once, can do in 4 GB. A 5000x7000 page has 35 million.
_MAX_PIXELS = 40_000_000
#: The pass for huge text has this share of the main one's scale.
_COARSE = 1 / 4


@dataclass(frozen=True)
class Predictor:
    network: Network
    short_size: ShortSize
    config: TestConfig
    family: Family = PSE()
    has_layout: bool = False
    finds_lines: bool = False

    @staticmethod
    def of(network: Network, short_size: ShortSize, config: Config) -> "Predictor":
        """For a `network` that was built from `config.model`."""
        model = config.model
        has_layout = model.detection_head.layout is True
        return Predictor(network, short_size, config.test_cfg, family_of(model), has_layout, model.unit == "lines")

    def __call__(self, image: np.ndarray) -> list[Detection]:
        """`image` is uint8 (height, width, 3) RGB."""
        return self.logits(image).decode(self.config)

    def logits(self, image: np.ndarray) -> Logits:
        return self._run(*self._prepare(image))

    def each(self, images: Iterable[np.ndarray], finish: Callable[[Logits], T]) -> Generator[T, None, None]:
        """`finish` of each image's logits. The next image is read, and the last finished, while the network runs.

        A second thread advances `images`, at most two past the result that is due, so pass a generator that
        reads files. A third calls `finish`, in the images' order. An error is raised in its image's turn.
        """
        with ThreadPoolExecutor(1, "reader") as reader, ThreadPoolExecutor(1, "decoder") as decoder:
            yield from _one_behind(
                decoder.submit(finish, self._run(scaled, image))
                for scaled, image in _one_ahead(map(self._prepare, images), reader)
            )

    def _prepare(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return rescale(image, self.short_size), image

    def _run(self, scaled: np.ndarray, image: np.ndarray) -> Logits:
        turns, first = self._upright(scaled, image.shape[:2])
        logits = Logits(first)
        if self.short_size == "auto":
            logits = self._at_all_sizes(turned(image, turns), first)
        return replace(logits, turns=turns)

    def _upright(self, scaled: np.ndarray, size: Size) -> tuple[int, Pass]:
        """The quarter turns after which the image is upright, and its pass then."""
        first = self._pass(scaled, size)
        turns = choose_turns(scaled, first.maps, partial(compute_logits, self.network)) if self.has_layout else 0
        if turns:
            second = self._pass(turned(scaled, turns), (size[1], size[0]) if turns % 2 else size)
            if uprightness(second.maps) > uprightness(first.maps):  # else only a part of it lies that way
                return turns, second
        return 0, first

    def _at_all_sizes(self, image: np.ndarray, first: Pass) -> Logits:
        """A pass at the scale that suits most words, and others for those that are far larger or smaller."""
        size = image.shape[:2]
        passes = {first.scale: first}

        def pass_at(scale: float) -> Pass:
            if scale not in passes:
                passes[scale] = self._pass(_resize(image, scale), size)
            return passes[scale]

        def heights_at(scale: float) -> np.ndarray:
            return np.array([text_height(word.polygon) for word in pass_at(scale).decode(self.config)])

        scale = choose_scale(size, first.scale, math.sqrt(_MAX_PIXELS / math.prod(size)), heights_at)
        logits = Logits(passes[scale])
        if min(size) * scale > 2 * HIGHEST_TEXT:
            logits = replace(logits, coarser=pass_at(scale * _COARSE))
        if scale < first.scale:
            logits = replace(logits, looks=((first,),))
        look = plan_look(image, max(scale, first.scale), self._well_seen(logits), _MAX_PIXELS)
        if look is None:
            return logits
        windows = tuple(
            self._pass(_resize(image[y : y + height, x : x + width], look.scale), (height, width), (x, y))
            for x, y, width, height in look.windows
        )
        return replace(logits, looks=(*logits.looks, windows), is_limited=look.is_limited)

    def _well_seen(self, logits: Logits) -> list[Detection]:
        """The words that their passes saw at a size that can be trusted."""
        passes = [logits.main, *(window for windows in logits.looks for window in windows)]
        return [
            word
            for one in passes
            for word in one.decode(self.config)
            if text_height(word.polygon) * one.scale >= LOWEST_TEXT
        ]

    def _pass(self, scaled: np.ndarray, size: Size, origin: tuple[int, int] = (0, 0)) -> Pass:
        maps = compute_logits(self.network, scaled)
        return Pass(maps, scaled.shape[:2], size, self.family, self.has_layout, origin, self.finds_lines)


def check_short_size(value: object, place: str) -> None:
    if value not in ("native", "auto") and not (isinstance(value, int) and value >= _MIN_SHORT_SIZE):
        raise ConfigError(
            f"{place} is {value!r}. Set it to {_MIN_SHORT_SIZE} pixels or more, or to 'native' or 'auto'."
        )


def rescale(image: np.ndarray, short_size: ShortSize) -> np.ndarray:
    """Resize a uint8 (height, width, 3) image for the network. Both sides become multiples of the logits' stride."""
    height, width = image.shape[:2]
    if short_size == "auto":
        scale = first_scale((height, width))
        scaled = _resize(image, scale)
        factor = fit_to_print(scaled)
        return scaled if factor == 1 else _resize(image, scale * factor)
    short, long = sorted((height, width))
    zoom = 1.0 if short_size == "native" else min(_MAX_ZOOM, max(1.0, _MAX_ASPECT * short_size / long))
    scale = min(zoom, math.sqrt(_MAX_PIXELS / (short * long)))
    if short_size != "native" and short_size / short <= scale:
        return resize_for_test(image, short_size)
    # Not stretched to a multiple of 32 as above, which could double the height of a strip's letters.
    return _resize(image, scale, smooth=False)


def _resize(image: np.ndarray, scale: float, smooth: bool = True) -> np.ndarray:
    """Without `smooth`, shrinking skips pixels, and with them the thin strokes of a fine scan."""
    size = [math.ceil(side * scale / _CELL) * _CELL for side in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if smooth and scale < 1 else cv2.INTER_LINEAR)


class _Span(NamedTuple):
    """Along one axis, in pixels: what a tile shows the network, and the part of that which is kept."""

    seen: slice
    kept: slice


def compute_logits(network: Network, image: np.ndarray) -> np.ndarray:
    """Float32 (maps, H / stride, W / stride) for uint8 (H, W, 3) RGB as `rescale` gives it, in bounded memory.

    A large image goes through in overlapping tiles, and each tile gives the logits of its middle. The logits are
    joined before any word is looked for, so a seam can neither cut a word nor find it twice, however long it is.
    Tiles start on the grid of the coarsest features, so a pixel's logits differ from those of one big pass only
    by what lies beyond the margin.
    """
    height, width = image.shape[:2]
    if height % GRID or width % GRID:
        image = cv2.copyMakeBorder(image, 0, -height % GRID, 0, -width % GRID, cv2.BORDER_REPLICATE)
    logits = None
    for row, column in product(_spans(*image.shape[:2]), _spans(*image.shape[1::-1])):
        seen = image[row.seen, column.seen]
        tile = network(to_input(seen))[0]
        stride = len(seen) // tile.shape[1]
        if logits is None:
            logits = np.empty((len(tile), image.shape[0] // stride, image.shape[1] // stride), np.float32)
        middle = tile[:, _cells(row.kept, stride, row.seen.start), _cells(column.kept, stride, column.seen.start)]
        logits[:, _cells(row.kept, stride), _cells(column.kept, stride)] = middle
    assert logits is not None
    return logits[:, : height // stride, : width // stride]


def _spans(length: int, across: int) -> list[_Span]:
    """Even cuts of one axis. The narrower the image is `across` it, the longer its tiles can be."""
    longest = _TILE**2 // min(across, _TILE) // GRID * GRID
    count = 1 if length <= longest else math.ceil(length / (longest - 2 * _MARGIN))
    cuts = [length // GRID * number // count * GRID for number in range(count + 1)]
    return [_Span(slice(max(start - _MARGIN, 0), stop + _MARGIN), slice(start, stop)) for start, stop in pairwise(cuts)]


def _cells(pixels: slice, stride: int, origin: int = 0) -> slice:
    return slice((pixels.start - origin) // stride, (pixels.stop - origin) // stride)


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
