"""One run to a folder, on any file system.

The operating system's lock refuses a second run at once, but many cluster mounts have none, or keep it to one host.
So a run also holds a lease: it names itself in `.lock-holder`, and touches that file as a heartbeat. Before each
write it checks that the file still names it. That stops a run whose folder was moved or deleted, and one that
was suspended until another took over.

Where a job elects its leader, each one has a `Mandate`, and takes the folder over from the one before at once.
"""

import contextlib
import json
import logging
import os
import shlex
import socket
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Protocol

import psutil

from psenet.errors import CheckpointError, PSENetError, StorageError
from psenet.system import files
from psenet.system.addresses import without_credentials
from psenet.system.flock import try_lock

_log = logging.getLogger(__name__)

LOCK, HOLDER = ".lock", ".lock-holder"
#: How long a run on another host must be silent to count as dead.
LEASE_SECONDS = 30.0
BEATS_PER_LEASE = 15
_CACHED_SECONDS = 1


class Mandate(Protocol):
    """An elected leader's right to write its job's run."""

    @property
    def job(self) -> str:
        """The same for all leaders of one job."""

    @property
    def term(self) -> int:
        """Higher for each later leader."""

    def check(self) -> None:
        """A guard for `files`. Its error may pass while the mandate is in doubt, and is final once another leads."""


@dataclass(frozen=True)
class _Holder:
    token: str
    #: Where `pid` has its meaning.
    host: str
    pid: int
    started: float
    #: Whether it has the operating system's lock.
    has_lock: bool
    #: The folder's, by which a copy is told from it.
    inode: int
    introduction: str
    #: Those of its mandate, if it has one.
    job: str | None = None
    term: int = 0

    @staticmethod
    def of_this_process(folder: Path, has_lock: bool, mandate: Mandate | None) -> "_Holder":
        command = without_credentials(shlex.join(sys.argv)).encode(errors="backslashreplace").decode()
        text = f"process {os.getpid()} on {socket.gethostname()}, since {time.strftime('%F %T')} ({command})"
        started = start_time(psutil.Process())
        holder = _Holder(uuid.uuid4().hex, this_host(), os.getpid(), started, has_lock, folder.stat().st_ino, text)
        return replace(holder, job=mandate.job, term=mandate.term) if mandate else holder

    @staticmethod
    def read(folder: Path) -> "_Holder | None":
        try:
            return _Holder(**json.loads((folder / HOLDER).read_bytes()))
        except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
            return None

    def succeeds(self, other: "_Holder") -> bool:
        return self.job is not None and self.job == other.job and self.term > other.term

    def is_alive(self) -> bool:
        return is_running(self.pid, self.started)


@dataclass(frozen=True)
class _Lease:
    """A guard for `files`. It can be pickled, so ranks write under their parent's lease."""

    folder: Path
    token: str

    def holds(self) -> bool:
        holder = _Holder.read(self.folder)
        return holder is not None and holder.token == self.token

    def __call__(self) -> None:
        if not self.holds():
            raise StorageError(f"{self.folder} is no longer this run's folder, so the run has stopped.") from None


@contextlib.contextmanager
def locked(folder: Path, mandate: Mandate | None = None) -> Iterator[None]:
    """A folder that is made for the lock, and gets nothing else, goes away with it."""
    folder = Path(os.path.abspath(folder))
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    with contextlib.ExitStack() as stack:
        if mandate:
            stack.enter_context(files.guarded(folder, mandate.check))
        try:
            with files.writing_to(folder):
                while True:
                    folder.mkdir(parents=True, exist_ok=True)
                    lock = stack.enter_context((folder / LOCK).open("ab"))
                    # A leader that is cut off would keep the system's lock from its successor.
                    has_locks = not mandate and _lock(lock.fileno(), folder)
                    if (folder / LOCK).exists():  # else the run that we waited for has taken its empty folder away
                        break
                lease = _take_lease(folder, has_locks, mandate)
                handle = None
                if sys.platform != "win32":  # which lets nobody move or delete a folder with an open file in it
                    stack.callback(os.close, handle := os.open(folder, os.O_RDONLY))
        except StorageError as error:
            raise CheckpointError(str(error)) from error
        try:
            with _heartbeat(lease, handle), files.guarded(folder, lease):
                yield
        except (PSENetError, OSError):
            if loss := _loss(lease, handle):  # whatever failed, this is why
                raise StorageError(loss) from None
            raise
        finally:
            with contextlib.suppress(OSError):
                if lease.holds():
                    (folder / HOLDER).unlink()
                    lock.close()
                    if made and os.listdir(folder) == [LOCK]:
                        (folder / LOCK).unlink()
                        for path in made:
                            path.rmdir()
                elif handle is not None:
                    with open(os.open(HOLDER, os.O_RDONLY, dir_fd=handle), "rb") as moved:
                        if lease.token.encode() in moved.read():
                            os.unlink(HOLDER, dir_fd=handle)


