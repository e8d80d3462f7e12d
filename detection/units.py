"""Tells from a run's labels whether they outline words or whole lines."""

from typing import Literal

import numpy as np

from psenet.datasets.records import Instance, Records
from psenet.datasets.text_sizes import text_height
from psenet.models.layout.labels import neighbours
from psenet.system.outages import raise_if_cut_off

#: How many images are looked at, and how many labels of each.
_SAMPLE, _LABELS = 20, 500
#: Labels of lines have a space in at least this share of their texts. Those of words have one now and then.
_SPACED = 0.2
#: Where texts do not tell: a fifth of lines are this many times as long as high, and few follow another closely.
_LONG, _JOINED = 6, 0.15


def unit_of(records: Records) -> Literal["words", "lines"]:
    indices = np.flatnonzero(records.real())
    images: list[list[Instance]] = []
    for index in indices[:: -(-len(indices) // _SAMPLE) or 1].tolist():
        try:
            images.append(
                [label for label in records.instances(index)[:_LABELS] if not label.ignore and len(label.polygon) > 2]
            )
        except Exception as error:  # checking reports bad records, and a user's class may raise anything
            raise_if_cut_off(error)
    labels = [label for image in images for label in image]
    if not labels:
        return "words"
    texts = [label.text for label in labels]
    are_transcribed = len(set(texts)) > len(texts) / 10 + 1  # and not the names of classes
    if are_transcribed and np.mean([len(text.split()) > 1 for text in texts]) >= _SPACED:
        return "lines"
    groups = sum(len(neighbours([label.polygon for label in image], np.array([0, -1]))) for image in images)
    if 1 - groups / len(labels) >= _JOINED:
        return "words"
    lengths = [np.ptp(label.polygon, axis=0).max() / max(text_height(label.polygon), 1) for label in labels]
    return "lines" if np.percentile(lengths, 80) >= _LONG else "words"
