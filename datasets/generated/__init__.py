"""Made-up training data in real fonts: `GeneratedPages` for documents, and `GeneratedSigns` for photographs.

`scenes` has the kinds of page. Each has `layout` set `words` on a `sheet`, in one of the `scripts`, in the `typefaces`
that `styles` chooses, and among `marks` that are not text. It then adds `colours` and `wear`. `signs` hangs small
sheets on `backdrops`.

All chance comes from one `random.Random`, whose single draws cost a tenth of NumPy's. Only constants are cached, so no
record depends on those before it.
"""

import hashlib
from random import Random

import numpy as np
from numpy.typing import NDArray

from psenet.datasets.generated import colours, scripts, signs, typefaces
from psenet.datasets.generated.backdrops import Backdrops
from psenet.datasets.generated.scenes import SCENES, Scene
from psenet.datasets.generated.sheet import SIDE
from psenet.datasets.records import Entry, Instance, Records

DEFAULT_LENGTHS = {"train": 100_000, "val": 64, "test": 128}
#: Raise it when the pictures change, so that a run that resumes is told.
_VERSION = 2


class _Generated(Records):
    """Each record's name is its seed."""

    _noun: str

    def __init__(self, split: str, length: int | None = None) -> None:
        self._split = split
        self._indices = range(length or DEFAULT_LENGTHS[split])

    def __len__(self) -> int:
        return len(self._indices)

    def name(self, index: int) -> str:
        return f"{self._split}_{self._noun}_{self._indices[index]}"

    def describe(self) -> str:
        text = f"{len(self):,} generated images of {self._noun}s ({self._split} split)"
        if not any(script.is_square for script in scripts.available()):
            text += ", with no Chinese, Japanese or Korean, since the font Noto Sans CJK is not installed"
        return text

    def fingerprint(self) -> str:
        others = [face for script in scripts.available() for face in script.faces]
        fonts = [face.file for face in typefaces.installed([*typefaces.LATIN, *others])]
        return hashlib.sha256(f"{self.format} {_VERSION} {self._split} {len(self)} {fonts}".encode()).hexdigest()

    def real(self) -> NDArray[np.bool_]:
        return np.zeros(len(self), bool)


class GeneratedPages(_Generated):
    """Records that are a pure function of the split, the index and the installed fonts."""

    format, _noun = "GeneratedPages", "page"

    def entry(self, index: int) -> Entry:
        rng = Random(name := self.name(index))
        (draw,) = rng.choices(list(SCENES), list(SCENES.values()))
        scene = draw(rng)
        return Entry(name, scene.image, _instances(scene))


class GeneratedSigns(_Generated):
    """Records that are a pure function of the split, the index and the photographs. Without any, clutter stands in."""

    format, _noun = "GeneratedSigns", "sign"

    def __init__(self, split: str, length: int | None = None, photographs: Records | None = None) -> None:
        super().__init__(split, length)
        self._backdrops = Backdrops(photographs) if photographs else None

    def entry(self, index: int) -> Entry:
        rng = Random(name := self.name(index))
        image, labelled = self._backdrops.choose(rng) if self._backdrops else (colours.clutter(rng, SIDE, SIDE), ())
        added = signs.hang_signs(rng, image, labelled)
        return Entry(name, signs.shake(rng, image), (*labelled, *added))

    def drawn_on(self, photographs: Records) -> Records:
        return GeneratedSigns(self._split, len(self), photographs)


def _instances(scene: Scene) -> tuple[Instance, ...]:
    """Boxes end at the image's edge. A word of which too little is left to tell it by is ignored."""
    inside = scene.corners.clip(0, SIDE - 1).astype(np.float32)
    whole, left = np.ptp(scene.corners, axis=1), np.ptp(inside, axis=1)
    legible = (left >= 0.75 * whole.min(axis=1, keepdims=True)).all(axis=1)
    (x0, y0), (x1, y1) = (inside[:, 2] - inside[:, 0]).T, (inside[:, 3] - inside[:, 1]).T
    visible = (left.min(axis=1) >= 2) & (x0 * y1 - x1 * y0 >= 8)
    words, lines = scene.sheet.words, scene.sheet.lines()
    return tuple(
        Instance(inside[n], not legible[n], words[n].text, text_line=lines[n]) for n in np.flatnonzero(visible).tolist()
    )
