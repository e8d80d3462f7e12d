"""One run to an address, and the writes that are made under that right.

The holder names itself in the object `.lease` by a conditional write, and renews that as a heartbeat. Every other
write first asks whether the right still stands. One that fits a single request is also conditional on the object's
last known etag, so a holder that was frozen after it had asked cannot replace what its successor has written.
"""

import contextlib
import json
import logging
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, fields, replace
from typing import IO

import psutil

from psenet.errors import CheckpointError, StorageError
from psenet.launcher.runs.stores.keys import LEASE
from psenet.system import locks
from psenet.system.bucket import Bucket, Conflict, Entry, Unsupported

_log = logging.getLogger(__name__)

_LEASE_VERSION = 1
#: A larger file goes in parts of this size, of which S3 takes up to 10,000.
PART_BYTES = 8 * 2**20
_MOST_PARTS = 9000
_DELETED_AT_ONCE = 100

#: The tokens that this process holds.
_held: set[str] = set()


@dataclass(frozen=True, kw_only=True)
class Holder:
    token: str
    #: One more than the holder's before it.
    number: int = 1
    #: Those of its mandate, if it has one.
    job: str | None
    term: int
    #: By which a copy of a run is told from it.
    address: str
    host: str
    pid: int
    started: float
    introduction: str
    beats: int = 0
    has_left: bool = False

    def is_alive(self) -> bool | None:
        """None if only its heartbeat can tell."""
        if self.has_left:
            return False
        if self.host != locks.this_host():
            return None
        return self.token in _held if self.pid == os.getpid() else locks.is_running(self.pid, self.started)


def read_holder(bucket: Bucket) -> tuple[Holder | None, Entry | None]:
    found = bucket.read(LEASE)
    if found is None:
        return None, None
    with contextlib.suppress(ValueError, TypeError, KeyError):
        content = json.loads(found[0])
        if content["format_version"] > _LEASE_VERSION:
            raise CheckpointError(f"{bucket.address}/{LEASE}: a newer release wrote it. Upgrade psenet.")
        holder = Holder(**{each.name: content[each.name] for each in fields(Holder)})
        if holder.address == str(bucket.address):
            return holder, found[1]
    return None, found[1]


class Lease:
    def __init__(self, bucket: Bucket, mandate: locks.Mandate | None) -> None:
        self.bucket = bucket
        self.holder = Holder(
            token=uuid.uuid4().hex,
            job=mandate.job if mandate else None,
            term=mandate.term if mandate else 0,
            address=str(bucket.address),
            host=locks.this_host(),
            pid=os.getpid(),
            started=locks.start_time(psutil.Process()),
            introduction=f"process {os.getpid()} on {socket.gethostname()}, since {time.strftime('%F %T')}",
        )
        self.predecessor: Holder | None = None
        self._mandate = mandate
        self._has_conditions = True
        self._renewing = threading.RLock()
        self._renewed_at = 0.0
        self._loss: StorageError | None = None

    def take(self) -> None:
        """It may be called again after a failure."""
        _held.add(self.holder.token)
        while True:
            other, entry = read_holder(self.bucket)
            if not (other and other.token == self.holder.token):
                if other and entry and not self._may_replace(other, entry):
                    continue
                self.predecessor = other
                self.holder = replace(self.holder, number=other.number + 1 if other else 1)
            try:
                self._write(entry)
                break
            except Conflict:
                continue
            except Unsupported:
                if not self._has_conditions:
                    raise
                self._has_conditions = False
        self._has_conditions = self._has_conditions and self._are_conditions_heeded()
        if not (self._has_conditions or self._mandate):
            self.bucket.delete([LEASE])
            raise CheckpointError(
                f"{self.bucket.address}: this store has no conditional writes, so nothing would keep two runs from "
                "sharing that address. Use another store, or have etcd choose the writer with --master etcd://HOST/JOB."
            )

    def renew(self) -> None:
        with self._renewing:
            while True:
                other, entry = read_holder(self.bucket)  # some stores let a condition pass on an object that is gone
                if not (other and other.token == self.holder.token):
                    fate = f"was taken over by {other.introduction}" if other else f"has lost its {LEASE}"
                    self._loss = StorageError(f"{self.bucket.address} {fate}. This run has stopped.")
                    raise self._loss
                with contextlib.suppress(Conflict):
                    return self._write(entry)

    def release(self) -> None:
        self.holder = replace(self.holder, has_left=True)
        with contextlib.suppress(StorageError):  # then the next holder finds out by itself
            self.renew()

    def abandon(self) -> None:
        """Nothing is written from here on."""
        _held.discard(self.holder.token)
        self._loss = self._loss or StorageError(f"{self.bucket.address} is no longer this run's.")

    def check_mandate(self) -> None:
        if self._mandate:
            self._mandate.check()
        if self._loss:
            raise self._loss

    def check(self) -> None:
        """Comes before each write. After a long silence, another may have taken the lease."""
        if time.time() > self._renewed_at + locks.LEASE_SECONDS / 2:  # the monotonic clock stops in a suspended host
            self.renew()
        self.check_mandate()

    def check_without_asking(self) -> None:
        """For a function that the client calls, and that therefore cannot use the client."""
        self.check_mandate()
        if time.time() > self._renewed_at + locks.LEASE_SECONDS:
            cause = TimeoutError(f"{self.bucket.address}: its lease has not been renewed in time")
            raise StorageError(f"{cause}. Check the network and the server.") from cause

    @property
    def metadata(self) -> dict[str, str]:
        return {"psenet-holder": str(self.holder.number), "psenet-term": str(self.holder.term)}

    def swap(self, key: str, content: bytes, etag: str | None) -> str:
        if self._has_conditions:
            return self.bucket.swap(key, content, self.metadata, etag)
        return self.bucket.put(key, content, self.metadata)

    def _write(self, entry: Entry | None) -> None:
        self.check_mandate()
        began = time.time()
        self.holder = replace(self.holder, beats=self.holder.beats + 1)
        self.swap(LEASE, self._content(), entry.etag if entry else None)
        self._renewed_at = began

    def _content(self) -> bytes:
        return json.dumps({"format_version": _LEASE_VERSION, **asdict(self.holder)}, indent=1).encode()

    def _are_conditions_heeded(self) -> bool:
        """Both of these writes must fail."""
        for etag in (None, f'"{"0" * 32}"'):
            self.check_mandate()
            try:
                self.swap(LEASE, self._content(), etag)
            except Conflict:
                continue
            except Unsupported:
                pass
            return False
        return True

    def _may_replace(self, other: Holder, entry: Entry) -> bool:
        """False if it has changed meanwhile. Raises if the holder lives."""
        ours = self.holder
        if ours.job is not None and ours.job == other.job and ours.term > other.term:
            return True
        is_alive = other.is_alive()
        if is_alive is None and self._shows_life(other, entry):
            now, _ = read_holder(self.bucket)
            if not now or now.has_left:
                return False
            is_alive = True
        if is_alive:
            raise CheckpointError(
                f"{self.bucket.address} is in use by {other.introduction}. "
                "Stop that run, or choose another address with --checkpoint."
            )
        return True

    def _shows_life(self, other: Holder, entry: Entry) -> bool:
        """Hosts' clocks differ, so only a change counts, and not the lease's age."""
        _log.warning(
            f"{self.bucket.address} was last used by {other.introduction}. "
            f"Waiting up to {locks.LEASE_SECONDS:g} s to see if that run is alive."
        )
        deadline = time.monotonic() + locks.LEASE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.25)
            now = self.bucket.entry(LEASE)
            if now is None or now.etag != entry.etag:
                return True
        return False


