"""`GeneratedPages`: pieces of forms, letters, receipts, screens and signs in real fonts, with a box for each word.

`scenes` has the kinds of record. Each has `layout` set `words` on a `sheet`, in the `fonts` that `styles` chooses and
among `marks` that are not text, and then adds `colours` and `wear`. All chance comes from one `random.Random`, whose
single draws cost a tenth of NumPy's. Only constants are cached, so no record depends on those before it.
"""

import hashlib
from random import Random

import numpy as np

from psenet.datasets.generated.scenes import SCENES, Scene
from psenet.datasets.generated.sheet import SIDE
from psenet.datasets.records import Entry, Instance, Records

DEFAULT_LENGTHS = {"train": 100_000, "val": 64, "test": 128}
#: Raise it when the pictures change, so that a run that resumes is told.
_VERSION = 1


class GeneratedPages(Records):
    """Records that are a pure function of the split and the index."""

    format = "GeneratedPages"
    is_filler = True

    def __init__(self, split: str, length: int | None = None) -> None:
        self._split = split
        self._indices = range(length or DEFAULT_LENGTHS[split])

    def __len__(self) -> int:
        return len(self._indices)

    def entry(self, index: int) -> Entry:
        rng = Random(name := self.name(index))
        (draw,) = rng.choices(list(SCENES), list(SCENES.values()))
        scene = draw(rng)
        return Entry(name, scene.image, _instances(scene))

    def name(self, index: int) -> str:
        return f"{self._split}_page_{self._indices[index]}"

    def describe(self) -> str:
        return f"{len(self):,} generated pieces of pages ({self._split} split)"

    def fingerprint(self) -> str:
        return hashlib.sha256(f"GeneratedPages {_VERSION} {self._split} {len(self)}".encode()).hexdigest()


def _instances(scene: Scene) -> tuple[Instance, ...]:
    """Boxes end at the image's edge. A word of which too little is left to tell it by is ignored."""
    inside = scene.corners.clip(0, SIDE - 1).astype(np.float32)
    whole, left = np.ptp(scene.corners, axis=1), np.ptp(inside, axis=1)
    legible = (left >= 0.75 * whole.min(axis=1, keepdims=True)).all(axis=1)
    (x0, y0), (x1, y1) = (inside[:, 2] - inside[:, 0]).T, (inside[:, 3] - inside[:, 1]).T
    visible = (left.min(axis=1) >= 2) & (x0 * y1 - x1 * y0 >= 8)
    return tuple(Instance(inside[n], not legible[n], scene.texts[n]) for n in np.flatnonzero(visible).tolist())
