"""Pieces of labelled photographs, to hang signs on."""

from random import Random

import cv2
import numpy as np
from numpy.typing import NDArray

from psenet.datasets.generated import views
from psenet.datasets.generated.sheet import SIDE
from psenet.datasets.records import Instance, Records

#: Decoding a photograph costs more than all the rest of a record, so pieces of up to so many are kept, as JPEG.
_PHOTOGRAPHS, _PIECES = 1000, 3
#: The range of a piece's side over its photograph's short side.
_SHARE = (0.35, 0.65)

_Piece = tuple[NDArray[np.uint8], tuple[Instance, ...]]


class Backdrops:
    def __init__(self, photographs: Records) -> None:
        self._photographs = photographs
        self._pieces: dict[int, list[_Piece]] = {}

    def choose(self, rng: Random) -> _Piece:
        """A fresh (SIDE, SIDE, 3) RGB image, with the words that it already has."""
        count = min(len(self._photographs), _PHOTOGRAPHS)
        index = rng.randrange(count) * len(self._photographs) // count
        if index not in self._pieces:
            record, cutter = self._photographs[index], Random(index)
            self._pieces[index] = [_cut(cutter, record.image, record.instances) for _ in range(_PIECES)]
        data, words = rng.choice(self._pieces[index])
        return np.asarray(cv2.imdecode(data, cv2.IMREAD_COLOR)), words


def _cut(rng: Random, image: NDArray[np.uint8], words: tuple[Instance, ...]) -> _Piece:
    """A word that the edge runs through is ignored."""
    height, width = image.shape[:2]
    side = max(round(min(height, width) * rng.uniform(*_SHARE)), 1)
    x, y = rng.randint(0, width - side), rng.randint(0, height - side)
    method = cv2.INTER_AREA if side > 1.5 * SIDE else cv2.INTER_LINEAR
    piece = cv2.resize(image[y : y + side, x : x + side], (SIDE, SIDE), interpolation=method)
    kept = []
    for word in words:
        points = (word.polygon - (x - 0.5, y - 0.5)) * (SIDE / side) - 0.5
        inside = points.clip(0, SIDE - 1)
        if (inside == points).all():
            kept.append(Instance(points.astype(np.float32), word.ignore, word.text))
        elif np.ptp(inside, axis=0).min() >= 2:
            kept.append(Instance(views.rectangle(*inside.min(axis=0), *inside.max(axis=0)).astype(np.float32), True))
    return np.asarray(cv2.imencode(".jpg", piece, [cv2.IMWRITE_JPEG_QUALITY, 88])[1]), tuple(kept)
