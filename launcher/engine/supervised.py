"""A run on one machine: the parent checks everything, starts the ranks, and restarts them when they fail."""

from dataclasses import replace
from functools import partial
from typing import Any

from psenet.errors import NonFiniteError, PSENetError, RunError, StorageError
from psenet.launcher.engine.display import Display
from psenet.launcher.engine.events import Outcome
from psenet.launcher.engine.fit import choose_values, with_values
from psenet.launcher.engine.job import MEMORY_ADVICE, Job, Request
from psenet.launcher.engine.origin import check_resume_option
from psenet.launcher.engine.preflight import inspect_data, plan_for
from psenet.launcher.engine.start import idle_outcome, open_job
from psenet.launcher.runs.checkpoint import Checkpoint
from psenet.launcher.runtime.placement import count_gpus, place
from psenet.launcher.runtime.signals import StopSignals
from psenet.launcher.runtime.supervisor import Supervisor
from psenet.system.locks import locked


def run_supervised(
    request: Request, device: str, nprocs: int | None, signals: StopSignals, display: Display
) -> Outcome:
    check_resume_option(request)
    if request.config.auto:
        request = with_values(request, choose_values(request, place(device, nprocs, count_gpus()), display.say))
        display.expect(request.config.train_cfg)
    data = inspect_data(request.config, display.say)
    placement = place(device, nprocs, count_gpus())
    loading = plan_for(request.config, placement, display.say)
    with locked(request.folder.path):
        job = open_job(request, data, loading, display.say)
        if outcome := idle_outcome(job):
            return outcome
        display.log = request.folder.logs / "supervisor.log"
        supervisor = Supervisor(
            placement=placement,
            signals=signals,
            on_event=display.show,
            logs=request.folder.logs,
            stall_timeout=request.stall_timeout,
            memory_advice=MEMORY_ADVICE,
        )
        return _run_with_restarts(job, supervisor, display)


def _run_with_restarts(job: Job, supervisor: Supervisor, display: Display) -> Outcome:
    restarts, most = 0, job.request.max_restarts
    while True:
        try:
            outcome: Outcome = supervisor.run(partial(_train_rank, job))[0]
            return outcome
        except RunError as error:
            if isinstance(error, NonFiniteError | StorageError) or supervisor.signals.received or not most:
                raise
            step = job.start.step
            try:
                job = _from_newest(job, display)
            except PSENetError as obstacle:
                raise RunError(f"{obstacle}\nSo the run cannot restart after this:\n{error}") from None
            if job.start.step > step:
                restarts = 0
            if restarts == most:
                raise RunError(f"Giving up after {most} restarts without progress (--max-restarts).\n{error}") from None
            restarts += 1
            display.say(f"{error}\nRestarting from step {job.start.step} (restart {restarts} of {most}).")


def _from_newest(job: Job, display: Display) -> Job:
    newest = job.request.folder.newest()
    return replace(job, checkpoint=job.request.folder.restore(newest)) if isinstance(newest, Checkpoint) else job


def _train_rank(job: Job, link: Any, group: Any) -> Outcome:
    from psenet.launcher.engine.loop import train_rank  # the parent has no use for the loop's imports

    return train_rank(job, link, group)
