"""What the network made of one image. It can be decoded many times, with other thresholds."""

from dataclasses import dataclass, field, replace

import cv2
import numpy as np

from psenet.configs.schema import TestConfig
from psenet.detection.inference.merging import with_larger, with_smaller
from psenet.detection.inference.reading_order import in_reading_order
from psenet.models import layout
from psenet.models.families import Family
from psenet.models.postprocess import Detection, Size
from psenet.models.pse import PSE

#: A find within so many of the network's pixels of a window's edge may go on beyond it.
_EDGE = 12
#: A `seed_score` that parts close words would break the long, thin kernel of a line.
_LINE_SEED = 0.5
#: The direction of text that is only taken to be upright.
_NO_EVIDENCE = np.array([0, -0.1], np.float32)


@dataclass(frozen=True, eq=False)
class Pass:
    """The network's output for an image, or for a window of it, at one scale."""

    #: Float32 (maps, h, w), at the family's stride. Map 0 is the text.
    maps: np.ndarray
    #: Of the window as the network saw it, and in the image's pixels.
    input_size: Size
    size: Size
    family: Family = PSE()
    has_layout: bool = False
    #: The x and y of the window in the image.
    origin: tuple[int, int] = (0, 0)
    #: Whether the model was trained on lines, and not on words.
    finds_lines: bool = False
    _decoded: dict[tuple[TestConfig, bool], list[Detection]] = field(default_factory=dict, init=False, repr=False)

    @property
    def scale(self) -> float:
        return max(self.input_size) / max(self.size)

    def decode(self, config: TestConfig, lines: bool = False) -> list[Detection]:
        """What the model finds, or the `lines` of its layout. Choosing the scale has decoded most passes already."""
        lines = self.has_layout and (lines or self.finds_lines)
        unfiltered = replace(config, min_score=0)
        if (unfiltered, lines) not in self._decoded:
            maps = self.maps[layout.LINES] if lines else self.maps
            settings = replace(unfiltered, kernel_num=2, seed_score=_LINE_SEED) if lines else unfiltered
            found = self.family.decode(maps, self.input_size, self.size, settings)
            self._decoded[unfiltered, lines] = list(map(self._in_image, found))
        return [found for found in self._decoded[unfiltered, lines] if found.score >= config.min_score]

    def _in_image(self, found: Detection) -> Detection:
        up = _mean_within(found.polygon, self.maps[layout.UP], self.size) if self.has_layout else None
        return Detection(np.rint(found.polygon) + np.array(self.origin, np.float32), found.score, up=up)


@dataclass(frozen=True, eq=False)
class Logits:
    """All the passes saw the image after so many quarter `turns` anticlockwise. What is decoded is turned back."""

    main: Pass
    turns: int = 0
    #: For text that is too large for the main pass.
    coarser: Pass | None = None
    #: For text that is too small for it. Each look has windows at one scale, which is finer than the one before.
    looks: tuple[tuple[Pass, ...], ...] = ()
    #: Whether there is print that a limit kept too small to be found.
    is_limited: bool = False
    _decoded: dict[TestConfig, list[Detection]] = field(default_factory=dict, init=False, repr=False)

    @property
    def image_size(self) -> Size:
        height, width = self.main.size
        return (width, height) if self.turns % 2 else (height, width)

    def decode(self, config: TestConfig) -> list[Detection]:
        """In reading order, and in whole pixels as result files have them, so what is scored is what is shipped."""
        if config not in self._decoded:
            self._decoded[config] = in_reading_order(self.merged(config))
        return self._decoded[config]

    @property
    def finds_lines(self) -> bool:
        return self.main.finds_lines

    @property
    def knows_lines(self) -> bool:
        return self.finds_lines or self.main.has_layout

    def learnt_lines(self, config: TestConfig) -> list[Detection]:
        """In no order, from a model that `knows_lines`."""
        return self.merged(config, lines=True)

    def merged(self, config: TestConfig, lines: bool = False) -> list[Detection]:
        """What all the passes find, in no order."""
        found, scale = self.main.decode(config, lines), self.main.scale
        if self.coarser:
            found = with_larger(found, scale, self.coarser.decode(config, lines))
        for windows in self.looks:
            finer = [one for window in windows for one in window.decode(config, lines) if not self._is_cut(one, window)]
            found = with_smaller(found, scale, finer)
            scale = windows[0].scale
        across, down = sum((one.up for one in found if one.up is not None), np.zeros(2))
        if down > abs(across):  # it looks upside down, but looked no better after a half turn
            found = [replace(one, up=_NO_EVIDENCE) for one in found]
        return list(map(self._turned_back, found)) if self.turns else found

    def _is_cut(self, found: Detection, window: Pass) -> bool:
        """Whether it reaches an edge of the window that lies inside the image. Then it is a piece of something."""
        start = np.array(window.origin)
        end = start + window.size[::-1]
        reach = _EDGE / window.scale
        at_start = (start > 0) & (found.polygon.min(axis=0) < start + reach)
        at_end = (end < self.main.size[::-1]) & (found.polygon.max(axis=0) > end - reach)
        return bool((at_start | at_end).any())

    def _turned_back(self, found: Detection) -> Detection:
        polygon, up = found.polygon, found.up
        height, width = self.main.size
        for side in (height, width, height)[: self.turns]:
            polygon = np.stack([side - 1 - polygon[:, 1], polygon[:, 0]], axis=1)
            up = None if up is None else np.array([-up[1], up[0]])
        return replace(found, polygon=polygon, up=up)


def _mean_within(polygon: np.ndarray, maps: np.ndarray, image_size: Size) -> np.ndarray:
    """Of each of the maps (n, h, w). The polygon is in the image's pixels."""
    cells = (polygon * np.divide(maps.shape[:0:-1], image_size[::-1])).astype(np.int32)
    left, top, width, height = cv2.boundingRect(cells)
    window = maps[:, top : top + height, left : left + width]
    inside = cv2.fillPoly(np.zeros(window.shape[1:], np.uint8), [cells], 1, offset=(-left, -top))
    return np.array([cv2.mean(plane, inside)[0] for plane in window], np.float32)
