"""Reads what a run folder holds so far. It takes no lock, and any file may be missing or half written."""

import contextlib
import itertools
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from psenet.errors import CheckpointError
from psenet.launcher.runs import best
from psenet.launcher.runs.checkpoint import (
    MANIFEST,
    Damaged,
    flat_config,
    parse_manifest,
    read_manifest,
    read_versioned_json,
)
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runs.metrics import Row, read_rows, task_values
from psenet.launcher.runs.original import is_originals
from psenet.launcher.runs.status import Status, read_status

#: For the runs in turn. They show on light and on dark backgrounds.
PALETTE = ("#2f7de1", "#e8710a", "#12a37f", "#c2479b", "#8a63d2", "#b8960c", "#1aa5c4", "#d6453d")
_FROM_THE_ENGINE = ("lr", "images_per_second", "seconds")

#: Two rows: steps, and the finite value at each.
Series = NDArray[np.float64]


class Subject:
    """What a kind of task adds to the report of its runs. This one serves any task."""

    #: The metric that chooses the best weights, where a run does not say.
    metric: str | None = None
    noun = "Samples"
    #: Pairs of a key in the rows and what to call it, and of a label and a key to show beside each score.
    names: tuple[tuple[str, str], ...] = ()
    details: tuple[tuple[str, str], ...] = ()
    has_test = False

    def covers(self, run: "Run", folder: RunFolder) -> bool:
        """Whether a run is of this kind. Its config and its rows have been read."""
        return True

    def read_review(self, folder: RunFolder) -> object:
        """What `section` shows of a run. Raises `Damaged`."""
        return None

    def evaluation_charts(self, run: "Run") -> dict[str, list[tuple[str, str]]]:
        """By chart, the split and the key of each line. The run's own metric comes first."""
        keys = dict.fromkeys(key for row in run.evaluations for key in task_values(row))
        ordered = sorted(keys, key=lambda key: key != run.metric)
        return {f"{key} in evaluation": [("val", key), ("test", key)] for key in ordered}

    def section(self, templates: jinja2.Environment) -> jinja2.Template | None:
        """A part of the page, which gets this kind's runs as `own_runs`."""
        return None


_ANY_TASK = Subject()


@dataclass
class Run:
    name: str
    colour: str
    #: By the key in the rows. The first has the task's values, and the second the engine's.
    training: dict[str, Series] = field(default_factory=dict)
    engine: dict[str, Series] = field(default_factory=dict)
    evaluations: list[Row] = field(default_factory=list)
    #: The steps after which it was resumed.
    restarts: list[int] = field(default_factory=list)
    #: What failures have cost. A run of version 1 did not record that.
    status: Status | None = None
    #: The next two are known from the first checkpoint on. The keys are dotted.
    config: dict[str, Any] | None = None
    last_step: int | None = None
    step: int = 0
    stopped_early: bool = False
    #: The value by which the best weights are chosen.
    metric: str | None = None
    subject: Subject = _ANY_TASK
    review: object = None
    #: What could not be read.
    faults: list[str] = field(default_factory=list)

    def scores(self, split: str, key: str | None) -> list[Row]:
        """The evaluations of a split that have a finite value for this key."""
        return [row for row in self.evaluations if row.get("split") == split and _finite(row.get(key or ""))]

    def best_scores(self) -> list[Row]:
        """Each validation that was the best so far. The run's start stands in where it has never been beaten."""
        rows = self.scores("val", self.metric)
        if chosen := [row for row in rows if row.get("best")]:
            return chosen
        return self.start_scores()

    def keeps_start(self) -> bool:
        return bool(self.start_scores()) and not any(row.get("best") for row in self.scores("val", self.metric))

    def start_scores(self) -> list[Row]:
        """The model that the run was fine-tuned from, in each validation that it was compared in."""
        return [
            row
            | {key.removeprefix("start_"): row[key] for key in row if key.startswith("start_")}
            | {"weights_step": 0}
            for row in self.scores("val", f"start_{self.metric}")
        ]


