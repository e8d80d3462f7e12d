"""`evaluate --lines` and `--text`: scores of a page's lines, and of boxes and their texts together."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from psenet.configs.schema import TestConfig
from psenet.datasets.records import Instance, Record
from psenet.datasets.scoring import Counts, score_image
from psenet.datasets.scoring.protocols import match_image
from psenet.detection.inference.documents import Picture
from psenet.detection.inference.logits import Logits
from psenet.detection.inference.pages import to_page
from psenet.detection.inference.recognition import Recogniser, open_rapidocr
from psenet.models.postprocess import Detection

#: The names of the further counts that reading gives.
TEXT, STOCK, STOCK_TEXT = "text", "rapidocr", "rapidocr_text"


class PageScorer:
    def __init__(self, by_lines: bool, reads: bool, threads: int) -> None:
        self._by_lines = by_lines
        self._recogniser = Recogniser(threads) if reads else None
        self._stock = open_rapidocr(threads) if reads else None

    def __call__(
        self, record: Record, logits: Logits, config: TestConfig
    ) -> tuple[Sequence[Detection], dict[str, Counts]]:
        """What is to be scored, and further counts by name."""
        page = to_page(1, Picture(record.image), logits, config)
        if self._recogniser is None:
            return page.lines if self._by_lines else page.words, {}
        page = self._recogniser.read(page)
        found = page.lines if self._by_lines else page.words
        theirs = self._stock_reading(record.image, by_words=not (self._by_lines or logits.finds_lines))
        return found, {
            TEXT: score_text(found, record.instances),
            STOCK: score_image([one.polygon for one in theirs], record.instances, config.protocol),
            STOCK_TEXT: score_text(theirs, record.instances),
        }

    def _stock_reading(self, image: np.ndarray, by_words: bool) -> list[Detection]:
        """RapidOCR finds lines. Against labels of words it gets to cut them up, as it can by what it has read."""
        assert self._stock is not None
        result = self._stock(cv2.cvtColor(image, cv2.COLOR_RGB2BGR), return_word_box=by_words)
        if not getattr(result, "txts", None):
            return []
        found = zip(result.txts, result.scores, result.boxes, strict=True)
        pieces = [word for line in result.word_results for word in line or ()] if by_words else found
        return [Detection(np.array(box, np.float32), float(score), text=text) for text, score, box in pieces]


def score_text(found: Sequence[Detection], instances: Sequence[Instance]) -> Counts:
    """A hit needs an IoU above one half, and the label's text. Labels without one are ignored."""
    labels = [label if label.text.strip() else replace(label, ignore=True) for label in instances]
    read = [one for one in found if one.text]
    matching = match_image([one.polygon for one in read], labels, "iou")
    right = sum(_plain(labels[label].text) == _plain(read[one].text or "") for label, one in matching.hits)
    return replace(matching.counts, recall_credit=float(right), precision_credit=float(right))


def _plain(text: str) -> str:
    """Labels differ in case, in spaces and in the width of characters, where the print does not."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())
