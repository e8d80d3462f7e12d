"""What rank 0 writes to the run folder and reports. On other ranks all of this does nothing."""

import time
from collections.abc import Callable, Iterable
from typing import Any

from psenet.configs.loader import to_plain
from psenet.launcher.detection.review import Picture, Review, draw_marks, write_review
from psenet.launcher.engine.events import Evaluated, StepDone
from psenet.launcher.engine.job import Job
from psenet.launcher.engine.schedule import Position
from psenet.launcher.runs.checkpoint import Manifest, State
from psenet.launcher.runs.dashboards import Dashboards
from psenet.launcher.runs.flat_config import flat_config
from psenet.launcher.runs.metrics import MetricsLog, Row
from psenet.launcher.runs.saver import Saver
from psenet.launcher.runtime.link import Link
from psenet.launcher.runtime.messages import Finishing, Phase

#: The most training time that a crash can cost.
SAVE_SECONDS = 600


class Recorder:
    def __init__(self, job: Job, link: Link, ranks: int) -> None:
        self._job, self._link, self._leads = job, link, link.rank == 0
        resumed_from = job.checkpoint.folder if job.checkpoint else None
        self._saver = Saver(job.request.folder, resumed_from, lambda busy: link.send(Finishing(busy)))
        self._saved_at = time.monotonic()
        if self._leads:
            self._metrics = MetricsLog(job.request.folder.metrics, job.start.step)
            if job.checkpoint:
                self._metrics.append({"event": "resume", "step": job.start.step, "ranks": ranks, "time": time.time()})
            self._dashboards = _open_dashboards(job)

    @property
    def save_seconds(self) -> float:
        return self._saver.seconds

    def step(self, position: Position, values: dict[str, Any]) -> None:
        if self._leads:
            self._saver.check()
            self._link.send(StepDone(position, self._write_row("train", position, values)))

    def evaluation(self, position: Position, values: dict[str, Any], event: str = "eval") -> None:
        if self._leads:
            self._link.send(Evaluated(self._write_row(event, position, values)))

    def review(self, review: Review, samples: Iterable[Picture]) -> None:
        """Call this before `evaluation`, whose row tells a resume that nothing is left to do."""
        if self._leads:
            write_review(self._job.request.folder.review, review)
            self._dashboards.keep_samples(review.split, review.step, map(draw_marks, samples))

    def save_is_due(self, position: Position) -> bool:
        every = self._job.config.train_cfg.save_every
        counted = position.iter == 0 or (every > 0 and position.step % every == 0)
        return counted or time.monotonic() - self._saved_at > SAVE_SECONDS

    def save(self, position: Position, state: Callable[[], State]) -> None:
        if not self._leads:
            return
        self._link.enter(Phase(f"saving step {position.step}"))
        manifest = Manifest(
            epoch=position.epoch,
            iter=position.iter,
            step=position.step,
            steps_per_epoch=position.steps_per_epoch,
            lineage=self._job.lineage,
            data_fingerprint=self._job.data.fingerprints["train"],
            config=to_plain(self._job.config),
        )
        self._saver.wait()  # else two copies of the state would be in memory
        self._metrics.sync()
        self._saver.save(manifest, state())
        self._saved_at = time.monotonic()

    def finish_saving(self) -> None:
        self._link.enter(Phase("finishing a save"))
        self._saver.wait()

    def close(self) -> None:
        self.finish_saving()
        if self._leads:
            self._dashboards.close()

    def _write_row(self, event: str, position: Position, values: dict[str, Any]) -> Row:
        """`epoch` is the one that the step belongs to, counted from 1 as in the log."""
        epoch = position.epoch + (position.iter > 0)
        row = {"event": event, "step": position.step, "epoch": epoch, **values, "time": time.time()}
        self._metrics.append(row)
        self._dashboards.add(row)
        return row


def _open_dashboards(job: Job) -> Dashboards:
    options = job.config.train_cfg
    last_step = job.start.step + job.start.steps_left(options.epoch)
    settings = dict(flat_config(job.config))
    return Dashboards(job.request.folder, options.dashboards, last_step, job.lineage[-1], settings)
