"""What each stage of decoding left of an image that scored about nothing.

Looking costs a few more decodings, so only an even sample of the images is examined. It is chosen by index,
which makes it the same for any rank count.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from psenet.configs.schema import TestConfig
from psenet.datasets.records import Instance
from psenet.datasets.scoring import score_image
from psenet.detection.inference.logits import Logits

#: An hmean below this calls for an explanation.
NEAR_ZERO = 0.05
_SAMPLE_IMAGES = 32
_MAX_BOXES = 100


@dataclass(frozen=True)
class Evidence:
    """It fits JSON."""

    index: int
    width: int
    height: int
    #: The highest text probability, which is NaN if any is, and the share of the pixels that pass for text.
    peak: float
    text_share: float
    #: The seeds of any size, those that reach `min_area`, and the best score among the latter.
    seeds: int
    large_seeds: int
    best_score: float
    #: The words that are not ignored, and how many of them are found when the named thresholds are lifted.
    words: int
    found_without: dict[str, float]
    #: The detections, and how many of them do not lie on ignored text.
    detections: int
    counted: int
    #: Left, top, right and bottom of the widest words and detections, widest first.
    word_boxes: list[list[float]]
    detection_boxes: list[list[float]]


def in_sample(index: int, images: int) -> bool:
    return index % -(-images // _SAMPLE_IMAGES) == 0


def examine(
    index: int, logits: Logits, polygons: Sequence[NDArray], instances: Sequence[Instance], config: TestConfig
) -> Evidence:
    """`polygons` are what `config` makes of the logits."""
    any_score = logits.decode(replace(config, min_score=0))
    everything = logits.decode(replace(config, min_score=0, min_area=0))
    any_area = [found for found in everything if found.score >= config.min_score]
    lifted = {"min_score": any_score, "min_area": any_area, "both": everything}
    words, text = [word.polygon for word in instances if not word.ignore], logits.main.maps[0]
    threshold = logits.main.family.text_threshold(config)
    return Evidence(
        index=index,
        width=logits.image_size[1],
        height=logits.image_size[0],
        peak=float(1 + np.tanh(text.max() / 2)) / 2,
        text_share=float(np.mean(text > math.log(threshold / (1 - threshold)))),
        seeds=len(everything),
        large_seeds=len(any_score),
        best_score=max((found.score for found in any_score), default=0.0),
        words=len(words),
        found_without={
            name: score_image([found.polygon for found in kept], instances, config.protocol).recall_credit
            for name, kept in lifted.items()
        },
        detections=len(polygons),
        counted=score_image(polygons, instances).detections,
        word_boxes=_widest_boxes(words),
        detection_boxes=_widest_boxes(polygons),
    )


def _widest_boxes(polygons: Sequence[NDArray]) -> list[list[float]]:
    boxes = [[*polygon.min(axis=0).tolist(), *polygon.max(axis=0).tolist()] for polygon in polygons if len(polygon)]
    return sorted(boxes, key=lambda box: box[0] - box[2])[:_MAX_BOXES]
