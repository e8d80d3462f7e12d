"""Makes the bucket follow a working copy, in an order that leaves a whole run there at every moment.

    a checkpoint's arrays  ->  inputs, best weights  ->  rows  ->  its manifest  ->  the copies on top  ->  pruning

So rows never come before what was saved ahead of them, and a checkpoint never before its rows. The middle part also
goes by itself, so that rows need not wait for a large checkpoint. Each call sends the newest state, and skips any
that came between. A file is read through one handle, so that the run may replace or prune it meanwhile.
"""

import contextlib
import itertools
import json
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO

from psenet.errors import StorageError
from psenet.launcher.runs import best
from psenet.launcher.runs.checkpoint import FILES, MANIFEST, OPTIMIZER, WEIGHTS, Damaged, parse_manifest, read_manifest
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runs.stores import lease
from psenet.launcher.runs.stores.download import Signature, local_files, signature_of
from psenet.launcher.runs.stores.keys import REPLACED, ROWS, Kind, checkpoint_folders, kind_of, of_kind
from psenet.system import files
from psenet.system.bucket import Conflict, Refusal

#: A file that keeps changing is sent whole, but no more often than this allows. So traffic is linear in time.
BYTES_A_SECOND = 2**20
_LEAST_SECONDS = {Kind.METRICS: 0.5, Kind.LOG: 5.0, Kind.EVENTS: 10.0}
_JOURNAL_VERSION = 1
_MIRRORED = (Kind.ARCHIVE, Kind.BEST, Kind.METRICS, Kind.INPUT, Kind.EVENTS, Kind.OTHER)


@dataclass
class Journal:
    """What the bucket has of a working copy. With it, a later process can send the rest."""

    #: Of the lease under which the copy was made.
    token: str
    #: That of the bucket's checkpoints. It is empty if none of them is intact, and None if there are none.
    run_id: str | None
    #: By key, the local file that the object equals or stands for.
    sent: dict[str, Signature]
    #: Each holder's logs get keys of their own.
    log_keys: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def read(path: Path) -> "Journal | None":
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            content = json.loads(path.read_bytes())
            if content.pop("format_version") == _JOURNAL_VERSION:
                content["sent"] = {key: Signature(*signature) for key, signature in content["sent"].items()}
                return Journal(**content)
        return None

    def write(self, path: Path) -> None:
        """Other threads may be adding to it."""
        now = Journal(self.token, self.run_id, self.sent.copy(), self.log_keys.copy())
        partial = path.with_suffix(files.PARTIAL)
        partial.write_text(json.dumps({"format_version": _JOURNAL_VERSION, **asdict(now)}), encoding="utf-8")
        files.rename(partial, path)


class _NotNow(Exception):
    """The working copy is between two states, or has nothing that may go yet."""