class Writer:
    """Changes objects under a lease. Threads may share one, as long as each keeps to its own keys."""

    def __init__(self, lease: Lease, entries: dict[str, Entry]) -> None:
        self._lease = lease
        self._bucket = lease.bucket
        self._etags: dict[str, str | None] = {key: entry.etag for key, entry in entries.items()}

    def keys(self) -> list[str]:
        """All that the bucket has."""
        return list(self._etags)

    def has(self, key: str) -> bool:
        return key in self._etags

    def put(self, key: str, content: bytes) -> None:
        while True:
            self._lease.check()
            try:
                self._etags[key] = self._lease.swap(key, content, self._etags.get(key))
                return
            except Conflict:  # a reader's file, a write whose answer was lost, or a successor
                self._etags[key] = self._etag_of(key)
                self._lease.renew()

    def upload(self, key: str, file: IO[bytes], size: int) -> None:
        """The file's first `size` bytes."""
        file.seek(0)
        if size <= PART_BYTES:
            return self.put(key, file.read(size))
        part_bytes = max(PART_BYTES, size // _MOST_PARTS)
        failures: list[StorageError | OSError] = []

        def parts() -> Iterator[bytes]:
            try:
                for start in range(0, size, part_bytes):
                    yield file.read(min(part_bytes, size - start))
                    self._lease.check_without_asking()
            except (StorageError, OSError) as error:
                failures.append(error)
                raise

        self._lease.check()
        try:
            self._etags[key] = self._bucket.put_parts(key, parts(), part_bytes, self._lease.metadata)
        except StorageError:
            if not failures:
                raise
        if failures:  # as it was before it went through the client
            raise failures[0]
        return None

    def copy(self, source: str, target: str) -> None:
        """Raises `Conflict` if the source is gone."""
        self._lease.renew()  # a copy cannot be made conditional
        self._lease.check_mandate()
        self._bucket.copy(source, target)
        self._etags[target] = self._etag_of(target)

    def delete(self, keys: Iterable[str]) -> None:
        present = [key for key in keys if key in self._etags]
        for start in range(0, len(present), _DELETED_AT_ONCE):
            batch = present[start : start + _DELETED_AT_ONCE]
            self._lease.renew()  # nor can a deletion
            self._lease.check_mandate()
            self._bucket.delete(batch)
            for key in batch:
                del self._etags[key]

    def _etag_of(self, key: str) -> str | None:
        entry = self._bucket.entry(key)
        return entry.etag if entry else None
