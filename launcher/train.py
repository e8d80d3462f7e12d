"""`psenet.train`, which `dist_train.py` and `psenet train` call: resolve the config, open the run, launch."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from psenet.configs.loader import ConfigLike, DataOptions, Overrides
from psenet.datasets.loading.handles import sharing_lmdb
from psenet.errors import ConfigError, DataChangedError
from psenet.launcher import opening
from psenet.launcher.engine.callbacks import Callbacks
from psenet.launcher.engine.display import Outline
from psenet.launcher.engine.job import Job, check_batch, plan_job
from psenet.launcher.engine.schedule import Schedule
from psenet.launcher.engine.session import Limits, Session
from psenet.launcher.engine.task import Task
from psenet.launcher.engine.tuning import Tuning
from psenet.launcher.parent import Outcome, Parent, Program
from psenet.launcher.runs.checkpoint import Checkpoint
from psenet.launcher.runs.dashboards import check_dashboards
from psenet.launcher.runs.destination import Destination, PathLike, new_run_id
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runs.heading import Heading
from psenet.launcher.runs.metrics import last_evaluations
from psenet.launcher.runs.position import Position
from psenet.launcher.runtime.cluster import Cluster
from psenet.launcher.runtime.launchers import find_cluster
from psenet.launcher.runtime.node import Work
from psenet.launcher.runtime.placement import Placement, Resources
from psenet.launcher.runtime.rendezvous.follower import Follower
from psenet.launcher.runtime.rendezvous.leader import Leader
from psenet.launcher.runtime.rendezvous.terms import Attempt, Facts
from psenet.launcher.runtime.supervisor import Supervisor
from psenet.launcher.setup import Command, Setup, follow, lead
from psenet.system.copies import address_of
from psenet.system.logs import counted
from psenet.system.user_code import working_in


@dataclass(frozen=True)
class TrainResult:
    """What `psenet.train` returns."""

    #: The run folder, or as text its `s3://` address. `Detector` takes either as its model.
    folder: Path | str
    #: The number of finished steps.
    step: int
    #: False if `stop_after` or `time_limit` stopped the run before its end.
    finished: bool
    #: The last evaluation of each split so far, by split, as its row in `metrics.jsonl`.
    metrics: dict[str, dict[str, Any]] = field(default_factory=dict, hash=False)


def train(
    config: ConfigLike | None = None,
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
    nnodes: int | str | None = None,
    node_rank: int | None = None,
    master: str | None = None,
    node_timeout: float | None = None,
    reload_data: bool = False,
    categories: str | Sequence[str] | None = None,
    debug: bool = False,
    verify: bool = False,
) -> TrainResult:
    """Train a model. Each argument is the option of `psenet train` with that name; `overrides` is `-o`.

    `config` is a path, a recipe's name, a dict, a loaded config or an mmcv `Config`, and a resume needs none. Wrong
    input raises `psenet.errors.InputError`, a failed run `RunError`, and a signal `Interrupted` once the run is saved.
    """
    limits = Limits(
        stop_after=stop_after,
        time_limit=time_limit,
        max_restarts=max_restarts,
        stall_timeout=stall_timeout,
        node_timeout=node_timeout,
        debug=debug,
    )
    with Parent.started(find_cluster(nnodes, node_rank, master), limits, device, nprocs) as parent:
        if config is None and not (isinstance(resume, str | os.PathLike) or (resume and checkpoint)):
            raise ConfigError("Give a CONFIG to train, such as quickstart, or a run to continue with --resume DIR.")
        overrides = overrides if isinstance(overrides, Mapping | str) else list(overrides)
        command = Command(config, overrides, DataOptions(data, val, None, format, images, categories), reload_data)
        name = Path(config).stem if isinstance(config, str | os.PathLike) else "run"
        destination = Destination.of(name, checkpoint, resume, overwrite)
        command.check(destination.continues_a_run)
        if command.batch_size and not destination.resume:
            check_batch(command.batch_size, nprocs or 1)
        if verify:
            parent.verify(lambda trial, scratch: _Training(trial, scratch, command), destination)
            return TrainResult(destination.store.location, 0, finished=False)
        outcome = parent.take_part(_Training(parent, destination, command))
        parent.conclude(outcome)
    return TrainResult(destination.store.location, outcome.step, outcome.stopped_by is None, outcome.metrics)


class _Training(Program):
    """The leader owns the run. Any other node gets the config from it, and its ranks get their states from rank 0."""

    def __init__(self, parent: Parent, destination: Destination, command: Command) -> None:
        super().__init__(parent, destination, command.shared_settings())
        self._command = command
        self._job: Job
        #: Gives the setup whose tasks read the stored data.
        self._stored: Callable[[], Setup]

    def lead(self, leader: Leader, placement: Placement) -> Outcome:
        with self.parent.claimed(self.destination, leader, leader.run_ids()) as destination:
            return self._train_in(destination, leader, placement)

    def set_up(self, follower: Follower, setup: Any, number: int) -> Facts:
        folder = self.destination.folder.path
        own = follow(self._command, setup, folder, number, follower.fetch)
        _, self._job, facts = _plan(own, follower.placement, self.parent.cluster)
        self._stored = partial(own.store, folder, None)
        return facts

    def work(self, attempt: Attempt) -> Work:
        setup = self._stored()
        job = replace(self._job, make_task=setup.make_task, spread=attempt.spread)
        return Work(partial(_train_rank, job), self.make_log_folder(), job.names_main, setup.home)

    def _train_in(self, destination: Destination, leader: Leader, placement: Placement) -> Outcome:
        parent = self.parent
        folder = destination.folder
        origin = destination.find_origin()
        saved_config = (origin and origin.manifest.config) or None
        setup = lead(self._command, destination.continued(origin), saved_config, placement)
        check_dashboards(setup.options.dashboards)
        leader.roster.share(setup.for_followers())
        is_real = not parent.limits.traces  # a trial reports to nobody
        with working_in(setup.home):
            callbacks = Callbacks(setup.options.callbacks if is_real else (), parent.signals)
        task, job, facts = _plan(setup, placement, parent.cluster)
        if origin and not setup.may_change_data:
            _require_same_data(task, job, origin)
        leader.roster.offered = setup.offered()
        leader.roster.expect(facts, job.check_ranks)
        if not (leader.term and origin and origin.manifest.step == origin.manifest.steps):
            leader.agree()  # else this node may have come after all others have finished

        checkpoint = None
        if origin:
            checkpoint, schedule = opening.take_up(task, job, setup, destination, origin)
            start = opening.start_from(job, folder, checkpoint)
            is_idle = opening.is_idle(schedule, start.position, parent.limits.stop_after)
            opening.announce_resume(job, schedule, start, setup.changes, is_idle)
            if is_idle:
                return _idle_outcome(parent, folder, schedule, start.position)
            if folder.owns(origin.folder) and not origin.is_originals:
                opening.keep_if_changed(job, folder, checkpoint, setup.changes)
                opening.mark_dashboards(folder, checkpoint)
        else:
            opening.start_afresh(task, job, setup, folder)
        destination.note_launch(leader.cluster)
        setup = setup.store(folder.path, Resources.of(placement, job.shards, leader.roster.ranks))
        lineage = checkpoint.manifest.lineage if checkpoint else [new_run_id()]
        leader.roster.name_run(lineage[-1], str(folder))
        leader.roster.share(setup.for_followers())  # for a node that comes later
        leader.roster.offered = setup.offered()
        self._job = replace(job, initial_weights=folder.initial_weights.absolute())
        self._stored = lambda: setup

        fingerprints = {"train": job.plan.fingerprint, "val": job.val_fingerprint}
        dashboards = job.options.dashboards if is_real else ()
        heading = Heading(lineage=lineage, config=setup.values, dashboards=dashboards, fingerprints=fingerprints)
        outline = Outline(job.plan.noun, job.options.log_every, task.describe, job.plan.final_work)
        session = Session(parent.display, parent.limits, placement, bool(job.shards) or parent.cluster.is_elastic)
        with callbacks, session:
            session.on_row = callbacks.add
            session.open(folder, heading, outline, partial(opening.start_from, job, folder), checkpoint)
            is_early = self._supervise(session, leader, placement)
        return _outcome(parent, session, folder, is_early)

    def _supervise(self, session: Session, leader: Leader, placement: Placement) -> bool:
        job = self._job
        keys = ", ".join(("data.batch_size", *job.plan.size_keys, "data.num_workers"))
        advice = f"Raise train_cfg.accumulate, or lower {keys} or --nprocs."
        supervisor = Supervisor(placement=placement, signals=self.parent.signals, memory_advice=advice)
        # A shard is a pass of its own on any number of ranks, and cutting it would change the bits.
        samples = 0 if job.shards else job.order.batch_size
        return bool(self.parent.run(self, session, leader, supervisor, samples))


def _plan(setup: Setup, placement: Placement, cluster: Cluster) -> tuple[Task, Job, Facts]:
    """The facts must be the same on all nodes."""
    with working_in(setup.home):
        task, job = plan_job(setup.make_task, setup.values, setup.data, setup.options, placement)
        facts = {"training data": job.plan.fingerprint, "source weights": repr(job.plan.weights), **job.plan.facts}
        if cluster.nodes > 1:
            with sharing_lmdb():
                facts |= task.compare_nodes_by() | setup.facts()
    return task, job, facts


def _train_rank(job: Job, group: Any) -> bool:
    from psenet.launcher.engine.hosts import closing_run  # the parent has no use for the loop's imports
    from psenet.launcher.engine.loop import train_task

    with closing_run(group, Tuning(fast_cpu=False)):  # the trainer has tuned what its options ask for
        return train_task(job, group)
    return False  # it was stopped


def _outcome(parent: Parent, session: Session, folder: RunFolder, is_early: bool) -> Outcome:
    where = _where(parent, folder)
    if reason := session.stopped_by:
        summary = parent.describe_stop(reason, session.step, where)
    else:
        why = ", early, with no new best for as long as train_cfg.patience allows" if is_early else ""
        summary = f"Finished after {counted(session.step, 'step')}{why}. The run is in {where}."
    return Outcome(session.step, reason, summary + session.describe_failures(), last_evaluations(folder.metrics))


def _require_same_data(task: Task, job: Job, origin: Checkpoint) -> None:
    if origin.manifest.data_fingerprint not in ("", job.plan.fingerprint):
        raise DataChangedError(
            f'{type(task).__name__}.build_dataset("train") has changed since the checkpoint, in its length (now '
            f"{counted(job.plan.length or 0, 'item')}) or in a sample of its items. "
            "Put the earlier data back, or resume with --reload-data."
        )


def _idle_outcome(parent: Parent, folder: RunFolder, schedule: Schedule, at: Position) -> Outcome:
    metrics = last_evaluations(folder.metrics)
    if not schedule.is_over(at):
        return Outcome(at.step, "--stop-after", parent.describe_stop("--stop-after", at.step, folder), metrics)
    summary = f"This run has already finished, after {counted(at.step, 'step')}. To go on, raise {schedule.bound}."
    return Outcome(at.step, None, summary, metrics)


def _where(parent: Parent, folder: RunFolder) -> str:
    is_on_one_node = parent.cluster.nodes > 1 and not parent.cluster.etcd and not address_of(folder.path)
    return f"{folder} on {socket.gethostname()} (node 0)" if is_on_one_node else str(folder)
