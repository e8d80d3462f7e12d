"""Chooses the type for each part of a page. Heights are those of a capital, in pixels."""

from dataclasses import replace
from random import Random

from psenet.datasets.generated.fonts import Style
from psenet.datasets.generated.typefaces import (
    DISPLAY,
    HANDWRITING,
    ITALIC,
    SANS,
    SANS_BOLD,
    SERIF,
    SERIF_BOLD,
    TYPEWRITER,
    Face,
    choose,
)


def printed(rng: Random, height: float, capitals: float = 0.2, sans: float = 0.55) -> Style:
    """`capitals` is the chance of all capitals, and `sans` that of a face without serifs."""
    kind, is_sans = rng.random(), rng.random() < sans
    faces: tuple[Face, ...] = SANS if is_sans else SERIF
    if kind < 0.15:
        faces = SANS_BOLD if is_sans else SERIF_BOLD
    elif kind > 0.9 and not is_sans:
        faces = ITALIC
    face = choose(rng, faces)
    is_wide = (face.file or "").startswith("DejaVu")
    return Style(
        face,
        height,
        space=rng.triangular(0.28, 0.75, 0.4),
        tracking=rng.uniform(0.04, 0.16) * (rng.random() < 0.15),
        stretch=rng.triangular(0.72, 1.22, 1) * (0.88 if is_wide else 1),
        slant=0.2 * (is_sans and kind > 0.94),
        weight=rng.uniform(0.04, 0.11) * (0.15 < kind < 0.35),
        capitals=rng.random() < capitals,
    )


def typed(rng: Random, height: float, capitals: float = 0.25) -> Style:
    face = choose(rng, TYPEWRITER)
    return Style(
        face,
        height,
        space=face.pitch or 0,
        stretch=rng.triangular(0.75, 1.25, 1.03),
        slant=0.2 * (rng.random() < 0.03),
        weight=rng.uniform(0.04, 0.1) * (rng.random() < 0.15),
        capitals=rng.random() < capitals,
    )


def thermal(rng: Random, height: float) -> Style:
    """A till's type, which is often tall and narrow."""
    return replace(typed(rng, height, capitals=0.6), stretch=rng.uniform(0.58, 1.05), slant=0)


def handwritten(rng: Random, height: float) -> Style:
    return Style(
        choose(rng, HANDWRITING),
        height,
        space=rng.uniform(0.6, 1.2),
        stretch=rng.uniform(0.7, 1.25),
        slant=rng.uniform(0, 0.25),
        weight=rng.uniform(0.02, 0.07),
        capitals=rng.random() < 0.25,
        by_hand=True,
    )


def display(rng: Random, height: float) -> Style:
    """For headings and signs."""
    style = printed(rng, height, capitals=0.6, sans=0.7)
    if rng.random() < 0.5:
        return replace(style, face=choose(rng, DISPLAY), weight=0)
    return replace(style, weight=rng.uniform(0, 0.12), tracking=rng.uniform(0.04, 0.3 if rng.random() < 0.2 else 0.08))
