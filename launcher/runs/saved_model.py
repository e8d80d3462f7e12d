"""Finds the weights that a path means, and the config that travels with them."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from psenet.errors import CheckpointError
from psenet.launcher.runs import best
from psenet.launcher.runs.checkpoint import MANIFEST, OPTIMIZER, WEIGHTS, Arrays, Checkpoint
from psenet.launcher.runs.folder import RunFolder
from psenet.models.weights.files import read_weights
from psenet.system import files

_log = logging.getLogger(__name__)

_REMEDY = "Give a run folder, an export folder or a .pdparams file."


@dataclass(frozen=True)
class SavedModel:
    weights: Arrays
    #: The file that they came from.
    source: Path
    #: Plain values, or None for weights that psenet did not train.
    config: dict[str, Any] | None
    checksum: str
    #: The run that wrote them, where that is known.
    run_folder: Path | None


def open_model(path: Path) -> SavedModel:
    """A weights file, or a run folder's best weights, else its latest."""
    if not path.exists():
        raise CheckpointError(f"{path}: no such file or folder. {_REMEDY}")
    if path.is_file():
        config = _config_beside(path)
        return SavedModel(read_weights(path), path, config, files.checksum(path), path.parent if config else None)
    newest = RunFolder(path).newest()
    if newest is None:
        raise CheckpointError(f"{path}: there is no {MANIFEST} in that folder. {_REMEDY}")
    manifest = newest.manifest if isinstance(newest, Checkpoint) else None
    config = manifest.config if manifest else None
    if (file := path / best.WEIGHTS).exists():
        record = best.read_best(path)
        if record or not (path / best.RECORD).exists():
            weights = read_weights(file)
            return SavedModel(weights, file, config, record.checksum if record else files.checksum(file), path)
        _log.warning(f"{file} does not match its checksum in {best.RECORD}. Using the latest weights.")
    state = newest.read()
    name = OPTIMIZER if any(key.endswith("/ema") for key in state.optimizer) else WEIGHTS
    checksum = manifest.checksums[name] if manifest and manifest.checksums else files.checksum(newest.folder / name)
    return SavedModel(state.for_inference(), newest.folder / WEIGHTS, config, checksum, path)


def _config_beside(weights: Path) -> dict[str, Any] | None:
    """The config of the run that wrote a file, which its name and place tell."""
    if weights.name != best.WEIGHTS and not weights.name.startswith("checkpoint"):
        return None
    try:
        newest = RunFolder(weights.parent).newest() if (weights.parent / MANIFEST).exists() else None
    except CheckpointError:
        return None
    return newest.manifest.config if isinstance(newest, Checkpoint) else None
