"""What `--resume`, `--checkpoint` and `--overwrite` mean together. Nothing here changes a file."""

from pathlib import Path

from psenet.errors import CheckpointError
from psenet.launcher.engine.job import Request
from psenet.launcher.engine.preflight import Notify
from psenet.launcher.runs.checkpoint import Checkpoint
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runs.original import OriginalCheckpoint

Found = Checkpoint | OriginalCheckpoint


def check_resume_option(request: Request) -> None:
    """The checks that need no lock, and so can come before the save folder is made."""
    if request.overwrite and resumes_in_place(request):
        raise CheckpointError("--resume continues the run that --overwrite would delete. Use only one of them.")
    if not isinstance(request.resume, Path):
        return
    if not RunFolder(request.resume).holds_checkpoint():
        raise CheckpointError(
            f"--resume {request.resume}: there is no checkpoint.json in that folder. Give the folder of an "
            "earlier run, or use --resume without a folder to start if there is nothing to continue."
        )
    origin = request.resume.resolve()
    run = RunFolder(origin.parent.parent)
    if run.owns(origin) and request.folder.path.resolve() in (origin, run.path):
        raise CheckpointError(
            f"--resume {request.resume}: that is one generation of {run.path}, which its next save may remove. "
            "To go on from it, choose a new folder with --checkpoint."
        )


def resumes_in_place(request: Request) -> bool:
    if isinstance(request.resume, Path):
        return request.resume.resolve() == request.folder.path.resolve()
    return request.resume


def find_origin(request: Request, notify: Notify) -> Found | None:
    """The checkpoint to continue from, or None for a fresh start."""
    folder = request.folder
    if resumes_in_place(request):
        found = folder.newest()
        if found is None and (kept := [path.name for path in folder.kept_weights()]):
            raise CheckpointError(
                f"{folder.path} has no checkpoint to continue, and a fresh start would delete {', '.join(kept)}. "
                "Choose another folder with --checkpoint, or use --overwrite in place of --resume."
            )
        if found is None and folder.holds_run():
            notify(f"{folder.path} has no checkpoint, since its run ended before the first save. Starting over.")
        return found
    origin = RunFolder(request.resume).newest() if isinstance(request.resume, Path) else None
    if request.overwrite or not folder.holds_run():
        return origin
    if origin is None:
        raise CheckpointError(
            f"{folder.path} already holds a run. Continue it with --resume, delete it with --overwrite, "
            "or choose another folder with --checkpoint."
        )
    own = folder.newest()
    if isinstance(own, Checkpoint) and origin.run_id in own.manifest.lineage:
        return own
    raise CheckpointError(
        f"{folder.path} holds a run that does not descend from {request.resume}. Continue it with a bare "
        "--resume, delete it with --overwrite, or choose another folder with --checkpoint."
    )
