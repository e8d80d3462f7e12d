"""ICDAR 2015: `gt_<image>.txt`, with four clockwise corners in whole pixels, as the official script wants them."""

import re
from collections.abc import Iterable

import cv2
import numpy as np

from psenet.datasets.formats.lines import GROUPED_NUMBER
from psenet.datasets.formats.mlt import names_a_script
from psenet.datasets.records import Instance
from psenet.datasets.result_files import format_result
from psenet.datasets.writers.pages import Changes, Files, Page, Writer, marked_text

#: Texts that a reader would trim, or take for more coordinates or for a mark.
_NEEDS_QUOTES = re.compile(r'^(\s|"|####)|[\s,;]$|^[-+.\deE\s]*[,;\t]')


def _labels(pages: Iterable[Page], changes: Changes) -> Files:
    for page in pages:
        yield f"labels/gt_{page.stem}.txt", "".join(_line(word, page, changes) for word in page.words)


def _line(word: Instance, page: Page, changes: Changes) -> str:
    corners = word.polygon
    if len(corners) != 4:
        changes.add("The format holds four corners, so other polygons become their smallest rectangle", page.image)
        corners = cv2.boxPoints(cv2.minAreaRect(corners))
        corners = np.roll(corners, -corners.sum(axis=1).argmin(), axis=0)  # from the top left
    elif (corners % 1).any():
        changes.add("Corners are rounded to whole pixels", page.image)
    start = format_result([corners]).rstrip() + ","
    text = marked_text(word, page, changes)
    if text != (text := " ".join(text.splitlines())):
        changes.add("A line break in a text becomes a space", page.image)
    if (_NEEDS_QUOTES.search(text) and not GROUPED_NUMBER.fullmatch(text)) or names_a_script(start + text):
        text = '"' + (text.replace('"', '""') if '""' in text else text) + '"'
    return f"{start}{text}\n"


WRITER = Writer(title="ICDAR 2015", labels=_labels, advice="{folder} has the folders images and labels.")
