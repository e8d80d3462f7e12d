"""Calls `train_cfg.callbacks` with each row, in a thread of the parent, so that none holds up a run."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from psenet.launcher.runs.metrics import Row
from psenet.system.user_code import format_exception, import_function

_log = logging.getLogger(__name__)


class Callbacks:
    def __init__(self, names: Sequence[str]) -> None:
        self._functions = {name: import_function(name, "train_cfg.callbacks") for name in names}
        self._failed: set[str] = set()
        self._thread = ThreadPoolExecutor(1, "callbacks")

    def __enter__(self) -> "Callbacks":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        quitting = isinstance(error, KeyboardInterrupt)
        self._thread.shutdown(wait=not quitting, cancel_futures=quitting)

    def add(self, row: Row) -> None:
        for name, function in self._functions.items():
            self._thread.submit(self._call, name, function, row)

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
