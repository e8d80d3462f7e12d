"""Linux's /dev/shm: how much of it is free, and clearing what killed processes of ours left there.

Paddle names a batch's file after the worker's process id. An id alone cannot tell whether the file is ours
or its owner dead, since containers may share /dev/shm. So each of our processes holds a lock on a marker
file for as long as it lives, and `sweep` removes only what belongs to markers that nobody holds.
"""

import contextlib
import multiprocessing
import os
import shutil
import sys
from pathlib import Path

if sys.platform == "linux":
    import fcntl

FOLDER = Path("/dev/shm")
_claims: dict[int, int] = {}  # from process id, which a fork changes, to the marker's descriptor


def free_bytes() -> int | None:
    """None where there is no /dev/shm to write to."""
    if sys.platform != "linux" or not os.access(FOLDER, os.W_OK):
        return None
    return shutil.disk_usage(FOLDER).free


def claim() -> None:
    """Mark this process's batches and semaphores, so that `sweep` can remove them once it is gone."""
    pid = os.getpid()
    if sys.platform != "linux" or pid in _claims:
        return
    marker = FOLDER / f"psenet_{pid}"
    with contextlib.suppress(OSError):
        while pid not in _claims:
            descriptor = os.open(marker, os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if os.fstat(descriptor).st_nlink:
                _claims[pid] = descriptor
            else:  # a sweep came between the two calls
                os.close(descriptor)
        multiprocessing.current_process()._config["semprefix"] = f"/psenet_{pid}"  # type: ignore[attr-defined]


def release() -> None:
    """Give up this process's claim, which the next `sweep` then clears."""
    if (descriptor := _claims.pop(os.getpid(), None)) is not None:
        os.close(descriptor)
        multiprocessing.current_process()._config["semprefix"] = "/mp"  # type: ignore[attr-defined]


def sweep() -> None:
    if sys.platform != "linux":
        return
    for marker in FOLDER.glob("psenet_*"):
        pid = marker.name.removeprefix("psenet_")
        # It fails for a process that lives, for another user's file, and in a race with another sweep.
        with contextlib.suppress(OSError), marker.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove_batches(pid)
            for path in (*FOLDER.glob(f"sem.psenet_{pid}-*"), marker):
                path.unlink(missing_ok=True)


def remove_batches(pid: int | str) -> None:
    """Remove the files that Paddle made in a worker which is known to be dead."""
    for path in FOLDER.glob(f"paddle_{pid}_*"):
        with contextlib.suppress(OSError):
            path.unlink()
