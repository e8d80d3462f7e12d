"""psenet's ONNX export in other runtimes: the graph alone, with no reading, scaling or decoding.

Each is told the input's shape in advance, and computes in the type that it chooses for this CPU.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.speed.inputs import INPUT
from benchmarks.speed.settings import Measures, Settings

_SHAPE = (1, 3, *INPUT)
_GRAPH = "export/model.onnx"


def onnx_runtime(settings: Settings, folder: str) -> Iterator[Measures]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings.cores
    options.log_severity_level = 3  # errors only
    options.add_session_config_entry("session.force_spinning_stop", "1")  # else it spins into the next one's turn
    graph = str(Path(folder, _GRAPH))
    (wanted,) = onnxruntime.InferenceSession(graph, options).get_inputs()
    for name, length in zip(wanted.shape, _SHAPE, strict=True):
        if isinstance(name, str):
            options.add_free_dimension_override_by_name(name, length)
    session = onnxruntime.InferenceSession(graph, options)
    yield from _rounds(settings, lambda inputs: session.run(None, {wanted.name: inputs}))


def open_vino(settings: Settings, folder: str) -> Iterator[Measures]:
    import openvino

    core = openvino.Core()
    model = core.read_model(Path(folder, _GRAPH))
    model.reshape(list(_SHAPE))
    # Two cores of a virtual machine may be the halves of one, and it would then use only one of them.
    options = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": settings.cores, "ENABLE_HYPER_THREADING": True}
    compiled = core.compile_model(model, "CPU", options)
    bfloat16 = compiled.get_property("INFERENCE_PRECISION_HINT") == openvino.Type.bf16
    if (threads := compiled.get_property("INFERENCE_NUM_THREADS")) != settings.cores:
        raise SystemExit(f"OpenVINO took {threads} threads instead of {settings.cores}.")
    for measures in _rounds(settings, compiled):
        yield measures | {"bfloat16": bfloat16}


def _rounds(settings: Settings, run: Callable[[np.ndarray], object]) -> Iterator[Measures]:
    inputs = np.random.default_rng(0).standard_normal(_SHAPE, np.float32)
    run(inputs)  # to warm up
    while True:
        yield {"seconds": settings.seconds_each(run, [inputs])}
