"""`--text`: has RapidOCR's recogniser read what a detector has found."""

import re
from itertools import chain
from typing import Any, NamedTuple

import cv2
import numpy as np

from psenet.detection.inference.lines import Line
from psenet.detection.inference.pages import Page
from psenet.detection.inference.runtimes import import_onnxruntime, is_installed
from psenet.errors import InputError
from psenet.models.postprocess import Detection
from psenet.system.logs import root_logger_kept

#: A crop that is so many times as high as wide is a column, which the recogniser takes lying on its side.
_COLUMN = 1.8
#: So is one in a page's usual type only if it is so many times as high as that, unlike a lone `1`.
_CHARACTERS = 1.7


def check_installed() -> None:
    if not (is_installed("rapidocr") and is_installed("onnxruntime")):
        raise InputError("Reading text needs psenet's extra `text`. Run `pip install rapidocr onnxruntime`.")


def open_rapidocr(threads: int) -> Any:
    """With its own models, which come in its package, and its own settings."""
    check_installed()
    import_onnxruntime()
    with root_logger_kept():
        from rapidocr import RapidOCR

        return RapidOCR(params={"Global.log_level": "error", "EngineConfig.onnxruntime.intra_op_num_threads": threads})


class _Reading(NamedTuple):
    text: str
    #: For each character that is no space, its place along the line, from 0 to 1.
    places: np.ndarray


class Recogniser:
    def __init__(self, threads: int) -> None:
        self._ocr = open_rapidocr(threads)
        self._ocr.return_word_box = True

    def read(self, page: Page) -> Page:
        """Lines are read whole, which is faster and gives context. Each word gets its part of its line's text."""
        readings = self._read_lines(page) if page.lines else []
        texts: dict[Detection, str] = {}
        for line, reading in zip(page.lines, readings, strict=True):
            texts.update(zip(line.words, share_out(line, *reading), strict=True))
        return page.with_text([texts[word] for word in page.words], [reading.text for reading in readings])

    def _read_lines(self, page: Page) -> list[_Reading]:
        usual = np.median([min(cv2.minAreaRect(line.polygon)[1]) for line in page.lines])
        crops = [_lying(cv2.cvtColor(page.crop(line), cv2.COLOR_RGB2BGR), usual) for line in page.lines]
        # Some models cannot tell what is upside down.
        upright = self._ocr.cls_and_rotate(crops)[0] if page.lines[0].up is None else crops
        result = self._ocr.recognize_txt(upright)
        readings = []
        for text, columns, crop, seen in zip(result.txts, result.word_results, crops, upright, strict=True):
            places = (np.fromiter(chain.from_iterable(columns.word_cols), float) + 0.5) / columns.line_txt_len
            readings.append(_Reading(" ".join(text.split()), places if np.array_equal(crop, seen) else 1 - places))
        return readings


def share_out(line: Line, text: str, places: np.ndarray) -> list[str]:
    """The text of each of a line's words. `places` are as in `_Reading`."""
    if len(line.words) < 2:
        return [text] * len(line.words)
    if len(text.split()) == len(line.words) and places[0] < places[-1]:
        return text.split()
    axis = line.words[-1].polygon.mean(axis=0) - line.words[0].polygon.mean(axis=0)
    spans = np.array([(min(word.polygon @ axis), max(word.polygon @ axis)) for word in line.words])
    whole = line.polygon @ axis
    owners = np.searchsorted((spans[:-1, 1] + spans[1:, 0]) / 2, whole.min() + places * np.ptp(whole))
    parts = [""] * len(line.words)
    for owner, character in zip(owners, re.findall(r"\S ?", text), strict=True):
        parts[owner] += character
    return [part.strip() for part in parts]


def _lying(crop: np.ndarray, usual_height: float) -> np.ndarray:
    height, width = crop.shape[:2]
    is_column = height > _COLUMN * width and height > _CHARACTERS * usual_height
    return cv2.rotate(crop, cv2.ROTATE_90_COUNTERCLOCKWISE) if is_column else crop
