"""What can run a network. Each is plain data until it is opened, so it can be sent to another process."""

import importlib.util
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import cv2
import numpy as np

from psenet.configs.schema import ModelConfig
from psenet.detection.inference.predictor import Network
from psenet.errors import CheckpointError, InputError
from psenet.launcher.runs.checkpoint import Arrays
from psenet.launcher.runtime.placement import Placement
from psenet.models.families import family_of
from psenet.models.weights.fitting import fit_weights
from psenet.system.telemetry import import_without_telemetry

if TYPE_CHECKING:
    from paddle import nn

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_ERRORS_ONLY = 3
#: A graph whose sizes are open needs the engine that came with version 5.
_OPENCV_RUNS_ONNX = int(cv2.__version__.partition(".")[0]) >= 5


class EagerNetwork:
    """Runs a folded and tuned copy of `model`, with the weights that it has now. `model` is left as it is.

    Unless `float32` is set, it computes in bfloat16 on a CPU that is faster at that.
    """

    def __init__(self, model: "nn.Layer", device: str, float32: bool = False) -> None:
        from psenet.models.ops import has_fast_bfloat16, tune
        from psenet.models.ops.batch_norm import fold_batch_norm

        self._model = tune(fold_batch_norm(model), device)
        self._precision = "bfloat16" if device == "cpu" and not float32 and has_fast_bfloat16() else None

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        import paddle

        from psenet.models.ops import autocast

        with paddle.no_grad(), autocast(self._precision):
            return self._model(paddle.to_tensor(inputs)).numpy()


@dataclass(frozen=True)
class Eager:
    """Trained weights in the network's own layers."""

    config: ModelConfig
    weights: Arrays
    source: Path
    float32: bool = False
    #: If so, Paddle must be imported and set to the placement's device before `open`.
    needs_paddle: ClassVar[bool] = True

    def open(self, placement: Placement) -> Network:
        return EagerNetwork(self.build(), placement.device, self.float32)

    def build(self) -> "nn.Layer":
        """The plain network, holding the weights."""
        model = family_of(self.config).build(self.config)
        tensors = model.state_dict()
        fit = fit_weights({key: tuple(tensor.shape) for key, tensor in tensors.items()}, self.weights, str(self.source))
        if fit.missing or fit.mismatched:
            raise CheckpointError(f"{fit.report()}\nThese weights do not fill the model. Give their own --config.")
        for key, array in fit.arrays.items():
            tensors[key].set_value(array)
        return model


@dataclass(frozen=True)
class PaddleInference:
    graph: Path
    weights: Path
    needs_paddle: ClassVar[bool] = True

    def open(self, placement: Placement) -> Network:
        import paddle
        from paddle import inference

        if self.graph.suffix == ".json" and paddle.__version__.startswith("2."):
            raise CheckpointError(
                f"{self.graph} is Paddle 3's kind of graph, and this is Paddle {paddle.__version__}. "
                "Upgrade Paddle, or export the run again with this one."
            )
        try:
            config = inference.Config(_narrow(self.graph), _narrow(self.weights))
            config.disable_glog_info()
            config.disable_mkldnn()  # Paddle 3.3 fails on this graph with it
            config.set_cpu_math_library_num_threads(placement.threads)
            placement.accelerator.configure_inference(config, int(paddle.get_device().partition(":")[2] or 0))
            session = inference.create_predictor(config)
        except Exception as error:  # its C++ errors arrive as any built-in kind
            raise _refused(self.graph, f"Paddle {paddle.__version__}", error) from error

        def run(inputs: np.ndarray) -> np.ndarray:
            session.get_input_handle(session.get_input_names()[0]).copy_from_cpu(inputs)
            session.run()
            return session.get_output_handle(session.get_output_names()[0]).copy_to_cpu()

        return run


@dataclass(frozen=True)
class Onnx:
    """In ONNX Runtime. Where that is not installed, OpenCV stands in, which is slower and takes no further room."""

    graph: Path
    needs_paddle: ClassVar[bool] = False

    @staticmethod
    def has_gpu() -> bool:
        return not _opencv_stands_in() and _CUDA in import_onnxruntime().get_available_providers()

    def open(self, placement: Placement) -> Network:
        if _opencv_stands_in():
            return self.open_in_opencv()
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _ERRORS_ONLY
        options.intra_op_num_threads = placement.threads
        options.enable_mem_pattern = False  # it would set memory aside for each new size of image
        providers = [_CUDA, _CPU] if placement.device == "gpu" else [_CPU]
        try:
            session = onnxruntime.InferenceSession(str(self.graph), options, providers=providers)
        except Exception as error:  # its errors have no common base
            raise _refused(self.graph, f"onnxruntime {onnxruntime.__version__}", error) from error
        name = session.get_inputs()[0].name
        return lambda inputs: session.run(None, {name: inputs})[0]

    def open_in_opencv(self) -> Network:
        try:
            net = cv2.dnn.readNetFromONNX(np.fromfile(self.graph, np.uint8))
        except cv2.error as error:
            raise InputError(f"{self.graph}: OpenCV cannot load it. Run `pip install onnxruntime`.") from error
        lock = threading.Lock()

        def run(inputs: np.ndarray) -> np.ndarray:
            with lock:
                net.setInput(inputs)
                return net.forward().copy()

        return run


Runtime = Eager | PaddleInference | Onnx


def import_onnxruntime() -> Any:
    try:
        return import_without_telemetry("onnxruntime")
    except ImportError as error:
        raise InputError(
            f"ONNX models need onnxruntime, which cannot be imported: {error}. Run `pip install onnxruntime`."
        ) from error


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _opencv_stands_in() -> bool:
    return _OPENCV_RUNS_ONNX and not is_installed("onnxruntime")


def _narrow(path: Path) -> bytes:
    """A path as C++ streams want it, which on Windows is in the system's code page."""
    return str(path).encode("mbcs" if sys.platform == "win32" else sys.getfilesystemencoding(), "surrogateescape")


def _refused(graph: Path, runtime: str, error: Exception) -> CheckpointError:
    reason = str(error).strip().partition("\n")[0]
    return CheckpointError(f"{graph}: {runtime} cannot load it: {reason} Upgrade that, or export the run again here.")
