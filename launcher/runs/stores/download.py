"""Makes a local folder hold part of a run that may be changing meanwhile."""

import contextlib
import logging
import os
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from psenet.launcher.runs import original
from psenet.launcher.runs.checkpoint import (
    FILES,
    MANIFEST,
    OPTIMIZER,
    WEIGHTS,
    Checkpoint,
    Damaged,
    parse_manifest,
    read_manifest,
)
from psenet.launcher.runs.stores.keys import Kind, checkpoint_folders, kind_of
from psenet.system import files
from psenet.system.bucket import Bucket, Conflict, Entry
from psenet.system.copies import as_addressed

_log = logging.getLogger(__name__)

_AT_ONCE = 16


class Signature(NamedTuple):
    """It changes with a file's content. Links to one file have the same."""

    inode: int
    size: int
    modified: int


def signature_of(file: Path | int) -> Signature | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        status = os.stat(file)
        return Signature(status.st_ino, status.st_size, status.st_mtime_ns)
    return None


def local_files(folder: Path) -> dict[str, Signature]:
    """By key. A run may be changing them."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    found = {path.relative_to(folder).as_posix(): signature_of(path) for path in paths}
    return {key: signature for key, signature in found.items() if signature and key.isprintable()}


@dataclass(frozen=True)
class Fetched:
    #: Of the checkpoint that the folder now has on top, if one is intact.
    run_id: str | None = None
    #: Whether the bucket has that one on top too.
    is_published: bool = True


class Download:
    """`Conflict` means that the run has changed since `entries` were listed."""

    def __init__(self, bucket: Bucket, entries: dict[str, Entry], folder: Path, etags: dict[str, str]) -> None:
        """`etags` are those of the files in the folder, and are kept up to date."""
        self._bucket = bucket
        self._entries = entries
        self._folder = folder
        self._etags = etags
        self._kept: set[str] = set()

    def run(self, keys: Collection[str], with_weights: bool) -> Fetched:
        """Gets those files, and the newest checkpoint that is intact, or only its manifest."""
        places = checkpoint_folders(self._entries)
        self.get([*keys, *(place + MANIFEST for place in places)])
        candidates = self._candidates(places)
        faults: list[Damaged] = []
        for place, checkpoint in candidates.items():
            try:
                if with_weights:
                    self._get_weights(place)
                    checkpoint.verify()
            except Damaged as fault:
                faults.append(fault)
                continue
            for damage in faults:
                _log.warning(as_addressed(f"{damage}. Using {checkpoint.folder} instead."))
            is_published = "" in candidates and candidates[""].manifest == checkpoint.manifest
            self._put_on_top(place, places, FILES if with_weights else [MANIFEST])
            return Fetched(checkpoint.run_id, is_published)
        for place in places if with_weights else ():  # the original's, or damage for `RunFolder.newest` to report
            self._get_weights(place)
        return Fetched()

    def get(self, keys: Iterable[str]) -> None:
        keys = set(keys)
        self._kept |= keys
        stale = [key for key in keys if not self._is_current(key)]
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(self._get, stale))

    def remove_others(self, spared: Collection[Kind] = ()) -> None:
        """All files but those that were asked for, and the folders which that leaves empty."""
        for key in local_files(self._folder):
            if key not in self._kept and kind_of(key) not in spared:
                self._etags.pop(key, None)
                (self._folder / key).unlink()
        for folder in sorted(self._folder.glob("generations/**/"), reverse=True):
            if not any(folder.iterdir()):
                folder.rmdir()

    def _is_current(self, key: str) -> bool:
        return self._etags.get(key) == self._entries[key].etag and (self._folder / key).exists()

    def _get(self, key: str) -> None:
        """Nothing is synced to the disk, since the bucket has it."""
        path = self._folder / key
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(path.name + files.PARTIAL)
        with partial.open("wb") as file:
            etag = self._bucket.download(key, file).etag
        partial.replace(path)
        self._etags[key] = etag
        has_changed = etag.strip('"') != self._entries[key].etag.strip('"')
        if has_changed and kind_of(key) in (Kind.CHECKPOINT, Kind.BEST):
            raise Conflict

    def _get_weights(self, place: str) -> None:
        self.get(key for key in (place + WEIGHTS, place + OPTIMIZER) if key in self._entries)

    def _candidates(self, places: list[str]) -> dict[str, Checkpoint]:
        """The newest first. Of equals the generation comes first, since a live run replaces the files on top."""
        found = {}
        for place in places:
            folder = self._folder / place
            with contextlib.suppress(Damaged):
                content = read_manifest(folder)
                if not original.is_originals(content):
                    found[place] = Checkpoint(folder, parse_manifest(content, folder / MANIFEST))
        if len({checkpoint.run_id for checkpoint in found.values()}) > 1:
            return {}

        def age(place: str) -> tuple[float, ...]:
            manifest = found[place].manifest
            return manifest.step, manifest.seconds or 0, bool(place)

        return {place: found[place] for place in sorted(found, key=age, reverse=True)}

    def _put_on_top(self, place: str, places: list[str], names: Collection[str]) -> None:
        self._kept -= {other + name for other in places if other != place for name in FILES}
        self._kept |= set(names)
        for name in names if place else ():
            files.link_or_copy(self._folder / place / name, self._folder / name)
            self._etags.pop(name, None)
