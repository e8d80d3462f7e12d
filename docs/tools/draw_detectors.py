"""Draws docs/detectors.png with psenet's own targets and decoders: `python docs/tools/draw_detectors.py`.

No network runs. The decoders are given the targets as logits, which is what a perfect network would give them.
"""

from collections.abc import Sequence
from pathlib import Path

import cv2
import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont

import psenet
from psenet.models.families import family_of

PICTURE = Path(__file__).resolve().parents[1] / "detectors.png"
SHAPE = HEIGHT, WIDTH = 256, 416
LINES = ("FRESH BREAD", "BAKED HERE", "EVERY DAY")
#: A word's box is as high as its line, so that it touches the boxes above and below.
LINE_HEIGHT = 56
SURE = 9.0

Panels = dict[str, np.ndarray]


def bend(x: np.ndarray) -> np.ndarray:
    """How far down each column of the sign moves."""
    return 22 * np.cos(2 * np.pi * x / WIDTH)


def make_sign() -> tuple[np.ndarray, list[np.ndarray]]:
    """RGB pixels, and the polygon of each word."""
    flat, font = Image.new("RGB", (WIDTH, HEIGHT), "#f4ecd8"), ImageFont.load_default(54)
    draw, polygons = ImageDraw.Draw(flat), []
    for row, line in enumerate(LINES):
        left, top = (WIDTH - font.getlength(line)) / 2, 44 + row * LINE_HEIGHT
        for word in line.split():
            draw.text((left, top + LINE_HEIGHT / 2), word, "#3b2a1a", font, anchor="lm")
            xs = np.linspace(left, left + font.getlength(word), 12)
            upper = np.column_stack([xs, top + bend(xs)])
            polygons.append(np.vstack([upper, np.add(upper, (0, LINE_HEIGHT))[::-1]]))
            left += font.getlength(f"{word} ")
    ys, xs = np.indices(SHAPE, np.float32)
    return cv2.remap(np.asarray(flat), xs, ys - bend(xs), cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE), polygons


def outlined(image: np.ndarray, words: Sequence[psenet.Detection]) -> np.ndarray:
    filled = image.copy()
    for word, colour in zip(words, matplotlib.color_sequences["tab10"], strict=False):
        cv2.fillPoly(filled, [np.rint(word.polygon).astype(np.int32)], np.multiply(colour, 255).tolist())
    return cv2.addWeighted(image, 0.45, filled, 0.55, 0)


def detect(kind: str, polygons: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, list[psenet.Detection]]:
    """A family's packed targets, the maps that its network would predict, and the words that it finds in those."""
    config = psenet.load_config("quickstart", {"model.type": kind, "test_cfg.bbox_type": "poly"})
    family, train = family_of(config.model), config.data.train
    whole = np.array([(0, 0), (WIDTH, 0), (WIDTH, HEIGHT), (0, HEIGHT)])
    targets = family.targets(polygons, [False] * len(polygons), whole, SHAPE, train)
    _, text, *kernels = family.regions(targets, train)
    maps = np.float32([text, *kernels] if kind == "PSENet" else kernels)
    return targets, maps, family.decode(SURE * (2 * maps - 1), SHAPE, SHAPE, config.test_cfg)


def panels_of(kind: str, image: np.ndarray, polygons: list[np.ndarray]) -> Panels:
    targets, maps, words = detect(kind, polygons)
    if kind == "PSENet":
        return {
            "The image": image,
            "PSENet: text map": maps[0],
            "PSENet: kernels, smallest in white": maps.mean(axis=0),
            "PSENet: kernels grown to fill the text": outlined(image, words),
        }
    return {
        "The image": image,
        "DBNet: probability map": maps[0],
        "DBNet: threshold map, for training": targets[1],
        "DBNet: outlines pushed outwards": outlined(image, words),
    }


def draw(path: Path) -> None:
    sign = make_sign()
    figure = Figure(figsize=(12, 4.4), layout="constrained")
    for row, kind in zip(figure.subplots(2, 4), ("PSENet", "DBNet"), strict=True):
        for axes, (title, pixels) in zip(row, panels_of(kind, *sign).items(), strict=True):
            axes.imshow(pixels, cmap="gray")
            axes.set_title(title, fontsize=11)
            axes.set_axis_off()
    figure.savefig(path, metadata={"Software": None})


if __name__ == "__main__":
    draw(PICTURE)
