"""Writes an export beside its place, checks it against the eager model, and only then moves it there."""

import importlib.util
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from psenet.detection.inference.export_manifest import (
    LAYOUTS,
    MANIFEST,
    ONNX_GRAPH,
    PADDLE_GRAPH,
    PADDLE_WEIGHTS,
    PADDLEOCR_LAYOUTS,
    PADDLEOCR_SETTINGS,
    write_manifest,
)
from psenet.detection.inference.export_paddleocr import Settings, as_paddleocr, settings_for, write_settings
from psenet.detection.inference.loading import Model, load_model
from psenet.detection.inference.predictor import Network
from psenet.detection.inference.runtimes import Eager, Onnx, PaddleInference, import_onnxruntime
from psenet.errors import CheckpointError, ConfigError, InputError, RunError, StorageError
from psenet.launcher.runtime.environment import import_paddle
from psenet.launcher.runtime.placement import Placement
from psenet.models.preprocess import to_input
from psenet.system import files
from psenet.system.copies import as_addressed

if TYPE_CHECKING:
    from paddle import nn

#: Heights and widths. They differ in both, so a size that was fixed in the graph shows.
CHECKED_SIZES = ((96, 352), (320, 224))
#: As a share of the largest logit. Rounding alone stays far below it.
_TOLERANCE = 1e-3
_OPSET = 13
_LOG_LINES = 10
#: Of a probability map's sum. Where a logit is all but 0, rounding can move the edge of a word.
_MAP_TOLERANCE = 0.02
_MANIFESTS = {MANIFEST, PADDLEOCR_SETTINGS}
_OUR_FILES = {*_MANIFESTS, *chain(*chain(*LAYOUTS.values())), *chain(*PADDLEOCR_LAYOUTS.values())}

#: Puts a network inside another layer. It can be pickled.
Wrap = Callable[[Any], "nn.Layer"]


def export_model(model: Model, out: Path, format: str, overwrite: bool = False) -> float:
    """Returns how far the export's logits lie from the eager model's, as a share of the largest."""
    with _staging(model, out, format, overwrite) as (network, new):
        placement = model.place("cpu")
        eager = open_in_float32(network, placement)
        write_graph(network, format, new)
        write_manifest(new, format, model.config, model.short_size)
        return compare(eager, load_model(new).predictor(placement).network)


def export_for_paddleocr(
    model: Model, out: Path, format: str, overwrite: bool = False, short_size: int | None = None
) -> Settings:
    """Writes a graph that PaddleOCR and RapidOCR take for a DB detector. Returns the settings that they need."""
    size = short_size or model.short_size
    with _staging(model, out, format, overwrite) as (network, new):
        placement = model.place("cpu")
        eager = open_in_float32(network, placement)
        wrap = partial(as_paddleocr, config=model.config, short_size=size)
        write_graph(network, format, new, wrap)
        paths = [new / name for name in PADDLEOCR_LAYOUTS[format]]
        runtime = Onnx(*paths) if format == "onnx" else PaddleInference(*paths)
        compare_maps(_wrapped(eager, wrap), runtime.open(placement))
        # The folder is shipped, so it says nothing of where it lay.
        write_settings(new, settings_for(model.config, size, format, Path(out.resolve().name)))
        return settings_for(model.config, size, format, out)


def open_in_float32(network: Eager, placement: Placement) -> Network:
    """What a graph is checked against. bfloat16, which some CPUs predict in, rounds by more than the check allows."""
    placement.activate(0)
    return replace(network, float32=True).open(placement)


@contextmanager
def _staging(model: Model, out: Path, format: str, overwrite: bool) -> Iterator[tuple[Eager, Path]]:
    """The model's network, and an empty folder that becomes `out` if all goes well."""
    if not isinstance(model.runtime, Eager):
        import_paddle()  # without it, `builtin` is a graph too
        raise CheckpointError(
            f"{as_addressed(model.source.parent)} is an export already. Give the run folder that it came from."
        )
    target = out.resolve()
    try:
        _check_target(out, overwrite)
        check_tools(format)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(files.PARTIAL, ".export-", target.parent) as scratch:
            new, old = Path(scratch, "new"), Path(scratch, "old")
            new.mkdir()
            yield model.runtime, new
            try:
                if target.exists():
                    files.rename(target, old)
                files.rename(new, target)
            finally:
                if old.exists() and not target.exists():  # it would go with the scratch folder
                    files.rename(old, target)
    except OSError as error:
        raise StorageError(f"{out}: cannot write there ({error.strerror}). Choose another folder.") from error


