"""Decides where a run starts, and readies its folder. Nothing there changes until every check has passed."""

import math
import uuid
from dataclasses import replace
from pathlib import Path

from psenet.configs.loader import to_plain
from psenet.configs.schema import Config
from psenet.datasets.loading.plan import LoaderPlan
from psenet.errors import CheckpointError, StorageError
from psenet.launcher.checkpoints import best, storage
from psenet.launcher.checkpoints.checkpoint import WEIGHTS, Checkpoint, Manifest
from psenet.launcher.checkpoints.folder import KEPT_GENERATIONS, RunFolder
from psenet.launcher.checkpoints.metrics import copy_rows
from psenet.launcher.checkpoints.original import OriginalCheckpoint
from psenet.launcher.training.changes import allowed_changes
from psenet.launcher.training.events import Outcome
from psenet.launcher.training.job import DataFacts, Job, Request, start_of
from psenet.launcher.training.preflight import Notify, initial_weights, model_shapes
from psenet.launcher.training.schedule import learning_rate
from psenet.models.weights.fitting import Shape, fit_weights

Found = Checkpoint | OriginalCheckpoint


def check_resume_option(request: Request) -> None:
    """The part of `find_start` that needs no lock, and so creates no folder."""
    if isinstance(request.resume, Path) and not RunFolder(request.resume).holds_checkpoint():
        raise CheckpointError(
            f"--resume {request.resume}: there is no checkpoint.json in that folder. Give the folder of an "
            "earlier run, or use --resume without a folder to start if there is nothing to continue."
        )
    if request.overwrite and _resumes_in_place(request):
        raise CheckpointError("--resume continues the run that --overwrite would delete. Use only one of them.")


def find_start(request: Request, notify: Notify) -> Found | None:
    """The checkpoint to continue from, or None for a fresh start. Nothing is changed."""
    folder = request.folder
    if _resumes_in_place(request):
        return folder.newest(notify)
    origin = RunFolder(request.resume).newest(notify) if isinstance(request.resume, Path) else None
    if request.overwrite or not folder.holds_run():
        return origin
    if origin is None:
        raise CheckpointError(
            f"{folder.path} already holds a run. Continue it with --resume, delete it with --overwrite, "
            "or choose another folder with --checkpoint."
        )
    own = folder.newest(notify)
    if isinstance(own, Checkpoint) and origin.run_id in own.manifest.lineage:
        return own
    raise CheckpointError(
        f"{folder.path} holds a run that does not descend from {request.resume}. Continue it with a bare "
        "--resume, delete it with --overwrite, or choose another folder with --checkpoint."
    )


def open_job(request: Request, data: DataFacts, loading: LoaderPlan, found: Found | None, notify: Notify) -> Job:
    """Call this while holding the folder's lock."""
    checkpoint = _settle(request, data, found, notify)
    lineage = checkpoint.manifest.lineage if checkpoint else [uuid.uuid4().hex]
    job = Job(request=request, data=data, loading=loading, lineage=lineage, checkpoint=checkpoint)
    if not idle_outcome(job):
        with storage.writing_to(request.folder.logs):
            request.folder.logs.mkdir(exist_ok=True)
    return job


def idle_outcome(job: Job) -> Outcome | None:
    """How the run stands, if there is nothing for ranks to do."""
    if job.steps or (job.checkpoint and job.request.folder.owns(job.checkpoint.folder) and job.splits_owed()):
        return None
    unfinished = job.start.steps_left(job.config.train_cfg.epoch)
    return Outcome(job.start.step, "--stop-after" if unfinished else "already finished")


def _settle(request: Request, data: DataFacts, found: Found | None, notify: Notify) -> Checkpoint | None:
    """Make `found` the save folder's newest generation, or put the initial weights there.

    A checkpoint with no steps left is returned as it is if it lies elsewhere, or is the original's.
    """
    config, folder = request.config, request.folder
    shapes = model_shapes(config.model)
    if found is None:
        weights = initial_weights(config, shapes, notify)
        _require_room(request, shapes)
        folder.clear()
        if weights:
            with storage.writing_to(folder.path):
                folder.generations.mkdir(exist_ok=True)
                storage.save_arrays(folder.initial_weights, weights)
        return None

    if isinstance(found, OriginalCheckpoint):
        manifest, changes = _manifest_of_original(found, config, data, shapes), []
    else:
        manifest, changes = found.manifest, allowed_changes(found, config, data.fingerprints["train"])
    in_place = folder.owns(found.folder)
    if start_of(manifest, data).steps_left(config.train_cfg.epoch):
        _require_room(request, shapes)
        notify(_resume_notice(request, manifest, data, changes))
    elif not in_place or isinstance(found, OriginalCheckpoint):
        return Checkpoint(found.folder, manifest)

    if not in_place:
        return _branch(request, found, manifest)
    if isinstance(found, OriginalCheckpoint):
        folder.keep_original(found)
        return folder.save(manifest, found.read(), previous=None)
    return folder.restore(found)


def _resumes_in_place(request: Request) -> bool:
    if isinstance(request.resume, Path):
        return request.resume.resolve() == request.folder.path.resolve()
    return request.resume


def _branch(request: Request, found: Found, manifest: Manifest) -> Checkpoint:
    """Copy a run from another folder, with its history."""
    assert isinstance(request.resume, Path)
    source, folder, state = RunFolder(request.resume), request.folder, found.read()
    folder.clear()
    checkpoint = folder.save(replace(manifest, lineage=[*manifest.lineage, uuid.uuid4().hex]), state, previous=None)
    copy_rows(source.metrics, folder.metrics, manifest.step)
    best.copy_best(source.path, folder.path)
    return checkpoint


def _manifest_of_original(
    found: OriginalCheckpoint, config: Config, data: DataFacts, shapes: dict[str, Shape]
) -> Manifest:
    fit = fit_weights(shapes, found.read().weights, str(found.folder / WEIGHTS))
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


def _require_room(request: Request, shapes: dict[str, Shape]) -> None:
    """Room for the generations that the folder does not have yet, and for the best weights."""
    options, folder = request.config.train_cfg, request.folder
    weights = 4 * sum(math.prod(shape) for shape in shapes.values())
    copies = 1 + (2 if options.optimizer == "Adam" else bool(options.momentum)) + bool(options.ema)
    generations = max(1, KEPT_GENERATIONS + 1 - len(folder.steps()))
    try:
        storage.require_space(folder.path, weights * (copies * generations + bool(request.config.data.val)))
    except StorageError as error:
        raise CheckpointError(str(error)) from error
