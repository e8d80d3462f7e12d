"""Evaluates a saved model, in this process or in ranks of its own, and keeps tuning away from the test split."""

import contextlib
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from psenet.configs.schema import DataConfig, Section
from psenet.configs.schema.data import HOLDOUT
from psenet.datasets.checking.overlap import shared_files
from psenet.datasets.records import Records
from psenet.datasets.sources import Reader, Split, open_source, open_split
from psenet.detection.inference.loading import Model
from psenet.detection.inference.predictor import ShortSize
from psenet.detection.page_scores import PageScorer
from psenet.detection.records import stored_sources
from psenet.detection.submission import WriteResult
from psenet.detection.sweep import Thresholds
from psenet.detection.tally import Tally, tally_share
from psenet.errors import ConfigError, DataError, Interrupted
from psenet.launcher.runs.checkpoint import Damaged
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runs.inputs import Inputs, read_inputs, records_folder
from psenet.launcher.runtime.launchers import launched_by_paddle
from psenet.launcher.runtime.link import Link, Phase
from psenet.launcher.runtime.node import Work
from psenet.launcher.runtime.placement import Placement
from psenet.launcher.runtime.signals import StopSignals
from psenet.launcher.runtime.supervisor import Listener, Supervisor


class _Result(NamedTuple):
    record: int
    polygons: Sequence[NDArray]


@dataclass(frozen=True)
class ModelEvaluation:
    """A recipe with no open handle in it, so it can cross to any process."""

    model: Model
    split: Split
    placement: Placement
    sweep: Sequence[Thresholds] = ()
    #: In place of the split's own.
    short_size: ShortSize | None = None
    read: Reader | None = None
    #: Score lines in place of words, and the texts too.
    lines: bool = False
    text: bool = False

    def open_records(self) -> Records:
        config = self.model.config
        return open_split(config.data, self.split, config.train_cfg.seed, self.read)

    def run(self, on_result: WriteResult) -> Tally:
        """`on_result` is called in this process for each image, in no fixed order."""
        listener = _Results(on_result)
        if self.placement.ranks == 1:
            return self._tally(Link(0, listener.hear))
        if launched_by_paddle():
            raise ConfigError("evaluate starts its own ranks. Run it without Paddle's launcher, and with --nprocs.")
        # What ranks print goes to files, or it would spoil --json.
        with StopSignals() as signals, tempfile.TemporaryDirectory(prefix="psenet-") as logs:
            supervisor = Supervisor(
                placement=self.placement,
                signals=signals,
                listener=listener,
                memory_advice="Lower --nprocs, or the split's short_size.",
            )
            shares = supervisor.run(Work(self._tally_in_rank, Path(logs)))
            if signals.received:
                raise Interrupted(f"Stopped by {signals.received} before all images were scored.")
        return sum(shares, Tally())

    def _tally_in_rank(self, group: Any) -> Tally:
        return self._tally(group.link, group.rank)

    def _tally(self, link: Link, local_rank: int = 0) -> Tally:
        records = self.open_records()
        short_size = self.short_size or self.model.short_size_of(self.split)
        predictor = self.model.predictor(self.placement, short_size, local_rank)

        def go_on(index: int) -> bool:
            link.enter(Phase(f"evaluating {records.name(index)}"))
            return not link.stop_requested

        return tally_share(
            predictor,
            records,
            rank=link.rank,
            ranks=self.placement.ranks,
            sweep=self.sweep,
            observers=[lambda index, record, polygons, _: link.send(_Result(index, polygons))],
            scorer=PageScorer(self.lines, self.text, self.placement.threads) if self.lines or self.text else None,
            go_on=go_on,
        )


def is_test_data(data: DataConfig, split: Split, test: Section | None, read: Reader | None = None) -> bool:
    """Whether a split is a copy of `test`, or shares image files with it, under whatever `limit`."""
    own = "train" if getattr(data, split).type == HOLDOUT else split
    source = getattr(data, own)
    if test is None:
        return False
    ours, theirs = _open_whole(source, f"data.{own}", read), _open_whole(test, "data.test", read)
    # The fingerprint of a user's class knows only its length.
    same = ours.fingerprint() == theirs.fingerprint() and source.arguments == test.arguments
    return same or any(shared_files(theirs, ours))


def holdout_has_moved(model: Model, split: Split, read: Reader | None = None) -> bool:
    """Whether a split is held out of other data than the run's, so that it may have images that were trained on."""
    data = model.config.data
    if getattr(data, split).type != HOLDOUT or model.run_folder is None:
        return False
    newest = RunFolder(model.run_folder).newest()
    train = open_split(data, "train", model.config.train_cfg.seed, read)
    return newest is not None and newest.manifest.data_fingerprint not in ("", train.fingerprint())


def own_holdout(model: Model, split: Split) -> Reader | None:
    """Reads the labels that the run stored, if they give the very holdout that it had."""
    assert model.run_folder is not None
    with contextlib.suppress(Damaged, DataError, KeyError):  # the last for a source that the run did not have
        inputs = read_inputs(model.run_folder) or Inputs(values={})
        home = inputs.find_home(model.run_folder)
        read = stored_sources(records_folder(model.run_folder), Path(inputs.home).absolute(), home).read
        if not holdout_has_moved(model, split, read):
            return read
    return None


def _open_whole(section: Section, key: str, read: Reader | None) -> Records:
    return open_source(replace(section, limit=None, exif=None), key, read=read)


class _Results(Listener):
    def __init__(self, on_result: WriteResult) -> None:
        self._on_result = on_result

    def hear(self, event: Any) -> None:
        if isinstance(event, _Result):
            self._on_result(*event)
