"""Readies the folder for a task's run, and says where each attempt starts. The folder changes only at the very end."""

import logging
import math
import shlex
from dataclasses import replace
from typing import Any

from psenet.errors import CheckpointError, ConfigError, StorageError
from psenet.launcher.engine.budget import clock
from psenet.launcher.engine.job import Job
from psenet.launcher.engine.schedule import Schedule
from psenet.launcher.engine.task import Task, model_shapes
from psenet.launcher.runs import snapshot
from psenet.launcher.runs.best import merit
from psenet.launcher.runs.checkpoint import MANIFEST, WEIGHTS, Checkpoint
from psenet.launcher.runs.dashboards import mark_event_files
from psenet.launcher.runs.destination import Destination
from psenet.launcher.runs.folder import KEPT_GENERATIONS, LAST_EPOCHS, RunFolder, keeps_weights_of
from psenet.launcher.runs.messages import Start
from psenet.launcher.runs.metrics import read_rows
from psenet.launcher.runs.overwriting import make_room
from psenet.launcher.runs.position import Position
from psenet.launcher.setup import Changes, Setup
from psenet.models.weights.fitting import Shape
from psenet.system import files
from psenet.system.user_code import working_in

_log = logging.getLogger(__name__)


def start_afresh(task: Task, job: Job, setup: Setup, folder: RunFolder) -> None:
    with working_in(setup.home):
        shapes = model_shapes(task)
        pretrained = task.open_pretrained(job.options.pretrain) if job.options.pretrain else None
        weights = task.initial_weights(shapes, pretrained)
    _require_room(job, folder, shapes, epochs_done=0)
    make_room(folder)
    folder.keep_initial_weights(weights)
    if pretrained:
        task.keep_start(folder.path, shapes, pretrained)


def take_up(
    task: Task, job: Job, setup: Setup, destination: Destination, origin: Checkpoint
) -> tuple[Checkpoint, Schedule]:
    """Make `origin` the folder's newest checkpoint. Returns that, and the schedule as it stood there."""
    with working_in(setup.home):
        shapes = model_shapes(task)
    state = origin.read()
    _require_same_model(origin, {key: array.shape for key, array in state.weights.items()}, shapes, setup.changes)
    origin = replace(origin, state=state)
    if origin.is_originals:
        origin = _with_config(origin, job, setup.values)
    schedule = job.new_schedule()
    if saved := snapshot.unpack(state).states.get("schedule"):
        schedule.set_state_dict(saved["state"])
    has_new_budget = origin.manifest.config["train_cfg"].get("budget") != job.options.budget
    if schedule.awaits_fitting and has_new_budget and (origin.manifest.seconds or 0) >= job.options.budget_seconds:
        raise ConfigError(
            f"train_cfg.budget is {job.options.budget}, and this run has taken {clock(origin.manifest.seconds or 0)} "
            "already. A budget is for the whole run: set it to that plus the time that you want to add."
        )
    if not schedule.is_over(origin.manifest.position.rescaled(job.order.steps_per_epoch)):
        _require_room(job, destination.folder, shapes, origin.manifest.epoch)
    checkpoint = destination.take_up(origin)
    if not saved:
        checkpoint = _from_version_1(checkpoint, job, destination.folder, schedule)
    return checkpoint, schedule


def start_from(job: Job, folder: RunFolder, checkpoint: Checkpoint | None) -> Start:
    length = job.order.steps_per_epoch
    if checkpoint is None:
        return Start(folder=folder.path.absolute(), position=Position(steps_per_epoch=length))
    replacements: dict[str, Any] = {}
    if checkpoint.manifest.metrics_size is None:
        schedule = job.new_schedule()
        checkpoint = _from_version_1(checkpoint, job, folder, schedule)
        replacements["schedule"] = {"state": schedule.state_dict()}
    if checkpoint.manifest.config["train_cfg"]["optimizer"] != job.options.optimizer:
        replacements["optimizer"] = None  # its slots may have the same names, and yet mean something else
    position = checkpoint.manifest.position.rescaled(length)
    checkpoint = replace(checkpoint, folder=checkpoint.folder.absolute(), state=None)
    return Start.at(folder.path.absolute(), checkpoint, position=position, replacements=replacements)


def is_idle(schedule: Schedule, at: Position, stop_after: int | None) -> bool:
    """Whether ranks would have nothing to do."""
    if at.is_after_loop and schedule.evaluations_after_loop(at):
        return False
    return schedule.is_over(at) or at.step >= (stop_after or math.inf)


