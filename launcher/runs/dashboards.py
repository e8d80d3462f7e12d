"""Mirrors `metrics.jsonl` and some sample predictions to TensorBoard and VisualDL, where they are installed.

The logs are only a view. Each start deletes them and replays the rows that the resume has kept, so no step
shows twice, and a branch has its origin's history. VisualDL has no other way to take a step back.
"""

import contextlib
import importlib.util
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Protocol

from psenet.datasets.images import decode_image, read_header
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runs.metrics import Row, read_rows

#: Longer runs show every Nth step. Both viewers draw far fewer points than this.
MAX_STEPS = 10_000
_FLUSH_SECONDS = 10
_TRAINING = ("loss", "loss_text", "loss_kernel", "iou_text", "iou_kernel", "lr", "grad_norm")
_SPEED = ("images_per_second", "data_seconds", "compute_seconds", "wait_seconds")
_SCORES = ("precision", "recall", "hmean")


class _Log(Protocol):
    def add(self, step: int, when: float, scalars: dict[str, float], jpegs: dict[str, bytes]) -> None: ...
    def flush(self) -> None: ...
    def close(self) -> None: ...


class _TensorBoard:
    """One level below `SummaryWriter`, whose multiprocessing queue would leak semaphores when a rank is killed."""

    def __init__(self, folder: Path) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event

        self._writer, self._new_event = EventsWriter(str(folder / "events")), Event
        self.flush, self.close = self._writer.flush, self._writer.close

    def add(self, step: int, when: float, scalars: dict[str, float], jpegs: dict[str, bytes]) -> None:
        event = self._new_event(step=step, wall_time=when)
        for tag, value in scalars.items():
            event.summary.value.add(tag=tag, simple_value=value)
        for tag, jpeg in jpegs.items():
            image = event.summary.value.add(tag=tag).image
            image.width, image.height = read_header(jpeg, tag).size(False)
            image.colorspace, image.encoded_image_string = 3, jpeg
        self._writer.write_event(event)


class _VisualDL:
    def __init__(self, folder: Path) -> None:
        from visualdl import LogWriter

        self._writer = LogWriter(str(folder))
        self.flush, self.close = self._writer.flush, self._writer.close

    def add(self, step: int, when: float, scalars: dict[str, float], jpegs: dict[str, bytes]) -> None:
        milliseconds = round(when * 1000)
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, step, milliseconds)
        for tag, jpeg in jpegs.items():
            self._writer.add_image(tag, decode_image(jpeg, tag), step, milliseconds)


#: By their names in `train_cfg.dashboards`: the library that each needs, and its log.
_KINDS: dict[str, tuple[str, Callable[[Path], _Log]]] = {
    "tensorboard": ("tensorboardX", _TensorBoard),
    "visualdl": ("visualdl", _VisualDL),
}


class Dashboards:
    """Never raises: a dashboard that fails is reported once and dropped."""

    def __init__(
        self, folder: RunFolder, names: Collection[str], last_step: int, notify: Callable[[str], None]
    ) -> None:
        """Call this once `metrics.jsonl` is cut back to the checkpoint. `last_step` ends the schedule."""
        self._samples, self._notify = folder.dashboards / "samples", notify
        self._stride = max(1, math.ceil(last_step / MAX_STEPS))
        self._flushed_at = time.monotonic()
        self._logs: dict[str, _Log] = {}
        for old in (*folder.dashboards.glob("events.out.*"), *folder.dashboards.glob("vdlrecords.*")):
            with contextlib.suppress(OSError):  # on Windows, while a viewer has it open
                old.unlink()
        for name, (library, log) in _KINDS.items():
            with self._dropping_on_failure(name):
                if name in names and importlib.util.find_spec(library):
                    self._samples.mkdir(parents=True, exist_ok=True)
                    self._logs[name] = log(folder.dashboards)
        for row in read_rows(folder.metrics) if self._logs else ():
            self.add(row)

    def add(self, row: Row) -> None:
        event, step = row.get("event"), row["step"]
        if event != "eval" and (event != "train" or step % self._stride):
            return
        flush = event == "eval" or time.monotonic() - self._flushed_at > _FLUSH_SECONDS
        for name, log in list(self._logs.items()):
            with self._dropping_on_failure(name):
                log.add(step, row["time"], _scalars(row), self._jpegs(row["split"], step) if event == "eval" else {})
                if flush:
                    log.flush()
                    self._flushed_at = time.monotonic()

    def keep_samples(self, split: str, step: int, samples: Iterable[bytes]) -> None:
        """JPEG files, which are shown with the evaluation's row, now and at each replay."""
        with self._dropping_on_failure(*self._logs):
            for number, jpeg in enumerate(samples if self._logs else (), 1):
                (self._samples / f"{split}-{step:09d}-{number}.jpg").write_bytes(jpeg)

    def close(self) -> None:
        for name, log in list(self._logs.items()):
            with self._dropping_on_failure(name):
                log.close()

    def _jpegs(self, split: str, step: int) -> dict[str, bytes]:
        paths = sorted(self._samples.glob(f"{split}-{step:09d}-*.jpg"))
        return {f"{split}/sample_{number}": path.read_bytes() for number, path in enumerate(paths, 1)}

    @contextlib.contextmanager
    def _dropping_on_failure(self, *names: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # such as a library that does not fit the installed protobuf
            for name in names:
                self._logs.pop(name, None)
                self._notify(
                    f"Training goes on without the {name} log, which failed: {type(error).__name__}: {error}. "
                    "To stop trying, leave it out of train_cfg.dashboards."
                )


def _scalars(row: Row) -> dict[str, float]:
    groups = {row["split"]: _SCORES} if row["event"] == "eval" else {"train": _TRAINING, "speed": _SPEED}
    return {f"{group}/{key}": row[key] for group, keys in groups.items() for key in keys if key in row}
