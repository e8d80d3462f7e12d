"""`psenet.train`, which `dist_train.py` and `psenet train` call."""

import os
import re
import time
from pathlib import Path

from psenet.configs.loader import ConfigLike, DataOptions, Overrides, load_detector_config
from psenet.errors import ConfigError, Interrupted, RunError
from psenet.launcher.engine.display import Display
from psenet.launcher.engine.events import Outcome, TrainResult
from psenet.launcher.engine.job import Request
from psenet.launcher.engine.multinode import run_as_rank
from psenet.launcher.engine.preflight import check_batch
from psenet.launcher.engine.supervised import run_supervised
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runtime.placement import check_ranks, launched_externally
from psenet.launcher.runtime.signals import StopSignals
from psenet.system.logs import messages_to

PathLike = str | os.PathLike[str]
_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "": 1}


def train(
    config: ConfigLike,
    *,
    nprocs: int | None = None,
    device: str = "auto",
    checkpoint: PathLike | None = None,
    resume: PathLike | bool | None = False,
    overwrite: bool = False,
    data: PathLike | None = None,
    val: PathLike | None = None,
    format: str | None = None,
    images: PathLike | None = None,
    overrides: Overrides = (),
    stop_after: int | None = None,
    time_limit: float | str | None = None,
    max_restarts: int = 3,
    stall_timeout: float = 900,
) -> TrainResult:
    """Train a model. Each argument is the option of `psenet train` with that name; `overrides` is `-o`.

    `config` is a path, a recipe's name, a dict, a `psenet.Config` or an mmcv `Config`. Wrong input raises
    `psenet.errors.InputError`, a failed run `RunError`, and a signal `Interrupted` once the run is saved.
    """
    with StopSignals() as signals:
        deadline = None if time_limit is None else time.time() + parse_duration(time_limit)
        check_ranks(nprocs)
        for option, value, least in (
            ("--stop-after", 1 if stop_after is None else stop_after, 1),
            ("--max-restarts", max_restarts, 0),
            ("--stall-timeout", stall_timeout, 0),
        ):
            if not isinstance(value, int | float) or not value >= least:
                raise ConfigError(f"{option} is {value!r}. Set it to {least} or more.")
        validated = load_detector_config(config, overrides, DataOptions(data, val, None, format, images))
        check_batch(validated.data.batch_size, nprocs or 1)
        origin = Path(resume).expanduser() if isinstance(resume, str | os.PathLike) else bool(resume)
        name = Path(config).stem if isinstance(config, str | os.PathLike) else "run"
        folder = Path(checkpoint or (origin if isinstance(origin, Path) else Path("checkpoints", name))).expanduser()
        request = Request(
            config=validated,
            folder=RunFolder(folder),
            resume=origin,
            overwrite=overwrite,
            stop_after=stop_after,
            deadline=deadline,
            max_restarts=max_restarts,
            stall_timeout=stall_timeout,
        )
        with Display(validated.train_cfg) as display, messages_to(display.say):
            try:
                if launched_externally():
                    outcome = run_as_rank(request, device, nprocs, display)
                else:
                    outcome = run_supervised(request, device, nprocs, signals, display)
            except RunError as error:
                display.record(str(error))
                raise
        return _conclude(outcome, folder, signals.received or "a signal", display)


def parse_duration(value: float | str) -> float:
    """Seconds, from a number of them or from text such as `90m`, `1.5h` or `1h30m`."""
    text = str(value).lower().replace(" ", "")
    part = r"(\d+\.?\d*)([dhms]|$)"
    seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(part, text))
    if not re.fullmatch(f"(?:{part})+", text) or seconds <= 0:
        raise ConfigError(f"--time-limit is {value!r}. Give a time such as 45s, 90m, 1h30m or 2d.")
    return seconds


def _conclude(outcome: Outcome, folder: Path, signal: str, display: Display) -> TrainResult:
    further = " and a later --stop-after, or none" * (outcome.reason == "--stop-after")
    advice = f"To go on, run the same command with --resume{further}."
    saved = f"at step {outcome.step}, which is saved in {folder}. {advice}"
    if outcome.reason == "signal":
        raise Interrupted(f"Stopped by {signal} {saved}")
    if outcome.reason == "finished":
        display.say(f"Finished after {outcome.step} steps. The run is in {folder}.")
    elif outcome.reason == "already finished":
        display.say(f"This run has already finished, after {outcome.step} steps. To go on, raise train_cfg.epoch.")
    else:
        display.say(f"Stopped by {outcome.reason} {saved}")
    return TrainResult(folder, outcome.step, finished=outcome.reason.endswith("finished"))
