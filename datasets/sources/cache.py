"""Keeps the index of a large data set in the user's cache folder.

The parent builds it once. Ranks and loader workers then map that one file, where each would otherwise parse
all labels again and hold a copy. It is only used while the labels and the image folders are unchanged.
"""

import hashlib
import mmap
import os
import shutil
import struct
import tempfile
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from psenet.datasets.sources.index import LabelIndex
from psenet.errors import StorageError

#: A smaller index, which is one of some 10,000 images, is built in seconds and stays in memory.
MIN_CACHED_BYTES = 2**22
_KEPT_SECONDS = 30 * 24 * 3600


def cached_index(identity: str, build: Callable[[IO[bytes]], None]) -> LabelIndex:
    """The index that `build` writes, whose summary has `stamps` as `stamp_labels` and `stamp_folders` give them."""
    path = _folder() / f"{hashlib.sha256(identity.encode(errors='replace')).hexdigest()[:32]}.index"
    if (index := _open_if_fresh(path)) is not None:
        return index
    with tempfile.SpooledTemporaryFile(MIN_CACHED_BYTES) as stream:
        try:
            build(stream)
        except OSError as error:
            raise StorageError(
                f"{tempfile.gettempdir()}: cannot index the labels there ({error.strerror}). "
                "Make room, or set TMPDIR to another folder."
            ) from error
        if stream.tell() <= MIN_CACHED_BYTES:
            stream.seek(0)
            return LabelIndex(stream.read())
        with suppress(OSError):  # without a cache folder, each process builds its own
            _store(stream, path)
        return LabelIndex(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))


def stamp_labels(path: str | Path) -> int:
    """Changes when a label file does, or when any file in a label folder does."""
    if not os.path.isdir(path):
        return _stamp("", os.stat(path))
    with os.scandir(path) as entries:
        return sum(_stamp(entry.name, entry.stat()) for entry in entries if entry.is_file())


def stamp_folders(folders: Iterable[str | Path]) -> int:
    """Changes when an image is added, removed or renamed."""
    return sum(_stamp(str(folder), os.stat(folder)) for folder in folders if os.path.isdir(folder))


def _stamp(name: str, status: os.stat_result) -> int:
    text = f"{name} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8], "little")


def _folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    return Path(base if os.path.isabs(base) else tempfile.gettempdir(), "psenet", "indexes")


def _open_if_fresh(path: Path) -> LabelIndex | None:
    with suppress(OSError, ValueError, struct.error), path.open("rb") as stream:
        index = LabelIndex(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        summary = index.summary
        if summary["stamps"] == [stamp_labels(summary["labels"]), stamp_folders(summary["folders"])]:
            return index
    return None


def _store(stream: IO[bytes], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    for old in path.parent.iterdir():
        if time.time() - old.stat().st_mtime > _KEPT_SECONDS:
            old.unlink()
    unfinished = path.with_suffix(f".{os.getpid()}")
    try:
        stream.seek(0)
        with unfinished.open("wb") as copy:
            shutil.copyfileobj(stream, copy)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
