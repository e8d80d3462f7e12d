"""Local copies of what is in a bucket. Each process has its own, in the user's cache, for as long as it lives.

    copies/<host>-<random>/<purpose>-<digest>/s3/<bucket>/<path>
           a process       one copy

A copy with a journal beside it may hold work that the bucket lacks. It outlives its process, for a resume to find.
"""

import atexit
import contextlib
import hashlib
import os
import re
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from psenet.system import files
from psenet.system.addresses import Address
from psenet.system.flock import try_lock

#: How long work that was never uploaded waits for a resume.
KEPT_DAYS = 30
_JOURNAL = "journal.json"
_LOCK = ".lock"

_making = threading.Lock()
#: This process's folder, its lock and its id, once it has needed one.
_own: tuple[Path, BinaryIO, int] | None = None


def copy_of(address: Address, purpose: str) -> Path:
    """It is not made yet."""
    return _copy_in(own_folder(), address, purpose)


def journal_of(copy: Path, address: Address) -> Path:
    return copy.parents[len(address.parts) + 1] / _JOURNAL


def address_of(path: Path) -> Address | None:
    """What a path in one of this process's copies stands for."""
    if not (_own and path.is_relative_to(_own[0])):
        return None
    _, _, bucket, *parts = path.relative_to(_own[0]).parts
    return Address(bucket, tuple(parts))


def as_addressed(text: object) -> str:
    """A path or a message for the user, with addresses in the place of their copies."""
    if _own is None:
        return str(text)
    copy = re.escape(str(_own[0])) + r"[/\\][\w-]+[/\\]s3[/\\](\S*)"
    return re.sub(copy, lambda match: "s3://" + match[1].replace(os.sep, "/"), str(text))


def left_behind(address: Address, purpose: str) -> Iterator[Path]:
    """The copies with a journal, of processes that have ended."""
    for folder in _of_ended_processes(own_folder().parent):
        copy = _copy_in(folder, address, purpose)
        if journal_of(copy, address).exists():
            yield copy


def _copy_in(folder: Path, address: Address, purpose: str) -> Path:
    digest = hashlib.sha256(str(address).encode()).hexdigest()[:12]
    return folder.joinpath(f"{purpose}-{digest}", "s3", address.bucket, *address.parts)


def own_folder() -> Path:
    global _own
    with _making:
        if _own is None:
            cache = _cache()
            with files.writing_to(cache):
                folder = Path(tempfile.mkdtemp(prefix=f"{socket.gethostname()}-", dir=cache)).resolve()
                lock = (folder / _LOCK).open("ab")
                try_lock(lock.fileno())
                (folder / "locked").touch()
            _own = folder, lock, os.getpid()
            _sweep(folder.parent)
        return _own[0]


def _cache() -> Path:
    import platformdirs

    with contextlib.suppress(RuntimeError, OSError):  # a container's user may have no home
        cache = platformdirs.user_cache_path("psenet", appauthor=False, opinion=False) / "copies"
        if cache.is_absolute():
            cache.mkdir(parents=True, exist_ok=True)
            if os.access(cache, os.W_OK):
                return cache
    cache = Path(tempfile.gettempdir(), "psenet-copies")
    with files.writing_to(cache):
        cache.mkdir(exist_ok=True)
    return cache


def _of_ended_processes(cache: Path) -> Iterator[Path]:
    """Each is locked while the caller has it. Hosts may share a home, and yet not see each other's locks."""
    for mark in cache.glob("*/locked"):
        folder = mark.parent
        is_here = folder.name.rpartition("-")[0] == socket.gethostname()
        with contextlib.ExitStack() as stack:
            try:
                lock = stack.enter_context((folder / _LOCK).open("ab"))
                is_ours = _own is not None and folder == _own[0]
                has_ended = not is_ours and (is_here or _is_old(folder)) and try_lock(lock.fileno())
            except OSError:
                continue
            if has_ended:
                yield folder


def _sweep(cache: Path) -> None:
    for folder in _of_ended_processes(cache):
        with contextlib.suppress(OSError):
            if _is_old(folder) or not any(folder.glob(f"*/{_JOURNAL}")):
                shutil.rmtree(folder)


def _is_old(folder: Path) -> bool:
    return max(path.stat().st_mtime for path in (folder, *folder.rglob("*"))) < time.time() - KEPT_DAYS * 86400


@atexit.register  # on import, so that it comes after the end of a `Run`
def _remove_own() -> None:
    """Logs stay until the next process sweeps them, since a message may point there and a follower's are only here."""
    if _own is None or _own[2] != os.getpid():
        return
    folder, lock, _ = _own
    if any(folder.glob(f"*/{_JOURNAL}")):
        return
    with contextlib.suppress(OSError):
        if any(folder.rglob("*.log")):
            for path in [path for path in folder.glob("*/**/*") if path.is_file() and path.suffix != ".log"]:
                path.unlink()
        else:
            lock.close()
            shutil.rmtree(folder)
