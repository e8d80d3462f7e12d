"""Finds the weights that a path means, and the config that travels with them."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from psenet.errors import CheckpointError
from psenet.launcher.runs import best, migrations
from psenet.launcher.runs.checkpoint import MANIFEST, OPTIMIZER, WEIGHTS, Arrays, Checkpoint
from psenet.launcher.runs.folder import RunFolder
from psenet.models.weights.files import read_weights
from psenet.system import files
from psenet.system.copies import as_addressed
from psenet.system.user_code import as_data

_log = logging.getLogger(__name__)

_REMEDY = "Give a run folder, an export folder or a .pdparams file, or builtin."


@dataclass(frozen=True)
class SavedModel:
    weights: Arrays
    #: The file that they came from.
    source: Path
    #: Plain values that can run no code, or None for weights that psenet did not train.
    config: dict[str, Any] | None
    checksum: str
    #: The run that wrote them, where that is known.
    run_folder: Path | None

    @property
    def name(self) -> str:
        """What the user calls `source`."""
        return as_addressed(self.source)


def open_model(path: Path) -> SavedModel:
    """A weights file, or a run folder's best weights, else its latest."""
    if not path.exists():
        raise CheckpointError(f"{path}: no such file or folder. {_REMEDY}")
    with explaining_os_errors(path):
        return _open_file(path) if path.is_file() else _open_run(path)


@contextlib.contextmanager
def explaining_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"{error.filename or path} cannot be read ({error.strerror}). Check its permissions and its disk."
        ) from error


def _open_file(path: Path) -> SavedModel:
    config = _config_beside(path)
    with path.open("rb") as file:
        checksum = files.checksum_of(file)
        weights = read_weights(path, file)
    return SavedModel(weights, path, config, checksum, path.parent if config else None)


def _open_run(path: Path) -> SavedModel:
    if RunFolder(path).replaced.holds_checkpoint() and not RunFolder(path).holds_checkpoint():
        path = RunFolder(path).replaced.path
    with best.open_best(path) as (record, file):
        if file and not record and (path / best.RECORD).exists():
            _log.warning(
                f"{as_addressed(file.name)} does not match its checksum in {best.RECORD}. Using the latest weights."
            )
            file = None
        newest = RunFolder(path).newest(load=file is None)
        if newest is None:
            raise CheckpointError(f"{path}: there is no {MANIFEST} in that folder. {_REMEDY}")
        config = _config_of(newest)
        if file:
            checksum = record.checksum if record else files.checksum_of(file)
            weights = read_weights(path / best.WEIGHTS, file)
            return SavedModel(weights, path / best.WEIGHTS, config, checksum, path)
    state = newest.read()
    name = OPTIMIZER if any(key.endswith("/ema") for key in state.optimizer) else WEIGHTS
    checksums = newest.manifest.checksums
    checksum = checksums[name] if checksums else files.checksum(newest.folder / name)
    return SavedModel(state.for_inference(), newest.folder / WEIGHTS, config, checksum, path)


def _config_beside(weights: Path) -> dict[str, Any] | None:
    """The config of the run that wrote a file, which its name and place tell."""
    if weights.name != best.WEIGHTS and not weights.name.startswith("checkpoint"):
        return None
    try:
        newest = RunFolder(weights.parent).newest() if (weights.parent / MANIFEST).exists() else None
    except CheckpointError:
        return None
    return _config_of(newest)


def _config_of(checkpoint: Checkpoint | None) -> dict[str, Any] | None:
    if checkpoint is None or "train_cfg" not in checkpoint.manifest.config:  # the original's, or a script's
        return None
    return as_data(migrations.upgrade_config(checkpoint.manifest.config))