def announce_resume(job: Job, schedule: Schedule, start: Start, changes: Changes, is_idle: bool) -> None:
    assert start.checkpoint
    at = start.position
    changed = [f"{key} from {old!r} to {new!r}" for key, (old, new) in changes.values.items()]
    if start.checkpoint.manifest.data_fingerprint != job.plan.fingerprint:
        changed.append("the training data")
    notices = []
    if not schedule.is_over(at):
        upcoming = at.next_epoch() if at.stage == "after data" else at
        epoch = f"{upcoming.epoch + 1} of {schedule.epochs}" if schedule.epochs else str(upcoming.epoch + 1)
        notices.append(
            f"Resuming after step {at.step}, in epoch {epoch}, {schedule.share_done(at):.1%} through the schedule, "
            f"at a learning rate of {schedule.learning_rate(upcoming):.3g}."
        )
    if changed:
        notices.append(f"Changed since the checkpoint: {'; '.join(changed)}.")
    if changed and is_idle:
        notices.append("No step is left, so none of that is used or stored.")
    if changed and is_idle and schedule.is_over(at):
        notices.append(f"To train on with it, repeat this command with, say, -o {schedule.further(at)}.")
    if notices:
        _log.info(" ".join(notices))


def keep_if_changed(job: Job, folder: RunFolder, checkpoint: Checkpoint, changes: Changes) -> None:
    """Or two saves later, a change that was a mistake could no longer be undone."""
    if changes.bear_on_weights or checkpoint.manifest.data_fingerprint != job.plan.fingerprint:
        kept = shlex.quote(str(RunFolder(folder.keep(checkpoint))))
        _log.info(f"The run as it was is kept. To go back to it: psenet train --resume {kept} --checkpoint NEW")


def mark_dashboards(folder: RunFolder, checkpoint: Checkpoint) -> None:
    if checkpoint.manifest.metrics_size is None:
        mark_event_files(folder)


def _with_config(origin: Checkpoint, job: Job, config: dict[str, Any]) -> Checkpoint:
    """Completes one of the original's."""
    length = job.order.steps_per_epoch
    step = origin.manifest.epoch * length + origin.manifest.iter
    manifest = replace(
        origin.manifest,
        epoch=step // length,
        iter=step % length,
        step=step,
        steps_per_epoch=length,
        stage="batch" if step % length else "epoch",
        data_fingerprint=job.plan.fingerprint,
        config=config,
    )
    return replace(origin, manifest=manifest)


def _from_version_1(checkpoint: Checkpoint, job: Job, folder: RunFolder, schedule: Schedule) -> Checkpoint:
    """Only its rows tell how validation stood, and whether the evaluations after its last step were done."""
    manifest = checkpoint.manifest
    at = manifest.position
    schedule.progress.lists_epochs = True
    done = set()
    for row in read_rows(folder.metrics):
        if row["step"] == at.step:
            done.add(row.get("split") if row["event"] == "eval" else row["event"])
        if row["step"] <= at.step and (row["event"], row.get("split")) == ("eval", "val"):
            schedule.note_validation(row["step"], merit(row, job.metric))
    after_loop = replace(manifest, stage="after steps" if at.iter else "after data")
    is_at_an_end = not at.iter or schedule.is_over(at)
    if "train" in done and is_at_an_end and not done >= set(schedule.evaluations_after_loop(after_loop.position)):
        return replace(checkpoint, manifest=after_loop)
    return checkpoint


def _require_same_model(found: Checkpoint, saved: dict[str, Shape], shapes: dict[str, Shape], changes: Changes) -> None:
    if not (differing := [key for key in shapes | saved if saved.get(key) != shapes.get(key)]):
        return
    settings = [
        f"{key} was saved as {old!r} and is now {new!r}"
        for key, (old, new) in changes.values.items()
        if key.startswith(("model.", "task."))
    ]
    old, new = (list(side[differing[0]]) if differing[0] in side else "none" for side in (saved, shapes))
    raise CheckpointError(
        f"{found.folder / (MANIFEST if settings else WEIGHTS)}: the model has changed: "
        f"{'; '.join([*settings, f'{differing[0]} is {old} but the model has {new}'])}. Put the saved model back, or "
        "start a new run from these weights with train_cfg.pretrain and another --checkpoint."
    )


def _require_room(job: Job, folder: RunFolder, shapes: dict[str, Shape], epochs_done: int) -> None:
    """Room for all that the run will add: checkpoints, the weights of some epochs, and the best weights."""
    options = job.options
    epochs = int(job.new_schedule().epochs or 0)
    copies = 1 + (bool(options.momentum) if options.optimizer == "SGD" else 2) + bool(options.ema)
    generations = max(1, KEPT_GENERATIONS + 1 - len(folder.steps()))
    coming = range(max(epochs_done, epochs - LAST_EPOCHS) + 1, epochs + 1)
    kept = sum(keeps_weights_of(epoch, epochs) for epoch in coming) + bool(job.val_fingerprint)
    weights = 4 * sum(math.prod(shape) for shape in shapes.values())
    try:
        files.require_space(folder.path, weights * (copies * generations + kept))
    except StorageError as error:
        raise CheckpointError(str(error)) from error