def is_in_use(folder: Path) -> bool:
    """Whether a live run holds the folder. One on another host is told by its heartbeat, and so by the clocks."""
    holder = _Holder.read(folder)
    if holder is None or holder.inode != folder.stat().st_ino:
        return False
    if holder.host == this_host():
        return holder.is_alive()
    return time.time() < (folder / HOLDER).stat().st_mtime + LEASE_SECONDS


def is_running(pid: int, started: float) -> bool:
    """`started` tells the process from a later one with its id."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE and abs(start_time(process) - started) < 2
    except psutil.NoSuchProcess:
        return False


def is_held_for(folder: Path, job: str) -> bool:
    """Whether a leader of that job has taken the folder. A network file system may need a moment to show that."""
    deadline = time.monotonic() + _CACHED_SECONDS
    while not ((holder := _Holder.read(folder)) and holder.job == job):
        if time.monotonic() > deadline:
            return False
        with contextlib.suppress(OSError):
            os.listdir(folder.parent)  # which makes NFS ask the server
            os.listdir(folder)
        time.sleep(0.1)
    return True


def _lock(descriptor: int, folder: Path) -> bool:
    """False where there are no locks. `filelock` would there fall back to a file that outlasts a killed run."""
    for _ in range(20):  # a run that was just killed needs a moment to let go
        try:
            return try_lock(descriptor)
        except (BlockingIOError, PermissionError):
            time.sleep(0.05)
    raise _in_use(folder)


def _take_lease(folder: Path, has_lock: bool, mandate: Mandate | None) -> _Lease:
    ours = _Holder.of_this_process(folder, has_lock, mandate)
    other = _Holder.read(folder)
    if other and ours.succeeds(other):
        files.save_text(folder / HOLDER, json.dumps(asdict(ours)), contested=True)
        return _Lease(folder, ours.token)
    if other and other.host != ours.host:
        _outwait(folder, other)
    elif other and not (has_lock and other.has_lock) and other.inode == ours.inode and other.is_alive():
        raise _in_use(folder)
    files.save_text(folder / HOLDER, json.dumps(asdict(ours)), contested=True)
    if not has_lock or (other and other.host != ours.host):
        time.sleep(0.5)  # of two that start together, the last to write wins
    if not (lease := _Lease(folder, ours.token)).holds():
        raise _in_use(folder)
    return lease


def _outwait(folder: Path, other: _Holder) -> None:
    """Hosts' clocks differ, so only a change of the file's time counts, and not its age."""

    def beat() -> int:
        with (folder / HOLDER).open("rb") as file:  # opening it makes NFS ask the server
            return os.fstat(file.fileno()).st_mtime_ns

    _log.warning(
        f"{folder} was last used by {other.introduction}. "
        f"Waiting up to {LEASE_SECONDS:g} s to see if that run is alive."
    )
    with contextlib.suppress(FileNotFoundError):  # it has ended meanwhile
        first, deadline = beat(), time.monotonic() + LEASE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.1)
            if beat() != first:
                raise _in_use(folder)


@contextlib.contextmanager
def _heartbeat(lease: _Lease, handle: int | None) -> Iterator[None]:
    def beat() -> None:
        while not ended.wait(LEASE_SECONDS / BEATS_PER_LEASE):
            with contextlib.suppress(OSError):
                os.utime(lease.folder / HOLDER if handle is None else HOLDER, dir_fd=handle)

    ended = threading.Event()
    threading.Thread(target=beat, name="heartbeat", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _loss(lease: _Lease, handle: int | None) -> str | None:
    """What has become of the folder, unless it is still ours or cannot be read."""
    folder = lease.folder
    with contextlib.suppress(OSError):
        if lease.holds():
            return None
        ours = None if handle is None else os.fstat(handle)
        if ours and not ours.st_nlink:
            return f"{folder} was deleted while the run was training, and its checkpoints with it. The run has stopped."
        if ours and not (folder.exists() and os.path.samestat(ours, folder.stat())):
            link = Path(f"/proc/self/fd/{handle}")
            place = shlex.quote(os.readlink(link)) if link.is_symlink() else "NEW_FOLDER"
            return (
                f"{folder} was moved or renamed while the run was training, so the run has stopped. "
                f"To go on from its last checkpoint, run: psenet train --resume {place}"
            )
        if other := _Holder.read(folder):
            return f"{folder} was taken over by {other.introduction}, while this run was silent. This run has stopped."
        return (
            f"{folder / HOLDER} was deleted, by hand or by a run that took the folder over while this one was silent. "
            "This run has stopped. To go on, use --resume."
        )
    return None


def _in_use(folder: Path) -> CheckpointError:
    who = holder.introduction if (holder := _Holder.read(folder)) else "another process"
    return CheckpointError(f"{folder} is in use by {who}. Stop that run, or choose another folder with --checkpoint.")


def start_time(process: psutil.Process) -> float:
    """On Linux it counts from the boot, since the time of day shifts whenever the clock is set."""
    return float(process.create_time() - (psutil.boot_time() if sys.platform == "linux" else 0))


def this_host() -> str:
    """Containers may share a host name, and yet not see each other's processes."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {os.readlink(namespace) if namespace.is_symlink() else ''}"
