"""Which run a command continues, and how its folder is made ready for that."""

import contextlib
import functools
import logging
import os
import socket
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from psenet.errors import CheckpointError
from psenet.launcher.runs import best
from psenet.launcher.runs.checkpoint import Checkpoint
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runs.inputs import INPUTS
from psenet.launcher.runs.metrics import copy_rows
from psenet.launcher.runs.overwriting import make_room, refuse_users_files, undo_overwrite, undoing_on_failure
from psenet.launcher.runs.start_model import copy_start
from psenet.launcher.runs.stores import Need, Store, naming_addresses, store_at
from psenet.launcher.runtime.cluster import Cluster
from psenet.launcher.runtime.placement import Resources
from psenet.system import files
from psenet.system.copies import as_addressed
from psenet.system.locks import Mandate

_log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Destination:
    """What `--checkpoint`, `--resume` and `--overwrite` mean together. Its paths may stand for addresses."""

    folder: RunFolder
    #: A folder that must hold a checkpoint, or True for the save folder if it holds one.
    resume: Path | bool = False
    overwrite: bool = False

    @staticmethod
    def of(name: str, checkpoint: PathLike | None, resume: PathLike | bool | None, overwrite: bool) -> "Destination":
        """`name` is that of the config or the script."""
        origin = _local_path(resume) if isinstance(resume, str | os.PathLike) else bool(resume)
        default = origin if isinstance(origin, Path) else Path("checkpoints", name)
        return Destination(RunFolder(_local_path(checkpoint or default)), origin, overwrite)

    @property
    def store(self) -> Store:
        return store_at(self.folder.path)

    @property
    def in_place(self) -> bool:
        if isinstance(self.resume, Path):
            return self.resume.resolve() == self.folder.path.resolve()
        return self.resume

    @property
    def continues_a_run(self) -> bool:
        """One that has stored its config, in its inputs or in a checkpoint."""
        if not self.resume:
            return False
        origin = _summary_of(self.resume if isinstance(self.resume, Path) else self.folder.path)
        return (origin.path / INPUTS).exists() or origin.holds_checkpoint()

    def resources(self) -> Resources | None:
        """What the run that is continued last trained on."""
        if not self.resume:
            return None
        own = _summary_of(self.folder.path)
        if isinstance(self.resume, Path) and (self.overwrite or not own.holds_checkpoint()):
            return _summary_of(self.resume).resources()
        return own.resources()

    @naming_addresses()
    def check(self, is_under_way: bool = False) -> None:
        """What needs no lock, and so can come before the save folder is made.

        `is_under_way` says that this node has trained in the run, so a store that is silent is down, and not mistyped.
        """
        if self.overwrite and self.in_place:
            raise CheckpointError("--resume continues the run that --overwrite would delete. Use only one of them.")
        self.store.reach(is_under_way)
        if not isinstance(self.resume, Path):
            return
        found = _summary_of(self.resume)
        if found.path.is_file():
            raise CheckpointError(
                f"--resume {self.resume}: that is a file. To continue its run, give the folder: --resume "
                f"{self.resume.parent}. To start a new run from weights, use -o train_cfg.pretrain=FILE."
            )
        has_begun = (found.path / INPUTS).exists() or found.replaced.path.exists()
        if not (found.holds_checkpoint() or (self.in_place and has_begun)):
            lack = "there is no checkpoint.json in that folder"
            if not found.path.exists():
                lack += ", which does not exist"
            raise CheckpointError(
                f"--resume {self.resume}: {lack}. Give the folder of an "
                "earlier run, or use --resume without a folder to start if there is nothing to continue."
            )
        origin = self.resume.resolve()
        run = RunFolder(origin.parent.parent)
        if run.owns(origin) and as_addressed(self.folder.path.resolve()) in (as_addressed(origin), str(run)):
            raise CheckpointError(
                f"--resume {self.resume}: that is one checkpoint of {run.path}, and cannot be trained in. "
                "To go on from it, choose a new folder with --checkpoint."
            )

    def find_origin(self) -> Checkpoint | None:
        """The checkpoint to continue from, or None for a fresh start. Call this while holding the folder's lock."""
        folder = self.folder
        if self.in_place:
            found = folder.newest()
            if found is None and (kept := [path.name for path in folder.kept_weights()]):
                raise CheckpointError(
                    f"{folder.path} has no checkpoint to continue, and a fresh start would delete {', '.join(kept)}. "
                    "Choose another folder with --checkpoint, or use --overwrite in place of --resume."
                )
            if found is None and folder.holds_run():
                _log.info(f"{folder} has no checkpoint, since its run ended before the first save. Starting over.")
            return found
        origin = self._branched_from.newest(load=True) if isinstance(self.resume, Path) else None
        if self.overwrite or not folder.holds_run():
            return origin
        if origin is None:
            raise CheckpointError(
                f"{folder.path} already holds a run. Continue it with --resume, delete it with --overwrite, "
                "or choose another folder with --checkpoint."
            )
        own = folder.newest()
        if own and origin.run_id in own.manifest.lineage:
            return own
        raise CheckpointError(
            f"{folder.path} holds a run that does not descend from {self.resume}. Continue it with a bare "
            "--resume, delete it with --overwrite, or choose another folder with --checkpoint."
        )

    @contextlib.contextmanager
    def claimed(
        self, cluster: Cluster, others_run_ids: Sequence[str | None] = (), mandate: Mandate | None = None
    ) -> Iterator["Destination"]:
        """Holds the folder's lock. A command that was started again continues its run, whatever its options say."""
        with self.store.held(mandate), undoing_on_failure(self.folder):
            refuse_users_files(self.folder)
            if not undo_overwrite(self.folder) and self._was_started_again(cluster, others_run_ids):
                yield replace(self, resume=True, overwrite=False)
            else:
                yield self

    def continued(self, origin: Checkpoint | None) -> Path | None:
        """The folder of the run that is continued, which for a new branch is not the save folder."""
        if origin is None:
            return self.folder.path if self.in_place else None
        return self.folder.path if self.folder.owns(origin.folder) else self._branched_from.path

    def take_up(self, origin: Checkpoint) -> Checkpoint:
        """Make `origin` the folder's newest checkpoint."""
        folder = self.folder
        if not folder.owns(origin.folder):
            state = origin.read()
            make_room(folder)
            checkpoint = folder.save(replace(origin.manifest, lineage=[*origin.manifest.lineage, new_run_id()]), state)
        elif origin.is_originals:
            folder.keep_original(origin)
            checkpoint = folder.save(origin.manifest, origin.read())
        else:
            checkpoint = folder.restore(origin)
        # A branch gets its origin's history. The metrics come last, so that a kill on the way is made up for here.
        if isinstance(self.resume, Path) and not self.in_place and not folder.metrics.exists():
            copy_start(self._branched_from.path, folder.path)
            best.copy_best(self._branched_from.path, folder.path)
            copy_rows(self._branched_from.metrics, folder.metrics, checkpoint.manifest.step)
        return checkpoint

    def note_launch(self, cluster: Cluster) -> None:
        if cluster.launches:
            with files.writing_to(self.folder.path):
                files.save_text(self.folder.launches, "\n".join(cluster.launches))

    @functools.cached_property
    def _branched_from(self) -> RunFolder:
        assert isinstance(self.resume, Path)
        return RunFolder(store_at(self.resume).fetch(Need.MODEL | Need.HISTORY))

    def _was_started_again(self, cluster: Cluster, others_run_ids: Sequence[str | None]) -> bool:
        """By its launcher, or while the other nodes waited for it."""
        folder = self.folder
        with contextlib.suppress(OSError):
            if set(folder.launches.read_text(encoding="utf-8").splitlines()) & set(cluster.earlier_launches):
                return True
        if any(others_run_ids) and not (folder.holds_run() and folder.run_id() in (None, *others_run_ids)):
            raise CheckpointError(
                f"The other nodes were waiting to go on with a run that is not in {folder.path.absolute()} on "
                f"{socket.gethostname()}. Give node 0 that run's folder, and start all nodes again."
            )
        return any(others_run_ids)


def _local_path(location: PathLike) -> Path:
    return store_at(os.path.expanduser(location)).path


def _summary_of(path: Path) -> RunFolder:
    return RunFolder(store_at(path).fetch(Need.SUMMARY))


def new_run_id() -> str:
    return uuid.uuid4().hex
