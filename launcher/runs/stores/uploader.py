"""The threads that upload behind training, and renew the lease. A store that fails is treated as a failing disk is."""

import logging
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path

from psenet.errors import StorageError
from psenet.launcher.runs import saver
from psenet.launcher.runs.stores.lease import Lease
from psenet.launcher.runs.stores.upload import Upload
from psenet.system import files, locks

_log = logging.getLogger(__name__)

#: How long the end of a command waits before it says why.
_QUIET_SECONDS = 2.0
_LOOK_SECONDS = 0.25
_LOOK_SECONDS_FOR_OTHERS = 2.0


class Uploader:
    """All threads start here, since a run may end while Python is shutting down and starts none."""

    def __init__(self, folder: Path, lease: Lease) -> None:
        self._folder = folder
        self._lease = lease
        self._changed = threading.Condition()
        self._outage = files.Outage("Uploading")
        self._limit = saver.OUTAGE_SECONDS
        self._failing: set[object] = set()
        self._error: BaseException | None = None
        self._is_ending = False
        self._is_closed = False
        self._is_done = False
        self._start(self._beat)

    def follow(self, upload: Upload) -> None:
        others = [
            self._start(lambda: self._repeat(upload.send_rows, _LOOK_SECONDS)),
            self._start(lambda: self._repeat(upload.send_others, _LOOK_SECONDS_FOR_OTHERS)),
        ]

        def send_checkpoints_and_end() -> None:
            self._repeat(upload.send_checkpoint, _LOOK_SECONDS)
            for thread in others:
                thread.join()
            while not self._is_closed:
                pause = self._try(upload.send_all)
                if pause is None:
                    self._outage.passed()
                    self._lease.release()
                    self._is_done = True
                    return
                time.sleep(pause)

        self._start(send_checkpoints_and_end)

    def raise_error(self) -> None:
        """A guard for the working copy, which may be written while the mandate is only in doubt."""
        if self._error:
            raise self._error
        try:
            self._lease.check_mandate()
        except StorageError as error:
            if not files.may_pass(error):
                raise

    def finish(self, waits_for_mandate: bool) -> None:
        """Waits for a store that is slow, but for one that fails only `files.WAIT_SECONDS`."""
        if not waits_for_mandate:
            self._lease.check_mandate()
        with self._changed:
            self._is_ending = True
            self._changed.notify_all()
        if self._is_done_within(_QUIET_SECONDS):
            return
        _log.info(f"Waiting for the last uploads to {self._lease.bucket.address}.")
        if not self._is_done_within(files.WAIT_SECONDS - _QUIET_SECONDS):
            self._limit = files.WAIT_SECONDS
            self._is_done_within(math.inf)

    def close(self) -> None:
        """A request that is on its way is not waited for."""
        self._lease.abandon()
        with self._changed:
            self._is_ending = True
            self._is_closed = True
            self._changed.notify_all()

    def _is_done_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._is_done and time.monotonic() < deadline:
            self.raise_error()
            time.sleep(0.01)
        return self._is_done

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        def guarded_work() -> None:
            try:
                work()
            except BaseException as error:
                self._error = self._error or error
                self.close()

        thread = threading.Thread(target=guarded_work, name="uploader", daemon=True)
        thread.start()
        return thread

    def _beat(self) -> None:
        pause = None
        while not self._wait(lambda: self._is_closed, pause or locks.LEASE_SECONDS / locks.BEATS_PER_LEASE):
            pause = self._try(self._lease.renew)

    def _repeat(self, call: Callable[[], None], seconds: float) -> None:
        pause = None
        while not self._wait(lambda: self._is_ending, pause or seconds):
            pause = self._try(call)

    def _wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(condition, seconds)

    def _try(self, call: Callable[[], None]) -> float | None:
        """Returns the pause before the next try, if it has failed."""
        try:
            with files.writing_to(self._folder):
                call()
        except StorageError as error:
            with self._changed:
                self._failing.add(call)
                return self._outage.failed(error, self._limit)
        with self._changed:
            self._failing.discard(call)
            if not self._failing:
                self._outage.passed()
        return None
