"""Make a trained model the package's `builtin`: python -m psenet.detection.inference.make_builtin RUN [-o KEY=VALUE]"""

import argparse
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from psenet.configs.loader import load_detector_config
from psenet.configs.schema.training import AUTO
from psenet.detection.inference import builtin
from psenet.detection.inference.export import check_tools, compare, open_in_float32, write_graph
from psenet.detection.inference.export_manifest import ONNX_GRAPH, shipped_config
from psenet.detection.inference.loading import Model, load_model
from psenet.detection.inference.runtimes import Eager, Onnx
from psenet.errors import CheckpointError, PSENetError
from psenet.launcher.runs.checkpoint import Arrays
from psenet.system import files

MOST_BYTES = 12_000_000


def make_builtin(model: Model, folder: Path) -> int:
    """Returns the files' size. They reach `folder` only if each runtime gets the same logits from them."""
    if not isinstance(model.runtime, Eager) or model.config.model.backbone.is_custom:
        raise CheckpointError(f"{model.source}: give a run folder, of a model with one of psenet's own backbones.")
    check_tools("onnx")
    placement = model.place("cpu")
    # BatchNorm's vectors are few, and a variance may lie outside the range of float16.
    weights = model.runtime.weights
    tensors = {key: array.astype("<f2" if array.ndim > 1 else "<f4") for key, array in weights.items()}
    rounded = replace(model.runtime, weights=tensors)
    with tempfile.TemporaryDirectory() as scratch:
        new = Path(scratch)
        write_graph(rounded, "onnx", new)
        graph = _with_tensors(new / ONNX_GRAPH, tensors)
        builtin.write_builtin(new, graph, tensors, shipped_config(model.config, AUTO))
        size = sum((new / name).stat().st_size for name in (builtin.GRAPH, builtin.INDEX))
        if size > MOST_BYTES:
            raise CheckpointError(f"{model.source} would take {size:,} bytes. Train a model of {MOST_BYTES:,} or less.")
        written = builtin.read_builtin(new)
        eager = replace(rounded, config=load_detector_config(written.config).model, weights=written.weights)
        for network in (Onnx(written.graph).open(placement), Onnx(written.graph).open_in_opencv()):
            compare(open_in_float32(eager, placement), network)
        with files.writing_to(folder):
            folder.mkdir(exist_ok=True)
            for name in (builtin.GRAPH, builtin.INDEX):
                (folder / name).write_bytes((new / name).read_bytes())
    return size


def _with_tensors(exported: Path, tensors: Arrays) -> bytes:
    """The graph with each tensor as an initializer under its own key, cast to the constant that had its values."""
    import onnx

    model = onnx.load(exported)
    keys = {(array.shape, array.astype(np.float32).tobytes()): key for key, array in tensors.items()}
    for node in model.graph.node:
        if node.op_type == "Constant":
            value = onnx.numpy_helper.to_array(node.attribute[0].t)
            if value.dtype == np.float32 and (key := keys.get((value.shape, value.tobytes()))):
                node.CopyFrom(onnx.helper.make_node("Cast", [key], node.output, to=onnx.TensorProto.FLOAT))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, key) for key, array in tensors.items())
    return model.SerializeToString()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder; its stored thresholds are kept")
    parser.add_argument("--config", help="for a .pdparams file")
    parser.add_argument("-o", dest="overrides", metavar="KEY=VALUE", nargs="+", action="extend", default=[])
    arguments = parser.parse_args()
    try:
        model = load_model(arguments.run, config=arguments.config, overrides=arguments.overrides)
        print(f"Wrote {make_builtin(model, builtin.FOLDER):,} bytes to {builtin.FOLDER}, from {model.source}.")
    except PSENetError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
