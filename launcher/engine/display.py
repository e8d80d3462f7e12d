"""Shows a run: a progress bar on a terminal, and the original's log lines anywhere else."""

import collections
import contextlib
import datetime
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from psenet.datasets.loading.order import final_batches_in
from psenet.launcher.runs import messages
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runs.metrics import Row, describe_values, task_values
from psenet.launcher.runs.recorder import RowWritten
from psenet.launcher.runtime.link import Output
from psenet.launcher.runtime.supervisor import StopRequested
from psenet.system import files
from psenet.system.logs import printable

_BAR_SECONDS = 0.1


class Outline(NamedTuple):
    """How a run is shown."""

    noun: str = "samples"
    log_every: int = 20
    describe: Callable[[Row], str] = describe_values
    #: About how many times as much work a step is in the last tenth of the run.
    final_work: float = 1


class Display:
    def __init__(self, animates: bool = True) -> None:
        self._animates = animates
        #: It stays open, so that the last words go to this run's folder even if that has been moved.
        self._log: BinaryIO | None = None
        self._steps: _LogLines | _Bar | None = None
        self._forecast = Forecast(1)

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def end(self) -> None:
        """Undoes `begin`."""
        self.pause()
        self._steps = None
        log, self._log = self._log, None
        if log:
            with contextlib.suppress(OSError):
                log.close()

    @property
    def seconds_left(self) -> float | None:
        return self._forecast.seconds_left

    def pause(self) -> None:
        """The bar stands still until the next step."""
        with _ignoring_lost_output():
            if self._steps:
                self._steps.pause()

    def begin(self, folder: RunFolder, outline: Outline) -> None:
        """From here on, messages also go to the run's log."""

        def open_log() -> BinaryIO:
            folder.logs.mkdir(exist_ok=True)
            return files.open_log(folder.logs / "supervisor.log")

        self._log = files.retrying(folder.logs, open_log)
        self._describe = outline.describe
        self._forecast = Forecast(outline.final_work)
        self._steps = (_Bar if self._animates and _on_terminal() else _LogLines)(outline, self._forecast)

    def say(self, text: str) -> None:
        self._write(printable(text) + "\n")
        self.record(text)

    def record(self, text: str) -> None:
        if self._log:
            with contextlib.suppress(OSError):  # the text stays in the buffer, and goes with the next
                self._log.write(f"{time.strftime('%F %T')} {printable(text)}\n".encode(errors="replace"))
                self._log.flush()

    def show(self, event: Any) -> None:
        match event:
            case RowWritten(row={"event": "train"}) if self._steps:
                self._forecast.update(event)
                with _ignoring_lost_output():
                    self._steps.step(event)
            case RowWritten(row={"split": _} as row):
                self._show_scores(row)
            case messages.Progress() if self._steps:
                self._steps.progress(event)
            case Output(text) if text:
                self._write(text)
            case StopRequested(signal):
                again = " Press Ctrl-C again to quit without saving." if signal == "SIGINT" else ""
                self.say(f"Got {signal}: saving after this step.{again}" if self._steps else f"Got {signal}.")

    def _show_scores(self, row: Row) -> None:
        weights = f", with the best weights (step {row['weights_step']})" if row["weights_step"] != row["step"] else ""
        best = " (the best so far)" if row.get("best") else ""
        self.say(f"Epoch {row['epoch']}, {row['split']} split{weights}: {self._describe(row)}{best}")
        if "explanation" in row:
            self.say(row["explanation"])

    def _write(self, text: str) -> None:
        with _ignoring_lost_output():
            if isinstance(self._steps, _Bar):
                self._steps.write(text)
            else:
                print(text, end="", flush=True)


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
    """The time left for the whole run, from its latest steps and from the time that has gone by between steps."""

    def __init__(self, final_work: float) -> None:
        self.seconds_left: float | None = None
        self._final_work = final_work
        self._recent: collections.deque[float] = collections.deque(maxlen=100)
        self._was_final = False
        self._last: Row | None = None
        self._steps = 0
        self._between = 0.0

    def update(self, event: RowWritten) -> None:
        row = event.row
        if event.steps is None:
            return
        left = event.steps - row["step"]
        final = min(left, final_batches_in(event.steps))
        is_final = left < final_batches_in(event.steps)
        if is_final != self._was_final or self._steps == 1:  # the first step counts only while it is alone
            self._recent.clear()
        if self._last and self._last["step"] + 1 == row["step"]:
            self._between += max(0, row["time"] - self._last["time"] - row["seconds"])
        self._recent.append(row["seconds"] / (self._final_work if is_final else 1))
        self._was_final = is_final
        self._last = row
        self._steps += 1
        work = left - final + final * self._final_work
        self.seconds_left = work * sum(self._recent) / len(self._recent) + left * self._between / self._steps


