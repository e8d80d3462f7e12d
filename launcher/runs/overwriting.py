"""Makes room for a new run in a folder, where the user's own files and an earlier run may lie.

Only what psenet wrote is ever moved or removed. An earlier run is moved aside, and is deleted with the new run's
first checkpoint. If the new run ends without one, the earlier run moves back.
"""

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path

from psenet.errors import CheckpointError, StorageError
from psenet.launcher.runs import best, start_model
from psenet.launcher.runs.checkpoint import FILES
from psenet.launcher.runs.dashboards import dashboard_files
from psenet.launcher.runs.folder import BEFORE_NAN, THRESHOLDS, RunFolder
from psenet.launcher.runs.inputs import INPUTS, record_files
from psenet.launcher.runs.status import STATUS
from psenet.system import files

_log = logging.getLogger(__name__)

_REPORT_MARK = b" - psenet report</title>"
_HEAD_BYTES = 2**16


def is_our_report(path: Path) -> bool:
    return _REPORT_MARK in _head(path)


def refuse_users_files(folder: RunFolder) -> None:
    """Those that have a name which a run must write. Beside a checkpoint, such a file is ours and only damaged."""
    if folder.holds_checkpoint():
        return
    for path in _common_names(folder):
        if path.exists() and not _is_ours(path):
            raise CheckpointError(
                f"{path} is not psenet's, and a run would write a file of that name. "
                "Rename it, or choose another folder with --checkpoint."
            )


def make_room(folder: RunFolder) -> None:
    with files.writing_to(folder.path):
        if not (folder.holds_checkpoint() or any(folder.kept_weights())):
            _remove_run(folder)
            return
        moving = _moving(folder)
        for path in [*_written(folder), *folder.generations.glob(BEFORE_NAN)]:
            _move(path, moving / path.relative_to(folder.path))
        files.rename(moving, folder.replaced.path)


def undo_overwrite(folder: RunFolder) -> bool:
    """Put back the run that an overwrite with no checkpoint has moved aside. Returns whether there was one.

    A kill may cut this short anywhere, since the next call goes on with it.
    """
    moving = _moving(folder)
    with files.writing_to(folder.path):
        if folder.replaced.path.exists():
            if folder.holds_checkpoint():
                folder.discard(folder.replaced.path)
                return False
            _remove_run(folder)
            files.remove_folder(folder.generations / BEFORE_NAN)
            files.rename(folder.replaced.path, moving)
        if not moving.exists():
            return False
        for path in [path for path in moving.rglob("*") if path.is_file()]:
            _move(path, folder.path / path.relative_to(moving))
        files.remove_folder(moving)
    _log.warning(f"The run that was to overwrite {folder} saved no checkpoint, so the earlier run is back there.")
    return True


@contextlib.contextmanager
def undoing_on_failure(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with contextlib.suppress(StorageError):  # then the next start does it
            undo_overwrite(folder)
        raise


def _written(folder: RunFolder) -> list[Path]:
    """The files and generations of the run in a folder. Its logs are not among them: each run adds to those."""
    has_checkpoint = folder.holds_checkpoint()
    paths = [
        *(folder.path / name for name in reversed(FILES)),
        *folder.kept_weights(),
        *(folder.path / name for name in (best.NEXT_WEIGHTS, best.NEXT_RECORD)),
        *(path for path in _common_names(folder) if has_checkpoint or _is_ours(path)),
        *filter(is_our_report, [folder.report]),
        *([folder.path / start_model.WEIGHTS] if _is_ours(folder.path / start_model.RECORD) else []),
        folder.initial_weights,
        folder.launches,
        *dashboard_files(folder),
        *record_files(folder.path),
        *(generation for generation in folder.checkpoint_folders() if generation != folder.path),
        *folder.generations.glob("kept-*"),
    ]
    return [path for path in paths if path.exists()]


def _remove_run(folder: RunFolder) -> None:
    for path in _written(folder):
        if path.is_dir():
            folder.discard(path)
        else:
            files.remove(path)


def _common_names(folder: RunFolder) -> list[Path]:
    return [
        folder.metrics,
        folder.review,
        folder.path / INPUTS,
        folder.path / THRESHOLDS,
        folder.path / start_model.RECORD,
        folder.path / STATUS,
    ]


def _is_ours(path: Path) -> bool:
    """Each of our JSON files begins with its version, and each row of the metrics with its event."""
    head = b"".join(_head(path).split())
    if path.suffix != ".jsonl":
        return head.startswith(b'{"format_version":')
    with contextlib.suppress(ValueError, AttributeError):
        return not head or json.loads(_head(path).splitlines()[0]).keys() >= {"event", "step", "time"}
    return False


def _head(path: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError, IsADirectoryError), path.open("rb") as file:
        return file.read(_HEAD_BYTES)
    return b""


def _moving(folder: RunFolder) -> Path:
    return folder.replaced.path.with_suffix(files.PARTIAL)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    files.rename(source, target)
