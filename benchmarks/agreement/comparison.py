"""One training step of a network, plain and tuned, and how far apart the two may be."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F

from psenet.datasets.loading.seeding import seed_all
from psenet.models import ops

#: Plain Paddle's sensitivity is what changes when each input moves by about this share, a few roundings of float32.
_NUDGE = 1e-6
#: The worst of so many counts. One that tips a ReLU over changes a small map's gradient a hundred times as much.
NUDGES = 4
#: The tuned step rounds differently in every layer, so it may differ by this many times the sensitivity.
_MARGIN = 10
#: Beyond this, a wrong gradient could pass for rounding.
_WIDEST_LIMIT = 0.5
#: A gradient under this share of the whole may be all rounding, like that of a bias before BatchNorm.
_FAINT = 1e-3


@dataclass(frozen=True)
class Step:
    loss: float
    gradients: dict[str, np.ndarray]
    seconds: float


@dataclass(frozen=True)
class Difference:
    """Each as a share of the plain step's value. `gradient` is the distance between the whole gradients."""

    loss: float
    norm: float
    gradient: float
    #: The largest such distance for one parameter, which the whole can hide.
    parameter: float


@dataclass(frozen=True)
class Comparison:
    found: Difference
    limit: Difference
    plain_seconds: float
    tuned_seconds: float

    @property
    def agrees(self) -> bool:
        """A NaN does not."""
        return all(getattr(self.found, name) <= limit for name, limit in vars(self.limit).items())


def compare(build: Callable[[], nn.Layer], shape: Sequence[int]) -> Comparison:
    """Each side's last step is the timed one. That of the tuned side, whose caches are full, is the one judged."""
    seed_all(0)
    model = build()
    model.train()
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal(shape, np.float32)
    plain = _step(model, inputs)
    differences = []
    for _ in range(NUDGES):
        nudged = _step(model, inputs * (1 + _NUDGE * rng.standard_normal(shape, np.float32)))
        differences.append(_difference(nudged, plain))
    sensitivity = max(differences, key=lambda difference: difference.gradient)
    limit = Difference(
        loss=1e-4 + _MARGIN * sensitivity.loss,
        norm=1e-3 + sensitivity.gradient,  # a single nudge may leave the norm alone by chance
        gradient=min(0.01 + _MARGIN * sensitivity.gradient, _WIDEST_LIMIT),
        parameter=0.02 + _MARGIN * sensitivity.parameter,
    )
    ops.tune(model, "cpu")
    _step(model, inputs[::-1].copy())
    tuned = _step(model, inputs)
    return Comparison(_difference(tuned, plain), limit, nudged.seconds, tuned.seconds)


def _step(model: nn.Layer, inputs: np.ndarray) -> Step:
    """The loss is a cross-entropy on each output. Its labels and the dropout are the same at every call."""
    seed_all(1)
    rng = np.random.default_rng(1)
    start = time.perf_counter()
    outputs = model(paddle.to_tensor(inputs))
    losses = []
    for logits in outputs if isinstance(outputs, list | tuple) else [outputs]:
        labels = rng.integers(logits.shape[1], size=(len(logits), 1, *logits.shape[2:]))
        losses.append(F.cross_entropy(logits, paddle.to_tensor(labels), axis=1))
    loss = paddle.add_n(losses)
    loss.backward()
    seconds = time.perf_counter() - start
    gradients = {name: np.array(one.grad) for name, one in model.named_parameters() if one.grad is not None}
    model.clear_gradients(set_to_zero=False)
    return Step(loss.item(), gradients, seconds)


def _difference(step: Step, plain: Step) -> Difference:
    """A gradient that one side lacks counts as zeros."""
    names = step.gradients.keys() | plain.gradients.keys()
    distances = {name: _norm(step.gradients.get(name, 0) - plain.gradients.get(name, 0)) for name in names}
    norm, plain_norm = (math.hypot(*map(_norm, one.gradients.values())) for one in (step, plain))
    sizes = {name: max(_norm(plain.gradients.get(name, 0)), _FAINT * plain_norm) for name in names}
    return Difference(
        loss=abs(step.loss / plain.loss - 1),
        norm=abs(norm / plain_norm - 1),
        gradient=math.hypot(*distances.values()) / plain_norm,
        parameter=max(distances[name] / sizes[name] for name in names),
    )


def _norm(array: np.ndarray) -> float:
    return math.sqrt(np.square(array).sum(dtype=np.float64))
