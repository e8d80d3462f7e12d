"""Writes an export beside its place, checks it against the eager model, and only then moves it there."""

import tempfile
from pathlib import Path

import cv2
import numpy as np

from psenet.errors import CheckpointError, ConfigError, RunError, StorageError
from psenet.launcher.checkpoints import storage
from psenet.launcher.export.graph import check_tools, write_graph
from psenet.launcher.inference.export_manifest import LAYOUTS, MANIFEST, write_manifest
from psenet.launcher.inference.loading import Model, load_model
from psenet.launcher.inference.runtimes import Eager
from psenet.launcher.inference.tiling import Network
from psenet.models.preprocess import to_input

#: Heights and widths. They differ in both, so a size that was fixed in the graph shows.
CHECKED_SIZES = ((96, 352), (320, 224))
#: As a share of the largest logit. Rounding alone stays far below it.
_TOLERANCE = 1e-3
_OUR_FILES = {MANIFEST, *(name for layouts in LAYOUTS.values() for layout in layouts for name in layout)}


def export_model(model: Model, out: Path, format: str, overwrite: bool = False) -> float:
    """Returns how far the export's logits lie from the eager model's, as a share of the largest."""
    if not isinstance(model.runtime, Eager):
        raise CheckpointError(f"{model.source.parent} is an export already. Give the run folder that it came from.")
    target = out.resolve()
    try:
        _check_target(out, overwrite)
        check_tools(format)
        placement = model.place("cpu")
        eager = model.predictor(placement).network
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(storage.PARTIAL, ".export-", target.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            write_graph(model.runtime, format, new)
            write_manifest(new, format, model.config, model.short_size)
            difference = compare(eager, load_model(new, notify=print).predictor(placement).network)
            if target.exists():
                storage.rename(target, old)
            storage.rename(new, target)
    except OSError as error:
        raise StorageError(f"{out}: cannot write there ({error.strerror}). Choose another folder.") from error
    return difference


def compare(eager: Network, exported: Network) -> float:
    """The largest difference between the logits, as a share of the largest one. Raises if it is too large."""
    differences = []
    for height, width in CHECKED_SIZES:
        inputs = to_input(_test_card(height, width))
        wanted, found = eager(inputs), exported(inputs)
        difference = np.abs(found - wanted).max() / np.abs(wanted).max() if found.shape == wanted.shape else np.inf
        if not difference <= _TOLERANCE:  # which NaN fails too
            raise RunError(
                f"Nothing was exported: at {width}x{height} the export's logits differ from the model's by "
                f"{difference:.1e} of the largest, and the limit is {_TOLERANCE:.0e}. Try the other --format."
            )
        differences.append(float(difference))
    return max(differences)


def _check_target(out: Path, overwrite: bool) -> None:
    if not out.exists():
        return
    if out.resolve() == Path.cwd():
        raise ConfigError(f"{out} is the working folder, and an export replaces its folder. Give a new one.")
    names = {path.name for path in out.iterdir()} if out.is_dir() else {out.name}
    if names and not (out.is_dir() and MANIFEST in names and names <= _OUR_FILES):
        foreign = min(names - _OUR_FILES or names)
        raise ConfigError(f"{out}: an export there would replace {foreign}. Give a new or an empty folder.")
    if names and not overwrite:
        raise ConfigError(f"{out} holds an export already. Replace it with --overwrite, or give another folder.")


def _test_card(height: int, width: int) -> np.ndarray:
    """Letters on noise, so that the logits of both text and background are compared."""
    card = np.random.default_rng(0).integers(180, 256, (height, width, 3), np.uint8)
    for baseline in range(40, height, 48):
        cv2.putText(card, "PSENet 0123 export", (8, baseline), cv2.FONT_HERSHEY_SIMPLEX, 1, (20, 20, 20), 2)
    return card
