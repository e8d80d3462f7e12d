"""Runs a predictor over image files, and goes on past those that cannot be read."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from psenet.datasets.images import decode_image, read_encoded, read_header
from psenet.errors import DataError
from psenet.launcher.inference.predictor import Predictor
from psenet.models.postprocess import Detection


@dataclass(frozen=True, eq=False)
class Prediction:
    path: Path
    #: Uint8 (height, width, 3) RGB: the picture that the polygons lie in.
    image: np.ndarray
    #: Whether its EXIF orientation made it differ from the stored pixels.
    turned: bool
    detections: list[Detection]

    def to_json(self) -> dict[str, Any]:
        detections = [
            {"polygon": found.polygon.astype(int).tolist(), "score": round(found.score, 4)} for found in self.detections
        ]
        height, width = self.image.shape[:2]
        return {"image": str(self.path), "width": width, "height": height, "detections": detections}


def predict_files(predictor: Predictor, paths: Sequence[Path], upright: bool) -> Iterator[Prediction | str]:
    """For each path in order: its prediction, or the reason why it could not be read."""
    waiting: deque[tuple[Path, np.ndarray, bool] | str] = deque()

    def readable() -> Iterator[np.ndarray]:
        for path in paths:
            try:
                data = read_encoded(path)
                image = decode_image(data, str(path), upright=upright)
            except DataError as error:
                missing = isinstance(error.__cause__, FileNotFoundError)  # a folder may as well have been meant
                waiting.append(f"{path}: no such file or folder. Check the path." if missing else str(error))
            else:
                waiting.append((path, image, upright and read_header(data, str(path)).orientation != 1))
                yield image

    for detections in predictor.many(readable()):
        while isinstance(first := waiting.popleft(), str):
            yield first
        yield Prediction(*first, detections)
    yield from map(str, waiting)
