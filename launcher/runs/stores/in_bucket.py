"""A run in a bucket, with the layout that it has in a folder. Its holder works in a local copy."""

import contextlib
import functools
import logging
import re
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from psenet.errors import CheckpointError, StorageError
from psenet.launcher.runs import best, saver
from psenet.launcher.runs.checkpoint import MANIFEST, Damaged, Manifest, parse_manifest, read_manifest
from psenet.launcher.runs.inputs import INPUTS
from psenet.launcher.runs.stores.download import Download, local_files
from psenet.launcher.runs.stores.keys import Kind, checkpoint_folders, kind_of, of_kind
from psenet.launcher.runs.stores.lease import Lease, Writer, read_holder
from psenet.launcher.runs.stores.store import Need, naming_addresses
from psenet.launcher.runs.stores.upload import Journal, Upload
from psenet.launcher.runs.stores.uploader import Uploader
from psenet.system import copies, files, locks
from psenet.system.addresses import Address
from psenet.system.bucket import Bucket, Conflict, Refusal

_log = logging.getLogger(__name__)

T = TypeVar("T")

_SUMMARY = r"(inputs|status|review|thresholds|start_model|export|paddleocr|best|\.next-best)\.json"
_NEEDED = {
    Need.HISTORY: r"metrics\.jsonl|report\.html",
    Need.MODEL: r"best\.pdparams|generations/start\.pdparams|records/[^/]+|(model|inference)\.\w+",
}

#: The addresses that this process trains at, and that it or its job has once reached.
_reached: set[Address] = set()
#: The etags of the files in each copy that was made for reading.
_etags: defaultdict[Path, dict[str, str]] = defaultdict(dict)
_fetching = threading.RLock()


