"""Finds the weights that a MODEL argument means, and the config that travels with them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from psenet.errors import CheckpointError
from psenet.launcher.checkpoints import best
from psenet.launcher.checkpoints.checkpoint import MANIFEST, WEIGHTS, Arrays, Checkpoint
from psenet.launcher.checkpoints.folder import RunFolder
from psenet.models.weights.files import read_weights


@dataclass(frozen=True)
class SavedModel:
    weights: Arrays
    #: The file that they came from.
    source: Path
    #: Plain values, or None for weights that psenet did not train.
    config: dict[str, Any] | None


def open_model(path: Path, notify: Callable[[str], None]) -> SavedModel:
    """A weights file, or a run folder's best weights, else its latest."""
    if not path.exists():
        raise CheckpointError(f"{path}: no such file or folder. Give a run folder or a .pdparams file.")
    if path.is_file():
        return SavedModel(read_weights(path), path, _config_beside(path))
    newest = RunFolder(path).newest(notify)
    if newest is None:
        raise CheckpointError(f"{path}: there is no {MANIFEST} in that folder. Give a run folder or a .pdparams file.")
    config = newest.manifest.config if isinstance(newest, Checkpoint) else None
    if (path / best.WEIGHTS).exists():
        if best.read_best(path) or not (path / best.RECORD).exists():
            return SavedModel(read_weights(path / best.WEIGHTS), path / best.WEIGHTS, config)
        notify(f"{path / best.WEIGHTS} does not match its checksum in {best.RECORD}. Using the latest weights.")
    return SavedModel(newest.read().for_inference(), newest.folder / WEIGHTS, config)


def _config_beside(weights: Path) -> dict[str, Any] | None:
    """The config of the run that wrote a file, which its name and place tell."""
    if weights.name != best.WEIGHTS and not weights.name.startswith("checkpoint"):
        return None
    try:
        newest = RunFolder(weights.parent).newest(lambda text: None) if (weights.parent / MANIFEST).exists() else None
    except CheckpointError:
        return None
    return newest.manifest.config if isinstance(newest, Checkpoint) else None
