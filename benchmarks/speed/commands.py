"""The rows that run psenet's commands as a user does, and so always go by the wall clock."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks.processes import ROOT
from benchmarks.speed.contest import clean_environment, on_cores
from benchmarks.speed.report import Row
from benchmarks.speed.settings import BUILD, NETWORKS, RECIPE, Settings
from psenet.launcher.runs.metrics import read_rows


def scaling(settings: Settings) -> Iterator[Row]:
    one, two = _one_rank_and_two(settings, RECIPE, settings.overrides(crop=256), share=2, steps=6, rounds=1)
    yield Row(
        "scaling", "One image on two CPU ranks, ResNet-50, 2 x 256² each", "ms", _cost(two), "one rank", _cost(one), 1.8
    )
    yield Row("data_wait", "Waiting for data in that run", "%", [_waiting(two)], "limit", [0.03], 1)


def recipe_scaling(settings: Settings) -> Iterator[Row]:
    own = NETWORKS["ic15_cpu"]
    overrides = settings.overrides(crop=own.crop, network="ic15_cpu")
    one, two = _one_rank_and_two(settings, own.recipe, overrides, share=own.batch_size, steps=20, rounds=1)
    work = f"One image on two CPU ranks, {own.name}, {own.batch_size} x {own.crop}² each"
    yield Row("scaling_ic15_cpu", work, "ms", _cost(two), "one rank", _cost(one), 1.8)


def shards(settings: Settings) -> Iterator[Row]:
    own = NETWORKS["ic15_cpu"]
    overrides = settings.overrides(2 * own.batch_size, own.crop, "ic15_cpu")
    plain, sharded = [], []
    for _ in range(settings.repeats(2)):
        plain += _train(settings, own.recipe, overrides, ranks=2, steps=20)
        sharded += _train(settings, own.recipe, overrides | {"data.shards": 2}, ranks=2, steps=20)
    work = f"One image with `data.shards=2` on two CPU ranks, {own.name}, {own.batch_size} x {own.crop}² each"
    yield Row("shards", work, "ms", _cost(sharded), "without", _cost(plain), 0.95)


def small_scaling(settings: Settings) -> Iterator[Row]:
    """The hard case: the loaders need a good part of the same cores, and the ranks meet many times a second."""
    one, two = _one_rank_and_two(settings, "quickstart", {}, share=4, steps=120, rounds=1)
    work = "One image on two CPU ranks, the quick start's model, 4 x 128² each"
    yield Row("scaling_small", work, "ms", _cost(two), "one rank", _cost(one))
    yield Row("data_wait_small", "Waiting for data in that run", "%", [_waiting(two)], "limit", [0.03])


def start_up(settings: Settings) -> Iterator[Row]:
    def seconds(exit_code: int, *arguments: str) -> list[float]:
        return [_run(exit_code, "-m", "psenet", *arguments) for _ in range(settings.repeats(5))]

    yield Row("help", "`psenet --help`", "s", seconds(0, "--help"), "limit", [0.5], 1)
    misspelt = seconds(2, "train", RECIPE, "-o", "train_cfg.epochs=1")
    yield Row("config_error", "A config error", "s", misspelt, "limit", [1.5], 1)


def _one_rank_and_two(
    settings: Settings, recipe: str, overrides: Mapping[str, object], *, share: int, steps: int, rounds: int
) -> tuple[list[dict[str, Any]], ...]:
    """The rows of `metrics.jsonl` for each."""
    found: dict[int, list[dict[str, Any]]] = {1: [], 2: []}
    for ranks in [*found] * settings.repeats(rounds):
        found[ranks] += _train(settings, recipe, {**overrides, "data.batch_size": share * ranks}, ranks, steps)
    return tuple(found.values())


def _train(
    settings: Settings, recipe: str, overrides: Mapping[str, object], ranks: int, steps: int
) -> list[dict[str, Any]]:
    """Every rank has one core, which it shares with its loader."""
    steps = max(3, steps // 4) if settings.quick else steps
    options = {**overrides, "train_cfg.eval_every": 0}
    with tempfile.TemporaryDirectory(dir=BUILD) as folder, on_cores(ranks):
        arguments = ["--device=cpu", f"--nprocs={ranks}", f"--stop-after={steps}", f"--checkpoint={folder}"]
        _run(0, "dist_train.py", recipe, *arguments, "-o", *(f"{key}={value}" for key, value in options.items()))
        rows = [row for row in read_rows(Path(folder, "metrics.jsonl")) if row["event"] == "train"]
    return rows[2:]  # the first steps wait for workers to start, and grow the heap


def _cost(rows: list[dict[str, Any]]) -> list[float]:
    return [1 / row["images_per_second"] for row in rows]


def _waiting(rows: list[dict[str, Any]]) -> float:
    return sum(row["data_seconds"] for row in rows) / sum(row["seconds"] for row in rows)


def _run(exit_code: int, *arguments: str) -> float:
    """Runs Python, and returns how long it took."""
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=clean_environment(), capture_output=True, text=True
    )
    if done.returncode != exit_code:
        raise SystemExit(f"{' '.join(arguments)} ended with {done.returncode}:\n{done.stderr}")
    return time.perf_counter() - start
