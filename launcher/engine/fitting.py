"""The parent's part of `train_cfg.budget`: have the ranks time the job, and fit its length to the time that is left."""

import datetime
import logging
import time
from dataclasses import replace
from pathlib import Path

from psenet.configs.schema.training import TrainConfig
from psenet.errors import ConfigError, Interrupted
from psenet.launcher.engine.budget import Timing, fit_length, seconds_spent, seconds_to_plan, timing_seconds
from psenet.launcher.engine.job import Job, Rehearsed
from psenet.launcher.engine.restarts import run_job
from psenet.launcher.runs.checkpoint import Checkpoint
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runs.metrics import read_rows
from psenet.launcher.runtime.rendezvous import Leader
from psenet.launcher.runtime.supervisor import Supervisor
from psenet.system import files

_log = logging.getLogger(__name__)


def as_rehearsal(job: Job, origin: Checkpoint | None, continued: Path | None) -> Job:
    """`origin` is the checkpoint that the job resumes, of the run in `continued`. A budget covers that run too."""
    budget = job.options.budget_seconds
    spent = seconds_spent(read_rows(RunFolder(continued).metrics), origin.manifest.step) if origin and continued else 0
    if spent >= budget:
        raise ConfigError(
            f"train_cfg.budget is {job.options.budget}, and this run has taken {_clock(spent)} already. A budget is "
            "for the whole run: set it to that plus the time that you want to add."
        )
    available = min(budget - spent, max(1, job.deadline - time.time()) if job.deadline else budget)
    return replace(job, rehearsal_seconds=timing_seconds(available))


def fit_to_budget(
    job: Job, supervisor: Supervisor, leader: Leader, max_restarts: int, began: float, fit_eval_every: bool
) -> tuple[TrainConfig, Timing]:
    """The job's options with their fitted length. The command `began` at that `time.time()`."""
    options, start, budget = job.options, job.start, job.options.budget_seconds
    _log.info(f"Timing some steps, to fit the run into {options.budget}.")
    launched = time.time()
    try:
        with files.writing_to(job.folder.path):
            files.remove_folder(job.folder.scratch)
            job.folder.scratch.mkdir()
        rehearsed: Rehearsed | None = run_job(job, supervisor, leader, max_restarts)
    finally:
        files.remove_folder(job.folder.scratch)
    if rehearsed is None:
        raise Interrupted(
            f"Stopped by {supervisor.signals.received or 'a signal'} while timing the run. Any checkpoint is whole. "
            "To go on, run the same command with --resume."
        )
    timing, now = rehearsed.timing, time.time()
    earlier = seconds_spent(read_rows(job.folder.metrics), start.step) or start.step * timing.step
    starting = now - launched - rehearsed.seconds
    spent = earlier + now - began + starting + timing.of(job.owed)
    evaluations = job.plan.evaluations, job.plan.final_evaluations
    fitted = fit_length(
        seconds_to_plan(budget, spent), timing, start, options, *evaluations, fit_eval_every=fit_eval_every
    )

    left, at_the_end = timing.seconds_left(start, fitted, *evaluations), timing.of(job.plan.final_evaluations)
    final = f" ({timing.final_step:.3g} s in the last tenth)" * (timing.final_step != timing.step)
    leader.say(
        f"Fitted to the budget: train_cfg.epoch={fitted.epoch}"
        + f" train_cfg.eval_every={fitted.eval_every}" * fit_eval_every
        + f". That leaves {start.steps_left(fitted.epoch):,} steps of {timing.step:.3g} s{final}, "
        + f"and about {_clock(starting + left)} in all."
    )
    if spent + left > budget:
        leader.say(
            f"Warning: train_cfg.budget is {options.budget}, which is too short, so the run will take about "
            f"{_clock(spent + left)}. It needs {_clock(spent)} before the next step, and {_clock(at_the_end)} for the "
            "last evaluations. Raise the budget, or evaluate on less data."
        )
    if not isinstance(fitted.schedule, str) and max(fitted.schedule, default=0) >= fitted.epoch:
        leader.say(
            f"Warning: train_cfg.schedule lowers the learning rate after epoch {max(fitted.schedule)}, which this run "
            "does not reach. polylr and cosine adapt to a budget."
        )
    return fitted, timing


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))
