"""From JPEG files to polygons.

Fresh weights make noise, which would take the baseline minutes to decode. So each side runs its network in
full, and then decodes maps that were drawn from the photograph's labels.
"""

import tempfile
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import numpy as np
import paddle

import psenet
from benchmarks.baseline import decoding, samples
from benchmarks.baseline.network import build
from benchmarks.speed.inputs import INPUT, PHOTOGRAPH, Photograph, photograph_logits, photographs
from benchmarks.speed.settings import BUILD, NETWORKS, Measures, Settings
from benchmarks.speed.trials.decoding import rounds_of
from psenet.detection.inference.export import export_model
from psenet.detection.inference.loading import load_model
from psenet.detection.inference.logits import Logits, Pass
from psenet.models.pse.network import PSENet


def ours(settings: Settings, network: str = "resnet50") -> Iterator[Measures]:
    """A `Detector` as it comes. It decodes its own empty maps too, which counts against it."""
    overrides = settings.overrides(network=network)
    test_cfg = settings.config().test_cfg  # the drawn maps are ResNet-50's seven
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        weights = _write_weights(settings, network, Path(folder))
        detector = psenet.Detector(
            weights, device=settings.device, config=NETWORKS[network].recipe, overrides=overrides
        )
    cases = [(one.path, Logits(Pass(photograph_logits(one), INPUT, PHOTOGRAPH))) for one in _chosen(settings)]
    detector(cases[0][0])  # to warm up
    yield from rounds_of(settings, lambda case: detector(case[0]) + case[1].decode(test_cfg), cases)


def baseline(settings: Settings) -> Iterator[Measures]:
    fresh, chosen = build(), _chosen(settings)
    fresh.eval()
    answers = cycle([paddle.to_tensor(photograph_logits(one)[None]) for one in chosen])

    def as_if_trained(inputs: paddle.Tensor) -> paddle.Tensor:
        fresh(inputs)
        return next(answers)

    with paddle.no_grad():  # a whole round to warm up would take a CPU too long
        fresh(paddle.zeros((1, 3, 64, 64)))
    decoding.expand(np.ones((2, 8, 8), np.float32))  # compiles the search, which is no part of the work
    yield from rounds_of(settings, lambda one: decoding.predict(as_if_trained, samples.read(one.path)), chosen)


def write_export(settings: Settings, network: str, folder: str) -> Iterator[Measures]:
    weights = _write_weights(settings, network, Path(folder))
    model = load_model(weights, config=NETWORKS[network].recipe, overrides=settings.overrides(network=network))
    yield {"difference": export_model(model, Path(folder, "export"), "onnx")}


def _chosen(settings: Settings) -> list[Photograph]:
    return photographs(settings, "test", 50 if settings.device == "gpu" else 1)


def _write_weights(settings: Settings, network: str, folder: Path) -> Path:
    """Random ones that find no text, and keep the features at the size that trained ones have."""
    rng, path = np.random.default_rng(0), folder / "random.pdparams"
    weights = {}
    for key, tensor in PSENet(settings.config(network=network).model).state_dict().items():
        weights[key] = array = tensor.numpy()
        if array.ndim == 4:
            weights[key] = rng.standard_normal(array.shape, np.float32) / np.float32(array[0].size ** 0.5)
    weights["det_head.conv2.bias"] -= 100
    paddle.save(weights, str(path))
    return path
