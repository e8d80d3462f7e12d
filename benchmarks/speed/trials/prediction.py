"""From JPEG files to polygons, through ResNet-50.

Fresh weights make noise, which would take the baseline minutes to decode. So each side runs its network in
full, and then decodes maps that were drawn from the photograph's labels.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import paddle

from benchmarks.baseline import decoding, network, samples
from benchmarks.speed.inputs import photograph_logits, photographs
from benchmarks.speed.settings import Measures, Settings
from benchmarks.speed.trials.decoding import rounds_of
from psenet.datasets.images import read_image
from psenet.launcher.inference.predictor import Predictor
from psenet.launcher.inference.runtimes import EagerNetwork
from psenet.models.pse.network import PSENet


def ours(settings: Settings) -> Iterator[Measures]:
    config = settings.config()
    eager = EagerNetwork(PSENet(config.model), settings.device)
    paths, model = _as_if_trained(settings, eager, np.asarray)
    predictor = Predictor(model, samples.SIZE, config.test_cfg)
    while True:
        counts: list[int] = []
        found = predictor.many(map(read_image, paths))  # lazy, so the work is done inside the timing
        seconds = settings.seconds_each(counts.extend, [map(len, found)])
        yield {"seconds": seconds / len(paths), "boxes": sum(counts) / len(paths)}


def baseline(settings: Settings) -> Iterator[Measures]:
    fresh = network.build()
    fresh.eval()
    paths, model = _as_if_trained(settings, fresh, paddle.to_tensor)
    decoding.expand(np.ones((2, 8, 8), np.float32))  # compiles the search, which is no part of the work
    yield from rounds_of(settings, lambda path: decoding.predict(model, samples.read(path)), paths)


def _as_if_trained(settings: Settings, model: Callable, convert: Callable) -> tuple[Sequence[str], Callable]:
    """A round's files, and `model` answering with their maps in turn. It takes and gives what `convert` makes."""
    chosen = photographs(settings, "test", 50 if settings.device == "gpu" else 1)
    answers = cycle([convert(photograph_logits(one)[None]) for one in chosen])

    def answer(inputs: Any) -> Any:
        model(inputs)
        return next(answers)

    with paddle.no_grad():  # a whole round to warm up would take a CPU too long
        model(convert(np.zeros((1, 3, 64, 64), np.float32)))
    return [one.path for one in chosen], answer
