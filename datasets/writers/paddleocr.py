"""PaddleOCR: `Label.txt`, with a line for each image."""

import json
from collections.abc import Iterable
from typing import Any

from psenet.datasets.records import Instance
from psenet.datasets.writers.pages import Changes, Files, Page, Writer, marked_text, points


def _labels(pages: Iterable[Page], changes: Changes) -> Files:
    lines = []
    for page in pages:
        if not page.words:
            changes.add("PaddleOCR passes over an image with no words", page.image, "image")
        words = [_word(word, page, changes) for word in page.words]
        lines.append(f"images/{page.image}\t{json.dumps(words, ensure_ascii=False)}\n")
    yield "Label.txt", "".join(lines)


def _word(word: Instance, page: Page, changes: Changes) -> dict[str, Any]:
    if (text := marked_text(word, page, changes)) == "*":
        changes.add("PaddleOCR ignores a word whose text is *", page.image)
    return {"transcription": text, "points": points(word.polygon), "difficult": False}


WRITER = Writer(
    title="PaddleOCR",
    labels=_labels,
    upright=True,
    advice="In PaddleOCR's config, set data_dir to {folder} and label_file_list to its Label.txt.",
)
