"""`--text`: has RapidOCR's recogniser read what a detector has found."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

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


class Recogniser:
    def __init__(self, threads: int) -> None:
        self._ocr = open_rapidocr(threads)

    def read(self, page: Page) -> Page:
        """Lines are read whole, which is faster and gives context. Words are read alone only where that must be."""
        lines = self._read_all(page, page.lines)
        texts: dict[Detection, str] = {}
        for line, text in zip(page.lines, lines, strict=True):
            pieces = text.split() if len(line.words) > 1 else [text]
            if len(pieces) == len(line.words):
                texts.update(zip(line.words, pieces, strict=True))
        others = [word for word in page.words if word not in texts]
        texts.update(zip(others, self._read_all(page, others), strict=True))
        return page.with_text([texts[word] for word in page.words], lines)

    def _read_all(self, page: Page, found: Sequence[Detection]) -> list[str]:
        if not found:
            return []
        usual = np.median([min(cv2.minAreaRect(one.polygon)[1]) for one in page.lines])
        crops = [_lying(cv2.cvtColor(page.crop(one), cv2.COLOR_RGB2BGR), usual) for one in found]
        if found[0].up is None:  # the model cannot tell what is upside down
            crops = self._ocr.cls_and_rotate(crops)[0]
        return [" ".join(text.split()) for text in self._ocr.recognize_txt(crops).txts]


def _lying(crop: np.ndarray, usual_height: float) -> np.ndarray:
    height, width = crop.shape[:2]
    is_column = height > _COLUMN * width and height > _CHARACTERS * usual_height
    return cv2.rotate(crop, cv2.ROTATE_90_COUNTERCLOCKWISE) if is_column else crop
