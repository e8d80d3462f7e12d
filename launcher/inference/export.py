"""Writes an export beside its place, checks it against the eager model, and only then moves it there."""

import importlib.util
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cv2
import numpy as np

from psenet.errors import CheckpointError, ConfigError, InputError, RunError, StorageError
from psenet.launcher.inference.export_manifest import (
    LAYOUTS,
    MANIFEST,
    ONNX_GRAPH,
    PADDLE_GRAPH,
    PADDLE_WEIGHTS,
    write_manifest,
)
from psenet.launcher.inference.loading import Model, load_model
from psenet.launcher.inference.predictor import Network
from psenet.launcher.inference.runtimes import Eager, import_onnxruntime
from psenet.launcher.runtime.environment import import_paddle
from psenet.models.preprocess import to_input
from psenet.system import files

#: Heights and widths. They differ in both, so a size that was fixed in the graph shows.
CHECKED_SIZES = ((96, 352), (320, 224))
#: As a share of the largest logit. Rounding alone stays far below it.
_TOLERANCE = 1e-3
_OPSET = 13
_LOG_LINES = 10
_OUR_FILES = {MANIFEST, *(name for layouts in LAYOUTS.values() for layout in layouts for name in layout)}


def export_model(model: Model, out: Path, format: str, overwrite: bool = False) -> float:
    """Returns how far the export's logits lie from the eager model's, as a share of the largest."""
    if not isinstance(model.runtime, Eager):
        import_paddle()  # without it, `builtin` is a graph too
        raise CheckpointError(f"{model.source.parent} is an export already. Give the run folder that it came from.")
    target = out.resolve()
    try:
        _check_target(out, overwrite)
        check_tools(format)
        placement = model.place("cpu")
        eager = model.predictor(placement).network
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(files.PARTIAL, ".export-", target.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            write_graph(model.runtime, format, new)
            write_manifest(new, format, model.config, model.short_size)
            difference = compare(eager, load_model(new).predictor(placement).network)
            if target.exists():
                files.rename(target, old)
            files.rename(new, target)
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


def check_tools(format: str) -> None:
    import_paddle()
    if format != "onnx":
        return
    import paddle

    if importlib.util.find_spec("paddle2onnx") is None:
        raise InputError(
            "paddle2onnx is not installed. Run `pip install paddle2onnx onnxruntime` with Python 3.12 or older, "
            "for which it has wheels. The export then runs with any Python."
        )
    import_onnxruntime()
    if paddle.__version__.startswith("2."):
        raise InputError(
            f"paddle2onnx needs Paddle 3, and this is {paddle.__version__}. Export where `pip install paddlepaddle` "
            "has put a newer one, which reads the same run folder, or use --format paddle."
        )


def write_graph(network: Eager, format: str, folder: Path) -> None:
    """`folder` is empty, and afterwards holds one of the format's layouts."""
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "log")
        log.touch()
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                process.submit(_trace, network, format, folder, log).result()
        except Exception as error:
            last = log.read_text(encoding="utf-8", errors="replace").splitlines()[-_LOG_LINES:]
            raise RunError("\n".join([*last, f"Converting {network.source} to {format} failed: {error}"])) from error
    wanted = {name for layout in LAYOUTS[format] for name in layout}
    for file in folder.iterdir():
        if file.name not in wanted:
            file.unlink()


def _trace(network: Eager, format: str, folder: Path, log: Path) -> None:
    """Runs in a process of its own, since the converters print from C++ and may abort."""
    with log.open("wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    import_paddle()
    import paddle

    from psenet.models.ops import PADDLE_INFERENCE, tune

    paddle.set_device("cpu")
    model = network.build()
    if format == "paddle":
        tune(model, PADDLE_INFERENCE)
    model.eval()
    os.chdir(folder)
    paddle.jit.save(model, "model", [paddle.static.InputSpec([None, 3, None, None], "float32", "images")])
    if format == "onnx":
        import paddle2onnx

        # Given a file to write, it would also run an optimiser that installs packages.
        Path(ONNX_GRAPH).write_bytes(paddle2onnx.export(PADDLE_GRAPH, PADDLE_WEIGHTS, opset_version=_OPSET))
