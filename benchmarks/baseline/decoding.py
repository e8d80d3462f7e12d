"""From maps to boxes, with a compiled search and one pass over the image for each instance, as in the original."""

import ctypes
import os
import subprocess
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import paddle
from paddle import nn

from benchmarks.baseline.network import upsample
from benchmarks.baseline.samples import SIZE, normalise

MIN_AREA, MIN_SCORE = 16, 0.85
_SOURCE = Path(__file__).with_name("search.cpp")
_LIBRARY = _SOURCE.parents[2] / "build" / "search.so"


def predict(model: nn.Layer, image: np.ndarray) -> list[np.ndarray]:
    height, width = (int(side * SIZE / min(image.shape[:2]) + 0.5) for side in image.shape[:2])
    height, width = height + -height % 32, width + -width % 32
    with paddle.no_grad():
        logits = model(paddle.to_tensor(normalise(cv2.resize(image, (width, height)))[None]))
        return decode(upsample(logits, [height, width])[0].numpy(), image.shape[:2])


def decode(maps: np.ndarray, image_size: tuple[int, ...]) -> list[np.ndarray]:
    """Rectangles (4, 2) in an image of `image_size`, from logits (maps, H, W) at the input's full size."""
    scores = 1 / (1 + np.exp(-maps[0]))
    labels = expand(maps)
    scale = np.divide(image_size, labels.shape)[::-1]
    boxes = []
    for label in range(1, labels.max() + 1):
        inside = labels == label
        points = np.array(np.where(inside)).T
        if len(points) and scores[inside].mean() >= MIN_SCORE:
            boxes.append(cv2.boxPoints(cv2.minAreaRect(np.int32(points[:, ::-1]))) * scale)
    return boxes


def expand(maps: np.ndarray) -> np.ndarray:
    """The int32 (H, W) map of instances."""
    kernels = ((maps > 0) & (maps[0] > 0)).view(np.uint8)
    count, labels = cv2.connectedComponents(kernels[-1], connectivity=4)
    for label in range(1, count):
        if np.sum(labels == label) < MIN_AREA:
            labels[labels == label] = 0
    _search().grow(kernels.ctypes, labels.ctypes, len(kernels) - 1, *labels.shape)
    return labels


@cache
def _search() -> ctypes.CDLL:
    if not _LIBRARY.exists() or _LIBRARY.stat().st_mtime < _SOURCE.stat().st_mtime:
        _LIBRARY.parent.mkdir(exist_ok=True)
        partial = _LIBRARY.with_suffix(f".{os.getpid()}")  # another process may be compiling too
        subprocess.run(["c++", "-O3", "-std=c++17", "-shared", "-fPIC", _SOURCE, "-o", partial], check=True)
        partial.replace(_LIBRARY)
    return ctypes.CDLL(str(_LIBRARY))
