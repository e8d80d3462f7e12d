"""The training loop, as each rank runs it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from psenet.datasets.loading.loader import SafeLoader
from psenet.launcher.detection.samples import TrainingSamples, collate, reporting_skips
from psenet.launcher.engine.events import Outcome
from psenet.launcher.engine.job import Job
from psenet.launcher.engine.pace import Pace
from psenet.launcher.engine.recorder import Recorder
from psenet.launcher.engine.schedule import splits_due
from psenet.launcher.engine.trainer import Trainer
from psenet.launcher.engine.validation import Validator
from psenet.launcher.runs.checkpoint import State
from psenet.launcher.runtime.group import Group
from psenet.launcher.runtime.link import Link
from psenet.launcher.runtime.messages import Phase
from psenet.models.weights.files import read_weights


def train_rank(job: Job, link: Link, group: Group) -> Outcome:
    batches = _start_loading(job, link, group)
    trainer = Trainer(job.config, group, _initial_state(job, group), overlap=group.device == "gpu")
    recorder = Recorder(job, link, group.size)
    validator = Validator(job, link, group, recorder, lambda: trainer.state().for_inference())
    pace = Pace(job, link, group)
    position, last_step = job.start, job.start.step + job.steps

    going = validator.run(group.gather(job.splits_owed())[0], position, pace.must_stop)
    while going and position.step < last_step:
        pace.begin_step()
        link.enter(Phase(f"loading the batch of step {position.step + 1}", starting=position == job.start))
        batch = next(batches)
        pace.batch_arrived()
        link.enter(Phase(f"computing step {position.step + 1}"))
        result = trainer.step(batch, position, pace.must_stop(after_saving=recorder.save_seconds))
        position, going = position.next(), not result.stop
        recorder.step(position, result.values | pace.end_step())
        if recorder.save_is_due(position) or not going or position.step == last_step:
            recorder.save(position, trainer.state)
        if splits := splits_due(job.config, position):
            going = going and validator.run(splits, position, pace.must_stop)
        elif position.step == last_step:
            going = True  # a request to stop came too late to change anything
    recorder.close()

    if not going:
        return Outcome(position.step, "signal" if any(group.gather(link.stop_requested)) else "--time-limit")
    return Outcome(position.step, "--stop-after" if position.steps_left(job.config.train_cfg.epoch) else "finished")


def _start_loading(job: Job, link: Link, group: Group) -> Iterator[dict[str, Any]]:
    """One iterator serves the whole run, and starts at the checkpoint's batch without making those before."""
    order, options = job.data.order, job.config.train_cfg
    draws = order.batches(range(job.start.batch, job.start.batch + job.steps), group.rank, group.size)
    samples = partial(TrainingSamples, job.config.data, options.seed, order.final_from(options.epoch))
    batches = iter(SafeLoader(samples, draws, collate, job.loading, on_worker_death=link.fail))
    return reporting_skips(batches, order.records)


def _initial_state(job: Job, group: Group) -> State | None:
    if job.checkpoint:
        return job.checkpoint.read()
    pretrained = job.request.folder.initial_weights
    return State(read_weights(pretrained), {}) if group.rank == 0 and pretrained.exists() else None
