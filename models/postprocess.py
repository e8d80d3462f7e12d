"""From the pixels of each word to polygons in the original image."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from psenet.configs.schema import TestConfig
from psenet.models.outlines import OUTLINES

#: An image's height and width.
Size = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Detection:
    """One word that was found."""

    #: Float32 (n, 2): x and y in the original image's pixels, clockwise on screen and inside the image.
    polygon: np.ndarray
    #: From 0 to 1: how sure the network is of it.
    score: float
    #: Float32 (2,): the x and y of a step towards the top of its letters, so (0, -1) if it is upright. The shorter it
    #: is, the more doubt there is. None if the model does not tell.
    up: np.ndarray | None = field(default=None, kw_only=True, repr=False)
    #: What it says, if it has been read.
    text: str | None = field(default=None, kw_only=True)


class Instances(NamedTuple):
    """The pixels that belong to an instance, in raster order. Each field is (n,)."""

    ys: np.ndarray
    xs: np.ndarray
    #: From 1 up, with gaps where a seed was too small.
    labels: np.ndarray
    text_logits: np.ndarray
    #: Of the smallest kernel.
    seed_logits: np.ndarray


def mean_probabilities(labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """For each label from 0 to the highest, of the pixels that have it."""
    return np.bincount(labels, 1 / (1 + np.exp(-logits))) / np.bincount(labels).clip(min=1)


def trace(
    instances: Instances, scores: np.ndarray, input_size: Size, image_size: Size, config: TestConfig
) -> list[Detection]:
    """Outline the instances that score well enough. Their pixels are those of the image resized to `input_size`."""
    shape = OUTLINES[config.bbox_type]
    kept = {label: shape(runs) for label, runs in _runs(instances) if scores[label] >= config.min_score}
    if not kept:
        return []
    # All polygons move in one expression, since a page has thousands.
    scale = np.divide(image_size[::-1], input_size[::-1], dtype=np.float32)
    points = (np.concatenate(list(kept.values())) + 0.5) * scale - 0.5  # resizing aligns the centres of pixels
    points = points.clip(0, np.array(image_size[::-1], np.float32) - 1)
    ends = list(accumulate(map(len, kept.values()), initial=0))
    return [
        Detection(points[start:end], score)
        for (start, end), score in zip(pairwise(ends), scores[list(kept)].tolist(), strict=True)
    ]


def _runs(instances: Instances) -> Iterator[tuple[int, np.ndarray]]:
    """Each instance's label and its horizontal runs of pixels: int32 (runs, first and last, x and y)."""
    ys, xs, labels = instances[:3]
    if not labels.size:
        return
    breaks = np.flatnonzero((np.diff(xs) != 1) | (np.diff(ys) != 0) | (np.diff(labels) != 0))
    ends = np.stack([np.append(0, breaks + 1), np.append(breaks, len(xs) - 1)], axis=1)
    ends = ends[np.argsort(labels[ends[:, 0]], kind="stable")]
    present, starts = np.unique(labels[ends[:, 0]], return_index=True)
    runs = np.stack([xs[ends], ys[ends]], axis=2)
    for label, (start, end) in zip(present.tolist(), pairwise([*starts.tolist(), len(runs)]), strict=True):
        yield label, runs[start:end]
