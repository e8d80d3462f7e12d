"""Writes checkpoints in the background, so that training stands still only for a copy to the host."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from psenet.errors import NonFiniteError
from psenet.launcher.runs.checkpoint import Manifest, State
from psenet.launcher.runs.folder import RunFolder


class Saver:
    def __init__(self, folder: RunFolder, resumed_from: Path | None, on_busy: Callable[[bool], None]) -> None:
        #: How long the last save took, or a guess.
        self.seconds = 2.0
        self._folder, self._previous, self._on_busy = folder, resumed_from, on_busy
        self._thread = ThreadPoolExecutor(1, "saver")
        self._pending: Future[None] | None = None

    def save(self, manifest: Manifest, state: State) -> None:
        """`state` must be a copy that training no longer changes."""
        self.wait()
        self._thread.submit(self._on_busy, True).result()  # after the last save's False
        self._pending = self._thread.submit(self._write, manifest, state)
        self._thread.submit(self._on_busy, False)

    def check(self) -> None:
        """Raise the error of a save that has failed meanwhile."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _write(self, manifest: Manifest, state: State) -> None:
        start = time.monotonic()
        for key, array in (*state.weights.items(), *state.optimizer.items()):
            if not np.isfinite(array).all():
                raise NonFiniteError(
                    f"After step {manifest.step}, {key} is not finite, so it was not saved. Any earlier "
                    "checkpoint is kept. Lower train_cfg.lr, or set train_cfg.clip_grad or train_cfg.warmup_steps."
                )
        self._previous = self._folder.save(manifest, state, self._previous).folder
        self.seconds = time.monotonic() - start
