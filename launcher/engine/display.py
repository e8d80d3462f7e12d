"""Shows a run: a progress bar on a terminal, and the original's log lines anywhere else."""

import collections
import contextlib
import datetime
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from psenet.configs.schema import TrainConfig
from psenet.launcher.engine.events import Evaluated, Evaluating, Notice, StepDone
from psenet.launcher.runtime.supervisor import StopRequested

_AVERAGED = ("seconds", "loss", "loss_text", "loss_kernel", "iou_text", "iou_kernel")


class Display:
    def __init__(self, config: TrainConfig) -> None:
        #: Once set, every message also goes to the end of this file.
        self.log: Path | None = None
        self._stream = sys.stdout
        self._noticed: set[str] = set()
        self.expect(config)

    def expect(self, config: TrainConfig) -> None:
        """Say how long the run is. That may change until the first step."""
        self._steps = _Bar(config) if self._stream.isatty() else _LogLines(config, self._stream)

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *_: object) -> None:
        with _ignoring_lost_output():
            self._steps.close()

    def say(self, text: str) -> None:
        with _ignoring_lost_output():
            self._steps.print(text)
        self.record(text)

    def record(self, text: str) -> None:
        if self.log:
            with contextlib.suppress(OSError), self.log.open("a", encoding="utf-8", errors="replace") as file:
                file.write(f"{time.strftime('%F %T')} {text}\n")

    def show(self, event: Any) -> None:
        match event:
            case StepDone():
                with _ignoring_lost_output():
                    self._steps.step(event)
            case Evaluating():
                self._steps.evaluating(event)
            case Evaluated(row):
                self.say(_describe_evaluation(row))
                if "explanation" in row:
                    self.say(row["explanation"])
            case Notice(text) | str(text) if text not in self._noticed:
                self._noticed.add(text)
                self.say(text)
            case StopRequested(signal):
                again = " Press Ctrl-C again to quit without saving." if signal == "SIGINT" else ""
                self.say(f"Got {signal}: saving after this step.{again}")


def _ignoring_lost_output() -> contextlib.suppress:
    """A closed terminal or pipe, or a full disk, is no reason to lose the run."""
    return contextlib.suppress(OSError)


def _describe_evaluation(row: dict[str, Any]) -> str:
    weights = "" if row["weights_step"] == row["step"] else f", with the best weights (step {row['weights_step']})"
    if "min_score" in row:
        weights += f", tuned to min_score={row['min_score']:g} and min_area={row['min_area']:g}"
    return (
        f"Epoch {row['epoch']}, {row['split']} split{weights}: precision {row['precision']:.4f}, "
        f"recall {row['recall']:.4f}, hmean {row['hmean']:.4f}{' (the best so far)' if row.get('best') else ''}"
    )


class _LogLines:
    """People parse these, so they keep the original's form: running means and times over the epoch."""

    def __init__(self, config: TrainConfig, stream: Any) -> None:
        self._config, self._stream = config, stream
        self._next_step = self._count = 0
        self._sums: dict[str, float] = {}

    def print(self, text: str) -> None:
        print(text, file=self._stream, flush=True)

    def step(self, event: StepDone) -> None:
        row, length = event.row, event.position.steps_per_epoch
        number = event.position.iter or length
        if number == 1 or row["step"] != self._next_step:
            self._count, self._sums = 0, dict.fromkeys(_AVERAGED, 0.0)
            self.print(f"\nEpoch: [{row['epoch']} | {self._config.epoch}]")
        self._next_step, self._count = row["step"] + 1, self._count + 1
        self._sums = {key: total + row[key] for key, total in self._sums.items()}
        if (number - 1) % self._config.log_every == 0:
            seconds, loss, text, kernel, iou_text, iou_kernel = (self._sums[key] / self._count for key in _AVERAGED)
            self.print(
                f"({number}/{length}) LR: {row['lr']:.6f} | Batch: {seconds:.3f}s | "
                f"Total: {seconds * number / 60:.0f}min | ETA: {seconds * (length - number) / 60:.0f}min | "
                f"Loss: {loss:.3f} | Loss(text/kernel): {text:.3f}/{kernel:.3f} | "
                f"IoU(text/kernel): {iou_text:.3f}/{iou_kernel:.3f}"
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
    def __init__(self, config: TrainConfig) -> None:
        self._epochs = config.epoch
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
        self._console.print(text)

    def step(self, event: StepDone) -> None:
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
            description=f"Epoch {row['epoch']}/{self._epochs}",
            completed=event.position.batch,
            total=event.position.batch + left,
            status=f"loss {mean['loss']:.3f}  lr {row['lr']:.1e}  {speed:.1f} img/s  "
            f"{datetime.timedelta(seconds=round(left * mean['seconds']))} left",
        )
        self._progress.update(self._detail, visible=False)
        self._progress.start()

    def evaluating(self, event: Evaluating) -> None:
        self._progress.update(
            self._detail,
            description=f"Scoring {event.split}",
            completed=event.done,
            total=event.total,
            status=f"{event.done}/{event.total} images",
            visible=True,
        )

    def close(self) -> None:
        self._progress.update(self._detail, visible=False)
        if self._progress.live.is_started:
            self._progress.stop()
