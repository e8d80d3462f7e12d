"""One run to a folder. The operating system holds the lock, so it ends with its process."""

import contextlib
import os
import shlex
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from psenet.errors import CheckpointError, StorageError
from psenet.system import files


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """A folder that is made for the lock, and gets nothing else, goes away with it."""
    folder = folder.absolute()
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    # Windows lets nobody else read a locked file, so the holder's name has a file of its own.
    lock, holder = filelock.FileLock(folder / ".lock"), folder / ".lock-holder"
    try:
        with files.writing_to(folder):
            folder.mkdir(parents=True, exist_ok=True)
            _acquire(lock, holder)
            files.save_text(holder, _introduction())
    except StorageError as error:
        lock.release()
        raise CheckpointError(str(error)) from error
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            holder.unlink()
        lock.release()
        with contextlib.suppress(OSError):
            if made and set(os.listdir(folder)) <= {".lock"}:
                (folder / ".lock").unlink(missing_ok=True)
                for path in made:
                    path.rmdir()


def _acquire(lock: filelock.BaseFileLock, holder: Path) -> None:
    try:
        lock.acquire(timeout=1)  # a run that was just killed needs a moment to let go
    except filelock.Timeout:
        who = "another process"
        with contextlib.suppress(OSError):
            who = holder.read_text(encoding="utf-8", errors="replace")
        raise CheckpointError(
            f"{holder.parent} is in use by {who}. Stop that run, or choose another folder with --checkpoint."
        ) from None
    except NotImplementedError:
        pass  # some cluster file systems are mounted without locks, and training must still work there


def _introduction() -> str:
    command = shlex.join(sys.argv).encode(errors="backslashreplace").decode()
    return f"process {os.getpid()} on {socket.gethostname()}, since {time.strftime('%F %T')} ({command})"
