"""COCO: `annotations.json`, with the one category `text`. An ignored word is a crowd."""

import json
from collections.abc import Iterable
from typing import Any

import cv2
import numpy as np

from psenet.datasets.records import Instance
from psenet.datasets.writers.pages import Changes, Files, Page, Writer, numbers


def _labels(pages: Iterable[Page], changes: Changes) -> Files:
    images, annotations = [], list[dict[str, Any]]()
    for number, page in enumerate(pages, start=1):
        images.append({"id": number, "file_name": page.image, "width": page.width, "height": page.height})
        for word in page.words:
            annotations.append({"id": len(annotations) + 1, "image_id": number, **_annotation(word)})
    categories = [{"id": 1, "name": "text", "supercategory": "text"}]
    document = {"info": {}, "licenses": [], "categories": categories, "images": images, "annotations": annotations}
    yield "annotations.json", json.dumps(document)  # in ASCII, since pycocotools reads it in the locale's encoding


def _annotation(word: Instance) -> dict[str, Any]:
    return {
        "category_id": 1,
        "segmentation": [numbers(word.polygon)],
        "bbox": numbers(np.array([word.polygon.min(axis=0), np.ptp(word.polygon, axis=0)])),
        "area": round(cv2.contourArea(word.polygon), 2),
        "iscrowd": int(word.ignore),
        "text": word.text,
    }


WRITER = Writer(title="COCO", labels=_labels, advice="{folder} has annotations.json, and the folder images.")