def _wrapped(network: Network, wrap: Wrap) -> Network:
    import paddle

    layer = wrap(lambda inputs: paddle.to_tensor(network(inputs.numpy())))
    return lambda inputs: layer(paddle.to_tensor(inputs)).numpy()


def compare_maps(eager: Network, exported: Network) -> None:
    """Raises unless both give the same probability maps."""
    for height, width in CHECKED_SIZES:
        inputs = to_input(_test_card(height, width))
        wanted, found = eager(inputs), exported(inputs)
        if found.shape != wanted.shape or not np.abs(found - wanted).sum() <= _MAP_TOLERANCE * max(wanted.sum(), 1):
            raise RunError(
                f"Nothing was exported: at {width}x{height} the export's map differs from the model's. "
                "Try the other --format."
            )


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
    if names and not (out.is_dir() and names & _MANIFESTS and names <= _OUR_FILES):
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


def write_graph(network: Eager, format: str, folder: Path, for_paddleocr: Wrap | None = None) -> None:
    """`folder` is empty, and afterwards holds one of the format's layouts, or that for PaddleOCR."""
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "log")
        log.touch()
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                process.submit(_trace, network, format, folder, log, for_paddleocr).result()
        except (Exception, SystemExit) as error:  # paddle2onnx gives up with sys.exit
            last = log.read_text(encoding="utf-8", errors="replace").splitlines()[-_LOG_LINES:]
            raise RunError("\n".join([*last, f"Converting {network.source} to {format} failed: {error}"])) from error
    wanted = PADDLEOCR_LAYOUTS[format] if for_paddleocr else [*chain(*LAYOUTS[format])]
    for file in folder.iterdir():
        if file.name not in wanted:
            file.unlink()


def _trace(network: Eager, format: str, folder: Path, log: Path, for_paddleocr: Wrap | None) -> None:
    """Runs in a process of its own, since the converters print from C++ and may abort."""
    with log.open("wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    name = "model"
    if for_paddleocr and format == "paddle":
        name = "inference"
        os.environ["FLAGS_enable_pir_api"] = "0"  # noqa: SIM112  # Paddle 3 then writes Paddle 2's kind of graph
    import_paddle()
    import paddle

    from psenet.models.ops import PADDLE_INFERENCE, tune

    paddle.set_device("cpu")
    model = network.build()
    if format == "paddle":
        tune(model, PADDLE_INFERENCE)
    if for_paddleocr:
        model = for_paddleocr(model)
    model.eval()
    os.chdir(folder)
    paddle.jit.save(model, name, [paddle.static.InputSpec([None, 3, None, None], "float32", "images")])
    for path in Path().glob("*.pdmodel"):
        path.write_bytes(_without_call_stacks(path.read_bytes()))
    if format == "onnx":
        import paddle2onnx

        # Given a file to write, it would also run an optimiser that installs packages.
        graph = paddle2onnx.export(PADDLE_GRAPH, PADDLE_WEIGHTS, opset_version=_OPSET)
        Path(ONNX_GRAPH).write_bytes(_without_unused_constants(graph) if for_paddleocr else graph)


def _without_call_stacks(graph: bytes) -> bytes:
    """Paddle 2's kind of graph has the traceback of each operation, with this machine's paths and the user's code."""
    from paddle.base.proto import framework_pb2

    program = framework_pb2.ProgramDesc.FromString(graph)
    for block in program.blocks:
        for operation in block.ops:
            for attribute in operation.attrs:
                if attribute.name == "op_callstack":
                    attribute.ClearField("strings")
    return program.SerializeToString()


def _without_unused_constants(graph: bytes) -> bytes:
    """ONNX Runtime warns of each one, and PaddleOCR shows its warnings."""
    import onnx

    model = onnx.load_from_string(graph)
    nodes = model.graph.node
    used = {name for node in nodes for name in node.input}
    for index in reversed(range(len(nodes))):
        if nodes[index].op_type == "Constant" and nodes[index].output[0] not in used:
            del nodes[index]
    return model.SerializeToString()
