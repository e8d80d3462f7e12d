"""The one path from an image to polygons."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from psenet.configs.schema import TestConfig
from psenet.models.postprocess import Detection, decode
from psenet.models.preprocess import resize_for_test, to_input


@dataclass(frozen=True)
class Predictor:
    #: Maps normalised float32 (1, 3, H, W) to logits (1, maps, H / 4, W / 4).
    network: Callable[[np.ndarray], np.ndarray]
    short_size: int
    config: TestConfig

    def __call__(self, image: np.ndarray) -> list[Detection]:
        """`image` is uint8 (height, width, 3) RGB."""
        resized = resize_for_test(image, self.short_size)
        logits = self.network(to_input(resized))[0]
        return decode(logits, resized.shape[:2], image.shape[:2], self.config)
