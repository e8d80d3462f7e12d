"""PaddleOCR's own operators, with the settings of its det_r50_vd_pse recipe."""

import importlib
import importlib.metadata
import os
import sys
from collections.abc import Iterator, Sized
from pathlib import Path
from types import ModuleType

import numpy as np

from benchmarks.speed.inputs import MAPS, Photograph, scenes
from benchmarks.speed.settings import Measures, Settings
from benchmarks.speed.trials import decoding, samples

_CROP = 640
_KEYS = ["image", "gt_text", "gt_kernels", "mask"]


def sample(settings: Settings) -> Iterator[Measures]:
    basics = _module("data.imaug.operators")
    geometry = [
        {"type": "Resize", "args": {"size": [0.5, 3]}},
        {"type": "Fliplr", "args": {"p": 0.5}},
        {"type": "Affine", "args": {"rotate": [-10, 10]}},
    ]
    operators = [
        basics.DecodeImage(img_mode="BGR"),
        _module("data.imaug.ColorJitter").ColorJitter(brightness=32 / 255, saturation=0.5),
        _module("data.imaug.iaa_augment").IaaAugment(geometry),
        _module("data.imaug.make_pse_gt").MakePseGt(kernel_num=MAPS, size=_CROP, min_shrink_ratio=0.4),
        _module("data.imaug.random_crop_data").RandomCropImgMask([_CROP, _CROP], "gt_text", _KEYS),
        basics.NormalizeImage(order="hwc"),
        basics.ToCHWImage(),
    ]
    np.random.seed(0)  # its cost follows the scale that it draws

    def make(one: Photograph) -> samples.Sample:
        data = {
            "image": Path(one.path).read_bytes(),
            "polys": np.array([word.polygon for word in one.words]),
            "ignore_tags": np.array([word.ignore for word in one.words]),
        }
        for operator in operators:
            data = operator(data)
        return {key: data[key] for key in _KEYS}

    return samples.rounds_of(settings, make)


def decode(settings: Settings, words: int | None = None, touching: bool = False) -> Iterator[Measures]:
    process = _module("postprocess.pse_postprocess").PSEPostProcess(thresh=0, box_thresh=0.85, min_area=16, scale=1)

    def to_boxes(logits: np.ndarray) -> Sized:
        return process({"maps": logits[None]}, [(*decoding.full_size(logits), 1, 1)])[0]["points"]

    return decoding.rounds_of(settings, to_boxes, scenes(settings, words, touching))


def _module(name: str) -> ModuleType:
    """Imports one of `ppocr`'s modules without its packages' `__init__`, which want all else that it depends on."""
    root = Path(str(importlib.metadata.distribution("paddleocr").locate_file("paddleocr")))
    for package in ("ppocr", "ppocr.data", "ppocr.data.imaug", "ppocr.postprocess"):
        sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(root.joinpath(*package.split(".")))]
    os.chdir(root)  # it compiles its search at the import, by a relative path
    return importlib.import_module(f"ppocr.{name}")
