"""Shows a run: a progress bar on a terminal, and the original's log lines anywhere else."""

import collections
import contextlib
import datetime
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, BinaryIO

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from psenet.datasets.loading.order import final_batches_in
from psenet.launcher.engine.budget import Timing
from psenet.launcher.engine.evaluation import Evaluating
from psenet.launcher.engine.job import Job, RowWritten
from psenet.launcher.engine.schedule import Position
from psenet.launcher.runs.metrics import Row, task_values
from psenet.launcher.runtime.supervisor import StopRequested
from psenet.system import files
from psenet.system.logs import printable


class Display:
    def __init__(self) -> None:
        #: It stays open, so that the last words go to this run's folder even if that has been moved.
        self._log: BinaryIO | None = None
        self._steps: _LogLines | _Bar | None = None

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        if self._log:
            with contextlib.suppress(OSError):
                self._log.close()

    def close(self) -> None:
        steps, self._steps = self._steps, None
        with _ignoring_lost_output():
            if steps:
                steps.close()

    def begin(self, job: Job, describe: Callable[[Row], str], timing: Timing | None = None) -> None:
        """`describe` is the task's, and `timing` a rehearsal's. From here on, messages also go to the run's log."""

        def open_log() -> BinaryIO:
            job.folder.logs.mkdir(exist_ok=True)
            return files.open_log(job.folder.logs / "supervisor.log")

        self._log, self._describe = files.retrying(job.folder.logs, open_log), describe
        self._forecast = Forecast(job, timing)
        self._steps = _Bar(job, self._forecast) if _on_terminal() else _LogLines(job, self._forecast, describe)

    def say(self, text: str) -> None:
        with _ignoring_lost_output():
            self._steps.print(text) if self._steps else _print(text)
        self.record(text)

    def record(self, text: str) -> None:
        if self._log:
            with contextlib.suppress(OSError):  # the text stays in the buffer, and goes with the next
                self._log.write(f"{time.strftime('%F %T')} {printable(text)}\n".encode(errors="replace"))
                self._log.flush()

    def show(self, event: Any) -> None:
        if isinstance(event, RowWritten) and self._steps:
            self._forecast.update(event)
        match event:
            case RowWritten(row={"event": "train"}) if self._steps:
                with _ignoring_lost_output():
                    self._steps.step(event)
            case RowWritten(row={"split": split} as row):
                weights = f", with the best weights (step {row['weights_step']})" * (row["weights_step"] != row["step"])
                best = " (the best so far)" * row.get("best", False)
                self.say(f"Epoch {row['epoch']}, {split} split{weights}: {self._describe(row)}{best}")
                if "explanation" in row:
                    self.say(row["explanation"])
            case Evaluating() if self._steps:
                self._steps.evaluating(event)
            case StopRequested(signal):
                again = " Press Ctrl-C again to quit without saving." if signal == "SIGINT" else ""
                self.say(f"Got {signal}: saving after this step.{again}")


def _print(text: str) -> None:
    print(printable(text), flush=True)


def _on_terminal() -> bool:
    with _ignoring_lost_output():
        return bool(sys.stdout) and sys.stdout.isatty()
    return False


def _ignoring_lost_output() -> contextlib.suppress:
    """A closed terminal or pipe, or a full disk, is no reason to lose the run."""
    return contextlib.suppress(OSError, ValueError)


class Forecast:
    """The time left for the whole run, from its latest steps and evaluations. `timing` serves until there are such."""

    def __init__(self, job: Job, timing: Timing | None = None) -> None:
        self._job, self._timing = job, timing or Timing(step=1, final_step=job.plan.final_work)
        self._evaluations = dict(self._timing.evaluations)
        self._recent: collections.deque[float] = collections.deque(maxlen=100)
        self._is_final = self._has_warmed_up = False
        self._last_time = 0.0

    def update(self, event: RowWritten) -> None:
        row, position, epochs = event.row, event.position, self._job.options.epoch
        if row["event"] == "train":
            is_final = position.steps_left(epochs) < final_batches_in(epochs, position.steps_per_epoch)
            if is_final != self._is_final or not self._has_warmed_up:  # the first of a kind counts only while alone
                self._has_warmed_up = is_final == self._is_final and bool(self._recent)
                self._recent.clear()
            self._is_final = is_final
            self._recent.append(row["seconds"])
        elif "split" in row and self._last_time:
            self._evaluations[row["split"] if row["event"] == "eval" else row["event"]] = row["time"] - self._last_time
        self._last_time = row["time"]

    def seconds_left(self, position: Position) -> float:
        timing, plan = self._timing, self._job.plan
        pace = statistics.fmean(self._recent) / (timing.final_step if self._is_final else timing.step)
        now = replace(
            timing, step=timing.step * pace, final_step=timing.final_step * pace, evaluations=self._evaluations
        )
        return now.seconds_left(position, self._job.options, plan.evaluations, plan.final_evaluations)