class _LogLines:
    """People parse these, so they keep the original's form. Means and `Total` cover the epoch, and `ETA` the run."""

    def __init__(self, outline: Outline, forecast: Forecast) -> None:
        self._outline = outline
        self._forecast = forecast
        self._next_step = 0
        self._sums: collections.Counter[str] = collections.Counter()
        self._counts: collections.Counter[str] = collections.Counter()

    def step(self, event: RowWritten) -> None:
        row = event.row
        number = event.position.iter or event.position.steps_per_epoch
        if number == 1 or row["step"] != self._next_step:
            self._sums.clear()
            self._counts.clear()
            _print(f"\nEpoch: [{row['epoch']} | {event.epochs or '?'}]")
        self._next_step = row["step"] + 1
        values = {"seconds": row["seconds"], **task_values(row)}
        self._sums.update(values)
        self._counts.update(values.keys())
        if (number - 1) % self._outline.log_every == 0:
            _print(self._line(event, number))

    def progress(self, event: messages.Progress) -> None:
        pass

    def pause(self) -> None:
        pass

    def _line(self, event: RowWritten, number: int) -> str:
        means = event.row | {key: total / self._counts[key] for key, total in self._sums.items()}
        length = event.position.steps_per_epoch
        if length and event.steps is not None:
            length = min(length, number + event.steps - event.position.step)
        left = self._forecast.seconds_left
        fields = [
            f"LR: {means['lr']:.6f}" if "lr" in means else "",
            f"Batch: {means['seconds']:.3f}s",
            f"Total: {means['seconds'] * number / 60:.0f}min",
            "" if left is None else f"ETA: {left / 60:.0f}min",
            f"Loss: {means['loss']:.3f}" if "loss" in means else "",
            self._outline.describe(means),
        ]
        return f"({number}/{length or '?'}) " + " | ".join(filter(None, fields))


class _WithFooter(Progress):
    footer = ""

    def get_renderables(self) -> Iterator[RenderableType]:
        yield from super().get_renderables()
        yield Text(self.footer, style="dim")


class _Bar:
    def __init__(self, outline: Outline, forecast: Forecast) -> None:
        self._unit = outline.noun.replace("images", "img")
        self._forecast = forecast
        self._recent: collections.deque[Row] = collections.deque(maxlen=30)
        self._drawn_at = 0.0
        self._unfinished_line = ""
        self._console = Console(file=sys.stdout, highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._progress = _WithFooter(
            TextColumn("{task.description}", markup=False),
            BarColumn(None),
            TextColumn("{task.fields[status]}", markup=False),
            console=self._console,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._training = self._progress.add_task("", status="")
        self._detail = self._progress.add_task("", status="", visible=False)

    def write(self, text: str) -> None:
        """Above the bar, and so a whole line at a time."""
        *lines, self._unfinished_line = (self._unfinished_line + text).split("\n")
        for line in lines:
            self._console.print(Text.from_ansi(line))

    def step(self, event: RowWritten) -> None:
        row = event.row
        self._recent.append(row)
        if time.monotonic() < self._drawn_at + _BAR_SECONDS and row["step"] != event.steps:
            return
        self._drawn_at = time.monotonic()
        length = f" of {event.steps}" if event.steps else ""
        self._progress.footer = (
            f"Step {row['step']}{length}, {self._mean('seconds'):.2f} s each: data {self._mean('data_seconds'):.2f}, "
            f"compute {self._mean('compute_seconds'):.2f}, waiting for peers {self._mean('wait_seconds'):.2f}"
        )
        left = self._forecast.seconds_left
        shown = ["loss"] if "loss" in row else list(task_values(row))[:2]
        fields = [
            *(f"{key} {self._mean(key):.3f}" for key in shown),
            f"lr {row['lr']:.1e}" if "lr" in row else "",
            f"{row['images_per_second'] * row['seconds'] / self._mean('seconds'):.1f} {self._unit}/s",
            "" if left is None else f"{datetime.timedelta(seconds=round(left))} left",
        ]
        self._progress.update(
            self._training,
            description=f"Epoch {row['epoch']}/{event.epochs or '?'}",
            completed=row["step"],
            total=event.steps,
            status="  ".join(filter(None, fields)),
        )
        self._progress.update(self._detail, visible=False)
        self._progress.start()

    def progress(self, event: messages.Progress) -> None:
        status = f"{event.done}/{event.total}"
        self._progress.update(
            self._detail, description=event.title, completed=event.done, total=event.total, status=status, visible=True
        )

    def pause(self) -> None:
        self._progress.update(self._detail, visible=False)
        if self._progress.live.is_started:
            self._progress.stop()

    def _mean(self, key: str) -> float:
        values = [row[key] for row in self._recent if key in row]
        return sum(values) / len(values) or 1e-9
