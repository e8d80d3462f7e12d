"""Runs a task's evaluations during training. Only `val` chooses the best weights, and can end the run early."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle

from psenet.datasets.loading.seeding import generators_kept
from psenet.errors import ConfigError
from psenet.launcher.engine import budget
from psenet.launcher.engine.batches import TaskData
from psenet.launcher.engine.evaluation import Evaluation, EvaluationCutShort
from psenet.launcher.engine.job import Job
from psenet.launcher.engine.run import Run
from psenet.launcher.engine.schedule import Schedule
from psenet.launcher.engine.task import Task
from psenet.launcher.engine.trainer import Trainer
from psenet.launcher.runs import best
from psenet.launcher.runs.checkpoint import Arrays
from psenet.launcher.runs.metrics import Row
from psenet.launcher.runtime.process_group import ProcessGroup
from psenet.models.weights.files import read_weights

#: Of the time that a budget gives to timing.
_TIMING_SHARE = 0.05


class Evaluator:
    def __init__(
        self, job: Job, task: Task, trainer: Trainer, run: Run, data: TaskData, schedule: Schedule, group: ProcessGroup
    ) -> None:
        self._job = job
        self._task = task
        self._trainer = trainer
        self._run = run
        self._data = data
        self._schedule = schedule
        self._group = group

    def try_out(self) -> None:
        """A new validation tries one batch, so that a mistake shows at once."""
        options = self._job.options
        if not self._job.val_fingerprint or self._run.best():
            return
        values = self._values("val", None, None, is_trial=True)
        if values is not None and (options.best or options.patience) and self._job.metric.lstrip("-") not in values:
            raise ConfigError(
                f"train_cfg.best is {options.best!r}, which {type(self._task).__name__}.evaluate does not return. "
                f"Set train_cfg.best to one of {', '.join(values)}, with a minus before one that should fall."
            )

    def evaluate(self, names: Sequence[str]) -> None:
        schedule = self._schedule
        for name in names:
            if name != "val":
                self._report(name)
            elif schedule.progress.validated != self._run.step:
                self._validate()
        if schedule.is_out_of_patience and self._run.steps != self._run.step:
            self._run.steps = self._run.step
            if self._run.position.is_after_loop:
                self.evaluate(self._job.plan.final_evaluations)

    def time_evaluations(self) -> dict[str, float]:
        plan = self._job.plan
        names = dict.fromkeys((*plan.evaluations, *plan.final_evaluations)) if self._job.options.evaluates else {}
        measure = functools.cache(self._time)
        return {name: self._task.evaluation_seconds(name, measure, self._run.ranks) for name in names}

    def _validate(self) -> None:
        kept = self._run.best()
        values = self._values("val", None, kept.step if kept else None)
        merit = self._run.gather([values and best.merit(values, self._job.metric)])[0]
        self._schedule.note_validation(self._run.step, merit)
        self._trainer.note_validation(merit)
        if values is not None:
            ending = {"early_stop": True} if self._schedule.is_out_of_patience else {}
            with self._trainer.averaged():  # which the run then takes, if they are the best
                self._run.log("val", **values, **ending)

    def _report(self, name: str) -> None:
        """Any other evaluation is of what the run hands on: its best weights, where it keeps such."""
        kept = self._run.best(wait=True) if self._job.val_fingerprint else None
        values = self._values(name, kept, kept.step if kept else None)
        if values is not None:
            self._run.log(values.pop("split", name), **values, weights_step=kept.step if kept else self._run.step)

    def _time(self, name: str) -> float:
        """From the pace of its first items."""
        began = time.perf_counter()
        allowed = _TIMING_SHARE * budget.timed_seconds(self._job.options.budget_seconds)
        marks: list[tuple[float, float]] = []

        def has_seen_enough(share: float) -> bool:
            marks.append((share, time.perf_counter()))
            return len(marks) >= budget.FEWEST_TIMED and share > marks[1][0] and marks[-1][1] - marks[0][1] >= allowed

        try:
            self._values(name, None, None, has_seen_enough=has_seen_enough)
        except EvaluationCutShort:
            if len(marks) >= budget.FEWEST_TIMED and marks[-1][0] > marks[1][0]:
                (share_before, before), (share, now) = marks[1], marks[-1]
                return now - began + (1 - share) * (now - before) / (share - share_before)
        return time.perf_counter() - began

    def _values(
        self,
        name: str,
        kept: best.Best | None,
        best_step: int | None,
        is_trial: bool = False,
        has_seen_enough: Callable[[float], bool] | None = None,
    ) -> Row | None:
        """Only rank 0 gets them."""

        def weights() -> Arrays:
            if self._run.rank:
                return self._group.share(None)
            path = self._run.folder / best.WEIGHTS
            return self._group.share(read_weights(path) if kept else self._trainer.weights_for_inference())

        @contextlib.contextmanager
        def model() -> Iterator[Any]:
            with self._trainer.evaluating(weights()):
                yield self._trainer.model

        self._run.progress(f"preparing to evaluate on data.{name}", starting=is_trial)
        evaluation = Evaluation(
            name=name,
            run=self._run,
            group=self._group,
            best=kept,
            best_step=best_step,
            is_trial=is_trial,
            has_seen_enough=has_seen_enough,
            weights=weights,
            model=model,
            batches=self._data.validation_batches,
            length=self._job.plan.val_length,
            around_batch=self._trainer.validating_a_batch,
        )
        with paddle.no_grad(), generators_kept():
            values = self._task.validate(evaluation)
        return None if self._run.rank else values
