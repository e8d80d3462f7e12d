"""The seam, and the plainest store."""

import contextlib
import enum
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from psenet.errors import InputError, StorageError
from psenet.launcher.runs.best import Best, read_best
from psenet.launcher.runs.checkpoint import Manifest
from psenet.launcher.runs.folder import RunFolder
from psenet.system import locks
from psenet.system.copies import as_addressed


class Need(enum.Flag):
    """The parts of a run that a reader needs. The small JSON files always come."""

    SUMMARY = 0
    #: The rows and the report.
    HISTORY = enum.auto()
    #: The newest checkpoint, the best weights, the start and the records. Or an export, or one file of weights.
    MODEL = enum.auto()


class Store(Protocol):
    @property
    def location(self) -> Path | str:
        """What the user calls it."""

    @property
    def path(self) -> Path:
        """The folder in which this process works on the run. It is the run only within `held`."""

    def held(self, mandate: locks.Mandate | None) -> contextlib.AbstractContextManager[None]:
        """Makes this process the run's one writer. What it writes to `path` is in the store when the block ends."""

    def reach(self, is_known: bool) -> None:
        """Raises if the store is not there. Once it is known to exist, it is waited for like a run's disk."""

    def fetch(self, need: Need) -> Path:
        """A path for reading the run as it is now. It does not exist if there is nothing."""

    def send(self, path: Path) -> None:
        """Adds a file that a reader has written, directly in the folder that it fetched."""

    def is_in_use(self) -> bool: ...

    def is_held_for(self, job: str) -> bool:
        """Whether its last writer had a mandate of that job."""

    def newest_manifest(self) -> Manifest | None: ...

    def best(self) -> Best | None: ...


@dataclass(frozen=True)
class FolderStore:
    path: Path

    @property
    def location(self) -> Path:
        return self.path

    def held(self, mandate: locks.Mandate | None) -> contextlib.AbstractContextManager[None]:
        return locks.locked(self.path, mandate)

    def reach(self, is_known: bool) -> None:
        pass

    def fetch(self, need: Need) -> Path:
        return self.path

    def send(self, path: Path) -> None:
        pass

    def is_in_use(self) -> bool:
        return locks.is_in_use(self.path)

    def is_held_for(self, job: str) -> bool:
        return locks.is_held_for(self.path, job)

    def newest_manifest(self) -> Manifest | None:
        newest = RunFolder(self.path).newest() if self.path.is_dir() else None
        return newest.manifest if newest else None

    def best(self) -> Best | None:
        return read_best(self.path)


@contextlib.contextmanager
def naming_addresses() -> Iterator[None]:
    """A complaint about a file in a copy is one about the bucket's, unless the local disk is at fault."""
    try:
        yield
    except InputError as error:
        if not isinstance(error.__cause__, StorageError):
            error.args = (as_addressed(error),)
        raise