class Upload:
    """Each of the three `send` methods may have a thread of its own, and may be called again after a failure."""

    def __init__(self, folder: Path, writer: lease.Writer, journal: Journal, journal_path: Path) -> None:
        #: Once set, nothing waits for its turn.
        self.is_ending = False
        self._folder = RunFolder(folder)
        self._writer = writer
        self._journal = journal
        self._journal_path = journal_path
        self._sent = journal.sent
        self._due_at: dict[str, float] = {}
        self._sending_rows = threading.Lock()
        self._sending_others = threading.Lock()
        for key in [key for key in self._sent if not writer.has(key)]:
            del self._sent[key]

    def send_checkpoint(self) -> None:
        with contextlib.suppress(_NotNow):
            signature = signature_of(self._folder.path / MANIFEST)
            if signature and signature != self._sent.get(MANIFEST) and self._is_due(MANIFEST):
                self._send_newest()
                self._sent[MANIFEST] = signature  # without hard links, it is not the generation's
                self._journal.write(self._journal_path)
            self._send_changed(Kind.ARCHIVE)

    def send_rows(self) -> None:
        with contextlib.suppress(_NotNow):
            self._send_rows(at_once=False)

    def send_others(self) -> None:
        for key in of_kind(local_files(self._folder.path), Kind.LOG):
            if key not in self._journal.log_keys:
                self._journal.log_keys[key] = self._free_key(key)
            if self._is_due(self._journal.log_keys[key]):
                with contextlib.suppress(_NotNow), self._opened(key) as file:
                    self._send(self._journal.log_keys[key], file)
        with contextlib.suppress(_NotNow), self._sending_others:
            self._send_changed(Kind.EVENTS, Kind.OTHER)

    def send_all(self) -> None:
        """For a copy that no longer changes."""
        self.is_ending = True
        self.send_checkpoint()
        self.send_rows()
        self.send_others()
        with contextlib.suppress(_NotNow):
            self._delete_removed()

    def _send_newest(self) -> None:
        with self._newest() as (place, run_id, opened):
            if self._journal.run_id not in (None, run_id):
                self._move_aside()
            if signature_of(opened[MANIFEST].fileno()) != self._sent.get(place + MANIFEST):
                self._writer.delete([place + MANIFEST])  # a step may be saved twice
            for name in (WEIGHTS, OPTIMIZER):
                self._send(place + name, opened[name])
            self._send_rows(at_once=True)
            self._delete_removed()
            self._send(place + MANIFEST, opened[MANIFEST])
            self._journal.run_id = run_id
            self._journal.write(self._journal_path)
            for name in FILES:
                self._send(name, opened[name])
        self._prune(place)
        rows = signature_of(self._folder.metrics)  # each checkpoint takes them along
        self._due_at[MANIFEST] = time.monotonic() + (rows.size if rows else 0) / BYTES_A_SECOND

    @contextlib.contextmanager
    def _newest(self) -> Iterator[tuple[str, str, dict[str, IO[bytes]]]]:
        """The generation that the files on top stand for: its place, its run's id, and its files."""
        top = self._folder.path
        self._require_no_moving()
        if not (self.is_ending or self._folder.metrics.exists()):  # a branch gets its rows last
            raise _NotNow
        try:
            manifest = parse_manifest(read_manifest(top), top / MANIFEST)
        except Damaged:
            raise _NotNow from None
        place = f"generations/step-{manifest.step:09d}/"
        with contextlib.ExitStack() as stack:
            opened = {name: stack.enter_context(self._opened(place + name)) for name in reversed(FILES)}
            if signature_of(opened[MANIFEST].fileno()) != signature_of(top / place / MANIFEST):
                raise _NotNow
            yield place, manifest.lineage[-1], opened

    def _send_rows(self, at_once: bool) -> None:
        """The rows are copied first, so that all which was saved before the last of them is there to be seen."""
        self._require_same_run()
        with self._sending_rows, tempfile.TemporaryFile(dir=self._journal_path.parent) as rows:
            signature = signature_of(self._folder.metrics)
            are_new = signature != self._sent.get(ROWS) and (at_once or self._is_due(ROWS))
            if signature and are_new:
                with self._opened(ROWS) as file:
                    shutil.copyfileobj(file, rows)
                self._require_same_run()
            self._send_changed(Kind.INPUT)
            if at_once or self._journal.run_id is not None:
                self._send_best()
            elif (self._folder.path / best.WEIGHTS).exists():
                raise _NotNow  # they wait for the first checkpoint, without which they could not be opened
            if signature and are_new:
                self._writer.upload(ROWS, rows, _size_of_whole_rows(rows))
                self._note(ROWS, signature)

    def _send_best(self) -> None:
        """As `best` does it in a folder, where one of two records always belongs to the weights."""
        signature = signature_of(self._folder.path / best.WEIGHTS)
        if signature == self._sent.get(best.WEIGHTS) and not self._writer.has(best.NEXT_RECORD):
            return
        with best.open_best(self._folder.path) as (record, file):
            self._require_same_run()
            if file is None:
                return
            if record:
                self._writer.put(best.NEXT_RECORD, record.to_json().encode())
            self._send(best.WEIGHTS, file)
            if record:
                self._writer.put(best.RECORD, record.to_json().encode())
                self._sent[best.RECORD] = signature_of(self._folder.path / best.RECORD) or Signature(0, 0, 0)
            self._writer.delete([best.NEXT_RECORD])

    def _send_changed(self, *kinds: Kind) -> None:
        local = local_files(self._folder.path)
        for key in of_kind((key for key in local if local[key] != self._sent.get(key)), *kinds):
            if Kind.INPUT in kinds or self._is_due(key):
                with self._opened(key) as file:
                    self._require_same_run()
                    self._send(key, file)

    def _send(self, key: str, file: IO[bytes]) -> None:
        """A large file that the bucket has under another key is copied there."""
        signature = signature_of(file.fileno())
        assert signature
        if signature == self._sent.get(key) and self._writer.has(key):
            return
        size = signature.size
        twins = [other for other, sent in self._sent.copy().items() if sent == signature and self._writer.has(other)]
        self._sent.pop(key, None)  # a write that fails may yet have arrived
        if not (size > lease.PART_BYTES and twins and self._try_copy(twins[0], key)):
            self._writer.upload(key, file, size)
        self._note(key, signature)

    def _try_copy(self, source: str, target: str) -> bool:
        """S3 copies at most 5 GB, and may take too long over less."""
        try:
            self._writer.copy(source, target)
        except (Conflict, StorageError):
            return False
        return True

    def _delete_removed(self) -> None:
        local = local_files(self._folder.path)
        self._require_same_run()
        self._delete(of_kind(self._sent.copy().keys() - local.keys(), *_MIRRORED))

    def _prune(self, newest: str) -> None:
        """One more stays to fall back on: that which the working copy keeps, or the last one before it."""
        earlier = [place for place in checkpoint_folders(self._writer.keys()) if "" < place < newest]
        oldest_local = min((f"generations/{path.name}/" for path in self._folder.steps()), default=newest)
        fallback = max((place for place in earlier if place <= oldest_local), default=min(earlier, default=newest))
        kept = {place + name for place in ("", fallback, newest) for name in FILES}
        self._delete(
            [key for key in of_kind(self._writer.keys(), Kind.CHECKPOINT, Kind.OVERWRITTEN) if key not in kept]
        )

    def _move_aside(self) -> None:
        """The run that is overwritten. Until the new one's first manifest, a resume puts it back."""
        with self._sending_rows, self._sending_others:
            local = local_files(self._folder.path)
            changed = (key for key, signature in self._sent.copy().items() if local.get(key) != signature)
            old = [*of_kind(changed, *_MIRRORED), *of_kind(self._writer.keys(), Kind.CHECKPOINT)]
            places = checkpoint_folders(old)
            if places:
                self._delete(of_kind(self._writer.keys(), Kind.OVERWRITTEN))
                for key in old:
                    with contextlib.suppress(Conflict, Refusal):  # too large to copy is no reason never to save
                        self._writer.copy(key, REPLACED + key)
                self._delete([place + MANIFEST for place in places])
            self._delete(old)
            self._journal.run_id = None

    def _delete(self, doomed: list[str]) -> None:
        """The JSON files go first, so that none is left to vouch for what is gone."""
        self._writer.delete(key for key in doomed if key.endswith(".json"))
        self._writer.delete(doomed)
        for key in doomed:
            self._sent.pop(key, None)

    def _require_no_moving(self) -> None:
        if not self._journal_path.exists():
            raise StorageError(f"{self._folder.path} was deleted while the run was working in it, so it has stopped.")
        replaced = self._folder.replaced.path
        moving = replaced.with_suffix(files.PARTIAL)
        if moving.exists() or replaced.exists() or moving.exists():  # either may become the other meanwhile
            raise _NotNow

    def _require_same_run(self) -> None:
        """A run that is being overwritten stays as it is in the bucket, until the new one has a checkpoint."""
        self._require_no_moving()
        if self._journal.run_id not in (None, self._folder.run_id()):
            raise _NotNow

    @contextlib.contextmanager
    def _opened(self, key: str) -> Iterator[IO[bytes]]:
        try:
            file = (self._folder.path / key).open("rb")
        except FileNotFoundError:
            raise _NotNow from None
        with file:
            yield file

    def _is_due(self, key: str) -> bool:
        return self.is_ending or time.monotonic() >= self._due_at.get(key, 0)

    def _note(self, key: str, signature: Signature) -> None:
        self._sent[key] = signature
        pause = max(_LEAST_SECONDS.get(kind_of(key), 0), signature.size / BYTES_A_SECOND)
        self._due_at[key] = time.monotonic() + pause

    def _free_key(self, key: str) -> str:
        """`logs/rank0.log`, else `logs/rank0.2.log`, and so on."""
        path = PurePosixPath(key)
        later = (str(path.with_suffix(f".{number}{path.suffix}")) for number in itertools.count(2))
        return next(name for name in itertools.chain([key], later) if not self._writer.has(name))


def _size_of_whole_rows(rows: IO[bytes]) -> int:
    """The last one may be half written."""
    start = rows.seek(max(0, rows.tell() - 2**16))
    return start + rows.read().rfind(b"\n") + 1