def read_runs(folders: Sequence[Path], subjects: Sequence[Subject] = ()) -> list[Run]:
    for path in folders:
        _require_run(path)
    paths = list(dict.fromkeys(folder.resolve() for folder in folders))
    runs = [Run(name, colour) for name, colour in zip(_names(paths), itertools.cycle(PALETTE))]
    for run, path in zip(runs, paths, strict=True):
        folder = RunFolder(path)
        _read_parts(run, folder, _read_rows, _read_manifest)
        run.status = read_status(path)
        run.subject = next((subject for subject in subjects if subject.covers(run, folder)), _ANY_TASK)
        _read_parts(run, folder, _read_metric, _read_review)
    return runs


def _read_parts(run: Run, folder: RunFolder, *readers: Callable[[Run, RunFolder], None]) -> None:
    for read in readers:
        try:
            read(run, folder)
        except Damaged as fault:
            run.faults.append(f"{fault}. The report leaves it out.")


def _require_run(folder: Path) -> None:
    if _is_run(folder):
        return
    inside = sorted(path for path in folder.glob("*") if _is_run(path))
    if inside:
        remedy = f"Give the runs inside it, such as {inside[0]}."
    elif folder.is_file() and _is_run(folder.parent):
        remedy = f"Give its folder, {folder.parent}."
    else:
        remedy = "Give a folder that `psenet train` saves to, such as checkpoints/quickstart."
    fault = f"it holds neither metrics.jsonl nor {MANIFEST}" if folder.is_dir() else "there is no such folder"
    raise CheckpointError(f"{folder}: {fault}. {remedy}")


def _is_run(path: Path) -> bool:
    """A run that is still starting has only its logs."""
    folder = RunFolder(path)
    return folder.metrics.is_file() or (path / MANIFEST).is_file() or any(folder.logs.glob("rank*.log"))


def _names(paths: Sequence[Path]) -> list[str]:
    """The shortest ends of the paths that tell them apart."""
    for length in itertools.count(1):
        names = [Path(*path.parts[-length:]).as_posix() for path in paths]
        if len(set(names)) == len(names):
            break
    return names


def _read_rows(run: Run, folder: RunFolder) -> None:
    points: dict[str, array] = defaultdict(lambda: array("d"))  # as dicts, a long run's rows would take a gigabyte
    try:
        for row in read_rows(folder.metrics):
            event, run.step = row.get("event"), row["step"]
            if event == "train":
                run.stopped_early = False
                for key in (*task_values(row), *_FROM_THE_ENGINE):
                    if _finite(row.get(key)):
                        points[key].extend((row["step"], row[key]))
            elif event == "eval":
                run.stopped_early |= bool(row.pop("early_stop", False))
                run.evaluations.append(row)
            elif event == "resume":
                run.restarts.append(row["step"])
    except OSError as error:
        raise Damaged(f"{folder.metrics} cannot be read ({error.strerror})") from error
    for key, values in points.items():
        (run.engine if key in _FROM_THE_ENGINE else run.training)[key] = np.array(values).reshape(-1, 2).T


def _read_manifest(run: Run, folder: RunFolder) -> None:
    path = folder.path / MANIFEST
    if not path.exists():
        return
    content = read_manifest(folder.path)
    if is_originals(content):  # which says nothing more
        return
    saved = parse_manifest(content, path)
    run.config, run.step = dict(flat_config(saved.config)), max(run.step, saved.step)
    run.last_step = saved.steps


def _read_metric(run: Run, folder: RunFolder) -> None:
    metric = run.subject.metric or (run.config or {}).get("train_cfg.best")
    with contextlib.suppress(Damaged):  # there is no such file before the first validation
        metric = read_versioned_json(folder.path / best.RECORD).get("metric", metric)
    run.metric = str(metric).removeprefix("-") if metric else None


def _read_review(run: Run, folder: RunFolder) -> None:
    run.review = run.subject.read_review(folder)


def _finite(value: object) -> bool:
    """With room to spare, so that values can be summed and given an axis."""
    return isinstance(value, int | float) and abs(value) < 1e300
