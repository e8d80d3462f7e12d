"""The typefaces to draw in: those that come with matplotlib and Pillow, and those of a list that the system has.

All are under the SIL Open Font License or the Apache License, or as free. None is shipped.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from random import Random
from typing import NamedTuple

from PIL import ImageFont


class Face(NamedTuple):
    #: A font file's name without its suffix, or None for Pillow's Aileron.
    file: str | None
    #: How far an italic leans. Its glyphs are kept upright, so that they don't overhang each other.
    slant: float = 0
    #: Give every glyph this width, in heights of a capital, as a typewriter does.
    pitch: float | None = None


def faces(*files: str | None) -> tuple[Face, ...]:
    return tuple(map(Face, files))


SANS = faces(
    *(None, "DejaVuSans", "cmss10", "LiberationSans-Regular", "LiberationSans-Regular"),
    *("NotoSans-Regular", "Lato-Regular", "OpenSans-Light"),
)
SANS_BOLD = faces("DejaVuSans-Bold", "LiberationSans-Bold", "LiberationSans-Bold", "NotoSans-Bold", "Lato-Bold")
SERIF = faces("STIXGeneral", "DejaVuSerif", "cmr10", "LiberationSerif-Regular", "NotoSerif-Regular")
SERIF_BOLD = faces("STIXGeneralBol", "DejaVuSerif-Bold", "cmb10", "LiberationSerif-Bold", "RobotoSlab-Bold")
ITALIC = (
    Face("STIXGeneralItalic", slant=0.28),
    Face("STIXGeneralBolIta", slant=0.27),
    Face("DejaVuSerif-Italic", slant=0.19),
    Face("cmti10", slant=0.25),
)
TYPEWRITER = (
    Face("cmtt10", pitch=0.86),
    Face("cmtt10", pitch=0.98),
    Face("DejaVuSansMono", pitch=0.83),
    Face("DejaVuSansMono-Bold", pitch=0.83),
    Face("DejaVuSerif", pitch=0.92),
    Face("STIXGeneral", pitch=0.88),
    Face(None, pitch=0.8),
    Face("LiberationMono-Regular", pitch=0.91),
    Face("LiberationMono-Bold", pitch=0.91),
    Face("NotoSansMono-Regular", pitch=0.8),
    Face("DotGothic16-Regular", pitch=0.68),
)
HANDWRITING = (
    *faces(None, "ComicNeue-Regular", "ComicNeue-Light", "LXGWWenKai-Light"),
    Face("cmti10", slant=0.25),
    Face("DancingScript-Regular", slant=0.25),
)
#: Of shop fronts and posters.
DISPLAY = (
    *SANS_BOLD,
    *SERIF_BOLD,
    *faces("Lato-Black", "OpenSans-CondBold", "OpenSans-ExtraBold", "BebasNeue-Bold", "BebasNeue-Regular"),
    *faces("LeagueSpartan-Bold", "LeagueSpartan-Regular", "ComicNeue-Bold", "NotoSerifDisplay-Regular"),
    Face("lobster", slant=0.2),
    Face("KaushanScript-Regular", slant=0.25),
    Face("DancingScript-Bold", slant=0.25),
)
LATIN = (*SANS, *SERIF, *ITALIC, *TYPEWRITER, *HANDWRITING, *DISPLAY)


def choose(rng: Random, among: Sequence[Face]) -> Face:
    return rng.choice(installed(among))


def installed(among: Sequence[Face]) -> list[Face]:
    return [face for face in among if face.file is None or face.file in _files()]


@cache
def open_font(face: Face, size: int) -> ImageFont.FreeTypeFont:
    if face.file is not None:
        return ImageFont.truetype(_files()[face.file], size, layout_engine=ImageFont.Layout.BASIC)
    font = ImageFont.load_default(size)
    assert isinstance(font, ImageFont.FreeTypeFont)
    return font


@cache
def _files() -> dict[str, Path]:
    """Each font file by its stem. matplotlib's own come last, so that they are the same on every system."""
    import matplotlib  # takes a tenth of a second, which only these sources should pay
    from matplotlib import font_manager

    own = Path(matplotlib.get_data_path(), "fonts", "ttf").glob("*.ttf")
    return {path.stem: path for path in [*map(Path, sorted(font_manager.findSystemFonts())), *own]}
