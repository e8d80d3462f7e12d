"""Evaluates a saved model, in this process or in ranks of its own."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from psenet.datasets.records import Records
from psenet.datasets.sources import Split, open_split
from psenet.errors import ConfigError, Interrupted
from psenet.launcher.detection.submission import WriteResult
from psenet.launcher.detection.sweep import Thresholds
from psenet.launcher.detection.tally import Tally, tally_share
from psenet.launcher.inference.loading import Model
from psenet.launcher.runtime.link import Link
from psenet.launcher.runtime.messages import Phase
from psenet.launcher.runtime.placement import Placement, launched_externally
from psenet.launcher.runtime.signals import StopSignals
from psenet.launcher.runtime.supervisor import Supervisor


class _Result(NamedTuple):
    record: int
    polygons: Sequence[NDArray]


@dataclass(frozen=True)
class Evaluation:
    """A recipe with no open handle in it, so it can cross to any process."""

    model: Model
    split: Split
    placement: Placement
    sweep: Sequence[Thresholds] = ()

    def open_records(self) -> Records:
        config = self.model.config
        return open_split(config.data, self.split, config.train_cfg.seed)

    def run(self, on_result: WriteResult, notify: Callable[[str], None]) -> Tally:
        """`on_result` is called in this process for each image, in no fixed order."""

        def on_event(event: object) -> None:
            if isinstance(event, _Result):
                on_result(*event)
            elif isinstance(event, str):
                notify(event)

        if self.placement.ranks == 1:
            return self._tally(Link(0, on_event))
        if launched_externally():
            raise ConfigError("evaluate starts its own ranks. Run it without Paddle's launcher, and with --nprocs.")
        # What ranks print goes to files, or it would spoil --json.
        with StopSignals() as signals, tempfile.TemporaryDirectory(prefix="psenet-") as logs:
            supervisor = Supervisor(
                placement=self.placement,
                signals=signals,
                on_event=on_event,
                logs=Path(logs),
                memory_advice="Lower --nprocs, or the split's short_size.",
            )
            shares = supervisor.run(self._tally)
            if signals.received:
                raise Interrupted(f"Stopped by {signals.received} before all images were scored.")
        return sum(shares, Tally())

    def _tally(self, link: Link, _group: Any = None) -> Tally:
        records = self.open_records()
        predictor = self.model.predictor(self.placement, getattr(self.model.config.data, self.split).short_size)

        def go_on(index: int) -> bool:
            link.enter(Phase(f"evaluating {records.name(index)}"))
            return not link.stop_requested

        return tally_share(
            predictor,
            records,
            rank=link.rank,
            ranks=self.placement.ranks,
            sweep=self.sweep,
            observe=lambda index, record, polygons, _: link.send(_Result(index, polygons)),
            go_on=go_on,
        )
