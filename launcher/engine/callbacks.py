"""Calls `train_cfg.callbacks` with each row, in a thread of the parent, so that none holds up a run."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence

from psenet.launcher.runs.metrics import Row
from psenet.launcher.runtime.signals import StopSignals
from psenet.system.logs import counted
from psenet.system.user_code import format_exception, import_function

_log = logging.getLogger(__name__)


#: At the end of a run, a callback that takes longer over one row is left behind.
_PATIENCE_SECONDS = 30


class Callbacks:
    def __init__(self, names: Sequence[str], signals: StopSignals) -> None:
        self._functions = {name: import_function(name, "train_cfg.callbacks") for name in names}
        self._signals, self._failed = signals, set[str]()
        self._rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="callbacks", daemon=True)

    def __enter__(self) -> "Callbacks":
        self._thread.start()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Wait for as long as the callbacks get on. After a signal, a scheduler's kill is near."""
        self._rows.put(None)
        left, moved_at = self._rows.qsize(), time.monotonic()
        while self._thread.is_alive() and not isinstance(error, KeyboardInterrupt):
            self._thread.join(0.1)
            if self._rows.qsize() < left and not self._signals.received:
                left, moved_at = self._rows.qsize(), time.monotonic()
            if time.monotonic() - moved_at > (2 if self._signals.received else _PATIENCE_SECONDS):
                rows = counted(self._rows.qsize(), "row")
                _log.warning(f"Not waiting for train_cfg.callbacks, which are {rows} behind.")
                return

    def add(self, row: Row) -> None:
        self._rows.put(row)

    def _serve(self) -> None:
        for row in iter(self._rows.get, None):
            for name, function in self._functions.items():
                self._call(name, function, row)

    def _call(self, name: str, function: Callable[[Row], object], row: Row) -> None:
        try:
            function(dict(row))
        except BaseException as error:
            if name not in self._failed:
                self._failed.add(name)
                _log.warning(
                    f"The callback {name} failed at step {row['step']}. The run goes on, and will not report it "
                    f"again.\n{format_exception(error)}"
                )
