"""Scores a predictor on labelled images. Only sums are kept, so memory does not grow with their number."""

import collections
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import astuple, dataclass, field
from typing import Any

from numpy.typing import NDArray

from psenet.configs.schema import TestConfig
from psenet.datasets.records import Record, Records
from psenet.datasets.scoring import Counts
from psenet.datasets.scoring.protocols import Matching, match_image
from psenet.detection.evidence import NEAR_ZERO, Evidence, examine, in_sample
from psenet.detection.inference.logits import Logits
from psenet.detection.inference.predictor import Predictor
from psenet.detection.sweep import Thresholds, score_at
from psenet.errors import LoaderError, PSENetError
from psenet.models.postprocess import Detection
from psenet.system.outages import patiently

#: Is shown each image that this rank scores: its index, its record, the detections, and how they matched.
Observer = Callable[[int, Record, Sequence[NDArray], Matching], None]
#: Gives the detections to score in place of the plain ones, and further counts by name.
Scorer = Callable[[Record, Logits, TestConfig], tuple[Sequence[Detection], dict[str, Counts]]]


@dataclass
class Tally:
    """Of some images. Those of all ranks add up to the same, whatever their number."""

    counts: Counts = field(default_factory=Counts)
    #: The labels that `counts` leaves out.
    ignored: int = 0
    swept: dict[Thresholds, Counts] = field(default_factory=dict)
    #: Of the images in the sample that scored about nothing, by index.
    evidence: list[Evidence] = field(default_factory=list)
    #: What a `Scorer` has counted besides.
    others: dict[str, Counts] = field(default_factory=dict)

    def __add__(self, other: "Tally") -> "Tally":
        swept = {key: counts + self.swept.get(key, Counts()) for key, counts in other.swept.items()}
        evidence = sorted([*self.evidence, *other.evidence], key=lambda item: item.index)
        others = self.others | {name: counts + self.others.get(name, Counts()) for name, counts in other.others.items()}
        return Tally(self.counts + other.counts, self.ignored + other.ignored, self.swept | swept, evidence, others)

    def to_json(self) -> list[Any]:
        swept = [(setting, astuple(counts)) for setting, counts in self.swept.items()]
        others = {name: astuple(counts) for name, counts in self.others.items()}
        return [astuple(self.counts), self.ignored, swept, [astuple(item) for item in self.evidence], others]

    @staticmethod
    def from_json(values: list[Any]) -> "Tally":
        counts, ignored, swept, evidence, others = values
        table = {Thresholds(*setting): Counts(*sums) for setting, sums in swept}
        named = {name: Counts(*sums) for name, sums in others.items()}
        return Tally(Counts(*counts), ignored, table, [Evidence(*item) for item in evidence], named)


def tally_share(
    predictor: Predictor,
    records: Records,
    *,
    rank: int = 0,
    ranks: int = 1,
    sweep: Sequence[Thresholds] = (),
    observers: Sequence[Observer] = (),
    scorer: Scorer | None = None,
    go_on: Callable[[int], bool] = lambda index: True,
) -> Tally:
    """Score every `ranks`-th image, with no padding. It stops short once `go_on`, asked before each, says no."""
    config, share = predictor.config, range(rank, len(records), ranks)
    in_flight: collections.deque[tuple[int, Record]] = collections.deque()

    def images() -> Iterator[NDArray]:
        for index in share:
            record = _read(records, index)
            in_flight.append((index, record))
            yield record.image

    def score(logits: Logits) -> Tally:
        index, record = in_flight.popleft()
        detections, others = scorer(record, logits, config) if scorer else (logits.decode(config), {})
        polygons = [found.polygon for found in detections]
        matching = match_image(polygons, record.instances, config.protocol)
        for observe in observers:
            observe(index, record, polygons, matching)
        counts = matching.counts
        swept = dict(zip(sweep, score_at(sweep, logits, record.instances, config), strict=True))
        puzzling = counts.ground_truth and counts.hmean < NEAR_ZERO and in_sample(index, len(records))
        evidence = [examine(index, logits, polygons, record.instances, config)] if puzzling else []
        return Tally(counts, len(record.instances) - counts.ground_truth, swept, evidence, others)

    total = Tally()
    with closing(predictor.each(images(), score)) as tallies:
        for index in share:
            if not go_on(index):
                break
            total += next(tallies)
    return total


def _read(records: Records, index: int) -> Record:
    try:
        return patiently(lambda: records[index])
    except PSENetError:
        raise
    except Exception as error:  # from a user's class
        raise LoaderError(f"Loading {records.name(index)} failed:\n{traceback.format_exc().rstrip()}") from error
