"""Writing that survives a kill or a power cut, and that reports a full disk clearly."""

import contextlib
import errno
import hashlib
import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from psenet.errors import StorageError

PARTIAL = ".partial"
_SPARE_BYTES = 2**20


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Turns the operating system's errors into one that says what to do."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some disk space" if full else "Make the folder writable"
        raise StorageError(
            f"{path}: cannot write there: {error.strerror or error}. Any earlier checkpoint is kept. "
            f"{remedy}, or choose another folder with --checkpoint."
        ) from error


def require_space(folder: Path, size: int) -> None:
    free, needed = shutil.disk_usage(folder).free, size + _SPARE_BYTES
    if free < needed:
        raise StorageError(
            f"{folder}: the disk has {free / 2**20:,.1f} MB free, and checkpoints need {needed / 2**20:,.1f} MB. "
            "Any earlier checkpoint is kept. Free some disk space, or choose another folder with --checkpoint."
        )


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


@contextlib.contextmanager
def replacing(path: Path, *, contested: bool = False) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` once it is whole and on the disk.

    `contested` is for a path that other processes may be writing too. The last to finish wins. Under a run's
    lock a fixed name serves better, since the next write clears away what a kill has left.
    """
    partial = path.with_name((f".{uuid.uuid4().hex}" if contested else path.name) + PARTIAL)
    partial.unlink(missing_ok=True)  # a left-over may be a link to a file that we must not write through
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        rename(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink(missing_ok=True)


def save_text(path: Path, text: str, *, contested: bool = False) -> None:
    with replacing(path, contested=contested) as file:
        file.write(text.encode())


def copy(source: Path, target: Path, *, contested: bool = False) -> None:
    with source.open("rb") as reader, replacing(target, contested=contested) as writer:
        shutil.copyfileobj(reader, writer)


def link_or_copy(source: Path, target: Path) -> None:
    if target.exists() and target.samefile(source):
        return
    partial = target.with_name(target.name + PARTIAL)
    partial.unlink(missing_ok=True)
    try:
        os.link(source, partial)
    except OSError:  # FAT and many network file systems have no hard links
        copy(source, target)
    else:
        rename(partial, target)


def rename(source: Path, target: Path) -> None:
    # On Windows a virus scanner or a reader of the target makes it fail for a moment.
    for _ in range(50 if sys.platform == "win32" else 0):
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(0.1)
    return os.replace(source, target)


def sync_folder(folder: Path) -> None:
    """Make the renames in a folder last. Windows and some network file systems can't, and don't need to."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
