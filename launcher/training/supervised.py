"""A run on one machine: the parent checks everything, starts the ranks, and restarts them when they fail."""

from dataclasses import replace
from functools import partial
from typing import Any

from psenet.errors import NonFiniteError, RunError, StorageError
from psenet.launcher.checkpoints.checkpoint import Checkpoint
from psenet.launcher.checkpoints.lock import locked
from psenet.launcher.processes.placement import count_gpus, place
from psenet.launcher.processes.signals import StopSignals
from psenet.launcher.processes.supervisor import Supervisor
from psenet.launcher.training.display import Display
from psenet.launcher.training.events import Outcome
from psenet.launcher.training.job import MEMORY_ADVICE, Job, Request
from psenet.launcher.training.preflight import inspect_data, plan_for
from psenet.launcher.training.start import check_resume_option, find_start, idle_outcome, open_job


def run_supervised(
    request: Request, device: str, nprocs: int | None, signals: StopSignals, display: Display
) -> Outcome:
    check_resume_option(request)
    data = inspect_data(request.config, display.say)
    placement = place(device, nprocs, count_gpus())
    loading = plan_for(request.config, placement, display.say)
    with locked(request.folder.path):
        job = open_job(request, data, loading, find_start(request, display.say), display.say)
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
    folder, most = job.request.folder, job.request.max_restarts
    restarts = 0
    while True:
        try:
            outcome: Outcome = supervisor.run(partial(_train_rank, job))[0]
            return outcome
        except RunError as error:
            if isinstance(error, NonFiniteError | StorageError) or supervisor.signals.received or not most:
                raise
            newest = folder.newest(display.say)
            if isinstance(newest, Checkpoint):
                if newest.manifest.step > job.start.step:
                    restarts = 0
                job = replace(job, checkpoint=folder.restore(newest))
            if restarts == most:
                raise RunError(f"Giving up after {most} restarts without progress (--max-restarts).\n{error}") from None
            restarts += 1
            display.say(f"{error}\nRestarting from step {job.start.step} (restart {restarts} of {most}).")


def _train_rank(job: Job, link: Any, group: Any) -> Outcome:
    from psenet.launcher.training.loop import train_rank  # the parent has no use for the loop's imports

    return train_rank(job, link, group)