class _LogLines:
    """People parse these, so they keep the original's form. Means and `Total` cover the epoch, and `ETA` the run."""

    def __init__(self, job: Job, forecast: Forecast, describe: Callable[[Row], str]) -> None:
        self._options, self._forecast, self._describe = job.options, forecast, describe
        self._next_step = self._count = 0
        self._sums: collections.Counter[str] = collections.Counter()

    def print(self, text: str) -> None:
        _print(text)

    def step(self, event: RowWritten) -> None:
        row, length = event.row, event.position.steps_per_epoch
        number = event.position.iter or length
        length = min(length, number + event.position.steps_left(self._options.epoch))
        if number == 1 or row["step"] != self._next_step:
            self._count, self._sums = 0, collections.Counter()
            self.print(f"\nEpoch: [{row['epoch']} | {math.ceil(self._options.epoch)}]")
        self._next_step, self._count = row["step"] + 1, self._count + 1
        self._sums.update({"seconds": row["seconds"], **task_values(row)})
        if (number - 1) % self._options.log_every == 0:
            means = row | {key: total / self._count for key, total in self._sums.items()}
            seconds, left, rest = means["seconds"], self._forecast.seconds_left(event.position), self._describe(means)
            self.print(
                f"({number}/{length}) LR: {row['lr']:.6f} | Batch: {seconds:.3f}s | "
                f"Total: {seconds * number / 60:.0f}min | ETA: {left / 60:.0f}min | "
                f"Loss: {means['loss']:.3f}{rest and f' | {rest}'}"
            )

    def evaluating(self, event: Evaluating) -> None:
        pass

    def close(self) -> None:
        pass


class _WithFooter(Progress):
    footer = ""

    def get_renderables(self) -> Iterator[RenderableType]:
        yield from super().get_renderables()
        yield Text(self.footer, style="dim")


class _Bar:
    def __init__(self, job: Job, forecast: Forecast) -> None:
        self._epochs, self._noun, self._forecast = job.options.epoch, job.plan.noun, forecast
        self._recent: collections.deque[dict[str, Any]] = collections.deque(maxlen=30)
        self._console = Console(file=sys.stdout, highlight=False, markup=False, emoji=False, soft_wrap=True)
        columns = TextColumn("{task.description}"), BarColumn(None), TextColumn("{task.fields[status]}")
        self._progress = _WithFooter(
            *columns,
            console=self._console,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._training = self._progress.add_task("", status="")
        self._detail = self._progress.add_task("", status="", visible=False)

    def print(self, text: str) -> None:
        self._console.print(printable(text))

    def step(self, event: RowWritten) -> None:
        self._recent.append(event.row)
        keys = ("loss", "seconds", "data_seconds", "compute_seconds", "wait_seconds")
        mean = {key: sum(row[key] for row in self._recent) / len(self._recent) for key in keys}
        row, left = event.row, event.position.steps_left(self._epochs)
        self._progress.footer = (
            f"Step {row['step']} of {row['step'] + left}, {mean['seconds']:.2f} s each: "
            f"data {mean['data_seconds']:.2f}, compute {mean['compute_seconds']:.2f}, "
            f"waiting for peers {mean['wait_seconds']:.2f}"
        )
        speed = row["images_per_second"] * row["seconds"] / mean["seconds"]
        self._progress.update(
            self._training,
            description=f"Epoch {row['epoch']}/{math.ceil(self._epochs)}",
            completed=event.position.batch,
            total=event.position.batch + left,
            status=f"loss {mean['loss']:.3f}  lr {row['lr']:.1e}  {speed:.1f} {self._noun.replace('images', 'img')}/s  "
            f"{datetime.timedelta(seconds=round(self._forecast.seconds_left(event.position)))} left",
        )
        self._progress.update(self._detail, visible=False)
        self._progress.start()

    def evaluating(self, event: Evaluating) -> None:
        self._progress.update(
            self._detail,
            description=f"Scoring {event.name}",
            completed=event.done,
            total=event.total,
            status=f"{event.done}/{event.total} {self._noun}",
            visible=True,
        )

    def close(self) -> None:
        self._progress.update(self._detail, visible=False)
        if self._progress.live.is_started:
            self._progress.stop()
