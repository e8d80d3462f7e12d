"""Scores a predictor on labelled images, one image in memory at a time."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import TYPE_CHECKING

from numpy.typing import NDArray

from psenet.datasets.records import Record, Records
from psenet.datasets.scoring import Counts
from psenet.datasets.scoring.protocols import Matching, match_image
from psenet.errors import LoaderError, PSENetError
from psenet.launcher.inference.predictor import Predictor

if TYPE_CHECKING:
    from psenet.launcher.processes.group import Group

#: Is shown each image that this rank scores: its index, its record, the detections, and how they matched.
Observer = Callable[[int, Record, Sequence[NDArray], Matching], None]


def evaluate_image(
    predictor: Predictor, records: Records, index: int, protocol: str = "iou", observe: Observer | None = None
) -> Counts:
    record = _read(records, index)
    polygons = [found.polygon for found in predictor(record.image)]
    matching = match_image(polygons, record.instances, protocol)
    if observe:
        observe(index, record, polygons, matching)
    return matching.counts


def evaluate_among(
    group: "Group", predictor: Predictor, records: Records, go_on: Callable[[int], bool], observe: Observer
) -> Counts | None:
    """Ranks share the images out with no padding, and all get the sum.

    `go_on` is asked before each image. If it ever says no, on any rank, the result is None.
    """
    counts = Counts()
    for index in range(group.rank, len(records), group.size):
        if not go_on(index):
            break
        counts += evaluate_image(predictor, records, index, observe=observe)
        group.note_progress()
    total = sum((Counts(*share) for share in group.gather(astuple(counts))), Counts())
    return total if total.images == len(records) else None


def summary(counts: Counts) -> dict[str, float]:
    return {
        "precision": counts.precision,
        "recall": counts.recall,
        "hmean": counts.hmean,
        "images": counts.images,
    }


def _read(records: Records, index: int) -> Record:
    try:
        return records[index]
    except PSENetError:
        raise
    except Exception as error:  # from a user's class
        raise LoaderError(f"Loading {records.name(index)} failed:\n{traceback.format_exc().rstrip()}") from error
