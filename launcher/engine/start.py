"""Readies the save folder for a run. Nothing there changes until every check has passed."""

import math
import uuid
from dataclasses import replace
from pathlib import Path

from psenet.configs.loader import to_plain
from psenet.configs.schema import Config
from psenet.datasets.loading.plan import LoaderPlan
from psenet.errors import CheckpointError, StorageError
from psenet.launcher.engine.changes import allowed_changes
from psenet.launcher.engine.events import Outcome
from psenet.launcher.engine.job import DataFacts, Job, Request, start_of
from psenet.launcher.engine.origin import Found, find_origin, resumes_in_place
from psenet.launcher.engine.preflight import Notify, initial_weights, model_shapes
from psenet.launcher.engine.schedule import learning_rate
from psenet.launcher.runs import best
from psenet.launcher.runs.checkpoint import WEIGHTS, Checkpoint, Manifest, save_arrays
from psenet.launcher.runs.folder import KEPT_GENERATIONS, LAST_EPOCHS, RunFolder, keeps_weights_of
from psenet.launcher.runs.metrics import copy_rows
from psenet.launcher.runs.original import OriginalCheckpoint
from psenet.models.weights.fitting import Shape, fit_weights
from psenet.system import files


def open_job(request: Request, data: DataFacts, loading: LoaderPlan, notify: Notify) -> Job:
    """Call this while holding the folder's lock."""
    checkpoint = None
    if found := find_origin(request, notify):
        checkpoint = _take_up(request, data, found, notify)
    else:
        _start_fresh(request, notify)
    lineage = checkpoint.manifest.lineage if checkpoint else [uuid.uuid4().hex]
    job = Job(request=request, data=data, loading=loading, lineage=lineage, checkpoint=checkpoint)
    if job.steps and (name := best.set_aside_unless(request.folder.path, job.val_fingerprint)):
        notify(f"This run no longer validates as it did, so its best weights so far are now named {name}.")
    with files.writing_to(request.folder.logs):
        request.folder.logs.mkdir(exist_ok=True)
    return job


def idle_outcome(job: Job) -> Outcome | None:
    """How the run stands, if there is nothing for ranks to do."""
    if job.steps or job.splits_owed():
        return None
    unfinished = job.start.steps_left(job.config.train_cfg.epoch)
    return Outcome(job.start.step, "--stop-after" if unfinished else "already finished")


def _start_fresh(request: Request, notify: Notify) -> None:
    shapes = model_shapes(request.config.model)
    folder, weights = request.folder, initial_weights(request.config, shapes, notify)
    if (frozen := request.config.train_cfg.freeze_stages) and next(iter(shapes)) not in weights:
        notify(
            f"Warning: train_cfg.freeze_stages is {frozen}, but the backbone's first layer starts fresh, and would "
            "stay random. Set it to 0."
        )
    _require_room(request, shapes, epochs_done=0)
    folder.clear()
    if weights:
        with files.writing_to(folder.path):
            folder.generations.mkdir(exist_ok=True)
            save_arrays(folder.initial_weights, weights)


def _take_up(request: Request, data: DataFacts, found: Found, notify: Notify) -> Checkpoint:
    """Make `found` the save folder's newest generation."""
    config, folder = request.config, request.folder
    if isinstance(found, OriginalCheckpoint):
        manifest, changes = _manifest_of_original(found, config, data), []
    else:
        manifest, changes = found.manifest, allowed_changes(found, config, data.fingerprints["train"])
    if start_of(manifest, data).steps_left(config.train_cfg.epoch):
        _require_room(request, model_shapes(config.model), manifest.epoch)
        notify(_resume_notice(request, manifest, data, changes))

    if not folder.owns(found.folder):
        state = found.read()
        folder.clear()
        checkpoint = folder.save(replace(manifest, lineage=[*manifest.lineage, uuid.uuid4().hex]), state, previous=None)
    elif isinstance(found, OriginalCheckpoint):
        folder.keep_original(found)
        checkpoint = folder.save(manifest, found.read(), previous=None)
    else:
        checkpoint = folder.restore(found)
    # A branch gets its origin's history. The metrics come last, so that a kill on the way is made up for here.
    if isinstance(request.resume, Path) and not resumes_in_place(request) and not folder.metrics.exists():
        best.copy_best(request.resume, folder.path)
        copy_rows(RunFolder(request.resume).metrics, folder.metrics, manifest.step)
    return checkpoint


def _manifest_of_original(found: OriginalCheckpoint, config: Config, data: DataFacts) -> Manifest:
    fit = fit_weights(model_shapes(config.model), found.read().weights, str(found.folder / WEIGHTS))
    if fit.missing or fit.mismatched or fit.unused:
        raise CheckpointError(
            f"{found.folder}: the model has changed. {fit.report()}\nUse the config that it was trained with, "
            "or start a new run from these weights with train_cfg.pretrain and another --checkpoint."
        )
    steps_per_epoch = data.order.steps_per_epoch
    step = found.epoch * steps_per_epoch + found.iter
    return Manifest(
        epoch=step // steps_per_epoch,
        iter=step % steps_per_epoch,
        step=step,
        steps_per_epoch=steps_per_epoch,
        lineage=[found.run_id],
        data_fingerprint=data.fingerprints["train"],
        config=to_plain(config),
    )


def _resume_notice(request: Request, manifest: Manifest, data: DataFacts, changes: list[str]) -> str:
    start, options = start_of(manifest, data), request.config.train_cfg
    changed = f" Changed since the checkpoint: {'; '.join(changes)}." if changes else ""
    return (
        f"Resuming after step {start.step}, in epoch {start.epoch + 1} of {options.epoch}, "
        f"{start.batch / (options.epoch * start.steps_per_epoch):.1%} through the schedule, "
        f"at a rate of {learning_rate(options, start):.3g}.{changed}"
    )


def _require_room(request: Request, shapes: dict[str, Shape], epochs_done: int) -> None:
    """Room for all that the run will add: generations, the weights of some epochs, and the best weights."""
    from psenet.launcher.engine.optimizer import optimizer_slots  # it imports Paddle

    options, folder = request.config.train_cfg, request.folder
    slots = [slot for slot in optimizer_slots(options) if not slot.endswith("_pow_acc")]  # those are one number
    copies = 1 + len(slots) + bool(options.ema)
    generations = max(1, KEPT_GENERATIONS + 1 - len(folder.steps()))
    coming = range(max(epochs_done, options.epoch - LAST_EPOCHS) + 1, options.epoch + 1)
    kept = sum(keeps_weights_of(epoch, options.epoch) for epoch in coming) + bool(request.config.data.val)
    weights = 4 * sum(math.prod(shape) for shape in shapes.values())
    try:
        files.require_space(folder.path, weights * (copies * generations + kept))
    except StorageError as error:
        raise CheckpointError(str(error)) from error
