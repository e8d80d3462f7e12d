"""Traces the network into a graph whose batch size, height and width stay open.

That happens in a process of its own, since the converters print from C++, abort on what they cannot convert,
and open files by narrow names, which on Windows rules out all but relative ASCII paths.
"""

import importlib.util
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from psenet.errors import InputError, RunError
from psenet.launcher.inference.export_manifest import LAYOUTS, ONNX_GRAPH, PADDLE_GRAPH, PADDLE_WEIGHTS
from psenet.launcher.inference.runtimes import Eager, import_onnxruntime
from psenet.launcher.processes.environment import import_paddle

_OPSET = 13
_LOG_LINES = 10
_PYRAMID_LEVELS = 4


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
    with log.open("wb") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    import_paddle()
    import paddle

    from psenet.launcher.export.slicing import SlicedConv
    from psenet.models.network import PSENet

    paddle.set_device("cpu")
    model = PSENet(network.config)
    model.set_state_dict(network.weights)
    if format == "paddle":
        model.det_head.conv1 = SlicedConv(model.det_head.conv1, _PYRAMID_LEVELS)
    model.eval()
    os.chdir(folder)
    paddle.jit.save(model, "model", [paddle.static.InputSpec([None, 3, None, None], "float32", "images")])
    if format == "onnx":
        import paddle2onnx

        # Given a file to write, it would also run an optimiser that installs packages.
        Path(ONNX_GRAPH).write_bytes(paddle2onnx.export(PADDLE_GRAPH, PADDLE_WEIGHTS, opset_version=_OPSET))