class BucketStore:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.location = str(address)

    @property
    def path(self) -> Path:
        return copies.copy_of(self.address, "work")

    @contextlib.contextmanager
    def held(self, mandate: locks.Mandate | None) -> Iterator[None]:
        lease = Lease(self._bucket, mandate)
        with contextlib.ExitStack() as stack:
            stack.callback(lease.abandon)
            self._patiently(lease.take, lease.check_mandate)
            uploader = stack.enter_context(contextlib.closing(Uploader(self.path, lease)))
            self._patiently(lambda: self._send_left_work(lease), lease.check_mandate)
            uploader.follow(self._patiently(lambda: self._make_working_copy(lease), lease.check_mandate))
            try:
                with files.guarded(self.path, uploader.raise_error), naming_addresses():
                    yield
            except KeyboardInterrupt:
                raise
            except BaseException as failure:
                self._finish(uploader, failure)
                raise
            self._finish(uploader, None)

    def reach(self, is_known: bool) -> None:
        if is_known:
            _reached.add(self.address)
        self._patiently(lambda: read_holder(self._bucket))
        _reached.add(self.address)

    def fetch(self, need: Need) -> Path:
        with _fetching, naming_addresses():
            if Need.MODEL in need and self.location.endswith(".pdparams"):
                return BucketStore(self.address.parent)._fetch_weights(self.address.parts[-1])
            return self._patiently(lambda: self._fetch(need))

    def send(self, path: Path) -> None:
        self._patiently(lambda: self._bucket.put(path.name, path.read_bytes(), {}))

    def is_in_use(self) -> bool:
        """One on another host is told by its heartbeat, and so by the clocks."""
        holder, entry = self._patiently(lambda: read_holder(self._bucket))
        if not (holder and entry):
            return False
        is_alive = holder.is_alive()
        return time.time() < entry.modified + locks.LEASE_SECONDS if is_alive is None else is_alive

    def is_held_for(self, job: str) -> bool:
        holder, _ = self._patiently(lambda: read_holder(self._bucket))
        return holder is not None and holder.job == job

    def newest_manifest(self) -> Manifest | None:
        """Neither this nor `best` downloads any weights to check them."""
        folder = self.fetch(Need.SUMMARY)
        with contextlib.suppress(Damaged):
            return parse_manifest(read_manifest(folder), folder / MANIFEST)
        return None

    def best(self) -> best.Best | None:
        return best.read_record(self.fetch(Need.SUMMARY) / best.RECORD)

    @functools.cached_property
    def _bucket(self) -> Bucket:
        return Bucket(self.address)

    def _patiently(self, call: Callable[[], T], check: Callable[[], None] = lambda: None) -> T:
        """A store that was never reached is more likely mistyped than down."""
        is_known = self.address in _reached
        outage = files.Outage("Reaching the store")
        while True:
            try:
                with files.writing_to(copies.own_folder()):
                    check()
                    result = call()
            except Conflict:  # a live run has moved on
                time.sleep(0.05)
            except Refusal as error:
                raise CheckpointError(str(error)) from None
            except StorageError as error:
                if not files.may_pass(error):
                    raise
                try:
                    time.sleep(outage.failed(error, saver.OUTAGE_SECONDS if is_known else files.WAIT_SECONDS / 2))
                except StorageError:
                    raise StorageError(str(error)) from None
            else:
                outage.passed()
                return result

    def _fetch(self, need: Need, also: str | None = None) -> Path:
        """Each need has a copy of its own, so that one reader never takes away another's files."""
        folder = copies.copy_of(self.address, f"read{need.value}")
        entries = self._bucket.entries()
        wanted = re.compile("|".join([_SUMMARY, *(pattern for part, pattern in _NEEDED.items() if part in need)]))
        keys = [key for key in entries if wanted.fullmatch(key) or key == also]
        if not checkpoint_folders(entries):
            keys += [key for key in of_kind(entries, Kind.OVERWRITTEN) if Need.MODEL in need or key.endswith(".json")]
        download = Download(self._bucket, entries, folder, _etags[folder])
        download.run(keys, with_weights=Need.MODEL in need)
        download.remove_others()
        if entries:
            folder.mkdir(parents=True, exist_ok=True)
        else:
            shutil.rmtree(folder, ignore_errors=True)
        return folder

    def _fetch_weights(self, name: str) -> Path:
        """A run's weights come with its checkpoint, which has their config."""

        def fetch() -> Path:
            if name.startswith(("best", "checkpoint")) and self._bucket.entry(MANIFEST):
                return self._fetch(Need.MODEL, also=name) / name
            folder = copies.copy_of(self.address, "file")
            entry = self._bucket.entry(name)
            if entry:
                Download(self._bucket, {name: entry}, folder, _etags[folder]).get([name])
            else:
                self._bucket.read(name)  # only this tells a missing file from a missing bucket
                files.remove(folder / name)
            return folder / name

        return self._patiently(fetch)

    def _send_left_work(self, lease: Lease) -> None:
        """Uploads what the last holder saved on this machine and could not send. Any older copy is stale."""
        for copy in self._earlier_copies():
            path = copies.journal_of(copy, self.address)
            journal = Journal.read(path)
            if journal and journal.token in (lease.holder.token, lease.predecessor and lease.predecessor.token):
                journal.token = lease.holder.token  # for the next holder, if this one fails too
                journal.write(path)
                _log.info(f"Uploading what the last command saved on this machine, and did not get to {self.location}.")
                Upload(copy, Writer(lease, self._bucket.entries()), journal, path).send_all()
            path.unlink(missing_ok=True)
            if copy != self.path:
                shutil.rmtree(path.parent, ignore_errors=True)

    def _earlier_copies(self) -> Iterator[Path]:
        yield self.path
        yield from copies.left_behind(self.address, "work")

    def _make_working_copy(self, lease: Lease) -> Upload:
        """Of the files that were there, only this node's logs and its records as a follower stay."""
        folder = self.path
        folder.mkdir(parents=True, exist_ok=True)
        entries = self._bucket.entries()
        has_checkpoint = bool(checkpoint_folders(entries))
        kinds = [Kind.BEST, Kind.METRICS, Kind.INPUT]
        if not has_checkpoint:
            kinds.append(Kind.OVERWRITTEN)
        if INPUTS in entries:  # else the other objects are the user's own, and may be many
            kinds.append(Kind.OTHER)
        keys = [key for key in entries if kind_of(key) in kinds or key == "status.json"]
        unborn = []
        if not has_checkpoint and of_kind(entries, Kind.CHECKPOINT):
            unborn = of_kind(entries, Kind.BEST)  # they came with a first checkpoint that never got its manifest
        download = Download(self._bucket, entries, folder, {})
        fetched = download.run([key for key in keys if key not in unborn], with_weights=True)
        download.remove_others(spared=(Kind.LOG, Kind.FOLLOWERS))
        _make_stand_ins(folder, of_kind(entries, Kind.ARCHIVE, Kind.EVENTS), download)

        writer = Writer(lease, entries)
        writer.delete(unborn)
        sent = {key: signature for key, signature in local_files(folder).items() if kind_of(key) != Kind.LOG}
        if not fetched.is_published:
            sent = {key: signature for key, signature in sent.items() if kind_of(key) != Kind.CHECKPOINT or "/" in key}
        journal = Journal(lease.holder.token, (fetched.run_id or "") if has_checkpoint else None, sent)
        path = copies.journal_of(folder, self.address)
        journal.write(path)
        return Upload(folder, writer, journal, path)

    def _finish(self, uploader: Uploader, failure: BaseException | None) -> None:
        """It never takes the place of the `failure` that the run is ending with."""
        try:
            uploader.finish(waits_for_mandate=failure is None)
        except StorageError as error:
            outcome = (
                f"The last work may not be in {self.location}. It is kept in {self.path}, "
                "and a resume on this machine uploads it, unless another has gone on with the run."
            )
            if failure is None:
                raise StorageError(f"{error}\n{outcome}") from None
            _log.warning(outcome if str(error) in str(failure) else f"{error}\n{outcome}")
        else:
            files.remove(copies.journal_of(self.path, self.address))


def _make_stand_ins(folder: Path, keys: list[str], download: Download) -> None:
    """Empty files for objects that a run never reads, but may prune, replace or overwrite."""
    download.get(key for key in keys if key.startswith("generations/original/"))
    for path in (folder / key for key in keys):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
