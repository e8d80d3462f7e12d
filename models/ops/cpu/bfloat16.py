"""Whether to train in bfloat16 here. oneDNN has other kernels for each kind of processor, so they are tried first."""

import logging
from functools import cache

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F

from psenet.models.ops.cpu import calls, library
from psenet.models.ops.cpu.library import AVX512_BFLOAT16, BFLOAT16, FLOAT32
from psenet.system.tensors import sharing

_log = logging.getLogger(__name__)

#: Rounding flips some ReLUs and maxima, which moves a gradient by about a tenth. A faulty kernel moves it all.
_TOLERANCE = 0.3
_WIDTH = 32
_SHAPES = {
    "stem": (_WIDTH, 3, 7, 7),
    "square": (_WIDTH, _WIDTH, 3, 3),
    "depthwise": (_WIDTH, 1, 3, 3),
    "pointwise": (_WIDTH, _WIDTH, 1, 1),
    "pyramid": (_WIDTH, 3 * _WIDTH, 3, 3),
    "linear": (_WIDTH, _WIDTH),
    "shift": (_WIDTH,),
}


@cache
def is_fast() -> bool:
    if not (library.version() and library.has(AVX512_BFLOAT16)):
        return False
    try:
        if (error := deviation()) < _TOLERANCE:
            return True
        problem = f"is off by {error:.0%}"
    except (RuntimeError, OSError) as refusal:  # Paddle makes the latter of any error in a backward pass
        problem = f"fails ({refusal})"
    _log.warning(f"Warning: this processor has bfloat16, but a trial of it {problem}. float32 is the safe choice.")
    return False


def suits(model: nn.Layer) -> bool:
    """Whether its time goes into wide products. Depthwise and narrow layers wait for memory, and only pay for rounding.

    It goes by the weights and not by a clock, so that each run of a config makes the same choice.
    """
    filters = [
        layer for layer in model.sublayers(include_self=True) if isinstance(layer, nn.Conv2D | nn.Conv2DTranspose)
    ]
    if any(layer._groups > 1 and layer.weight.shape[1] == 1 for layer in filters):
        return False
    matrices = [layer for layer in model.sublayers(include_self=True) if isinstance(layer, nn.Linear)]
    is_wide = [min(layer.weight.shape[:2]) >= _WIDTH for layer in filters]
    return any(is_wide) or any(min(layer.weight.shape) >= 4 * _WIDTH for layer in matrices)


def deviation() -> float:
    """The largest relative error among a small network's result and gradients, against float32."""
    pairs = zip(_trial(BFLOAT16), _trial(FLOAT32), strict=True)
    return float(np.max([np.linalg.norm(found - exact) / np.linalg.norm(exact) for found, exact in pairs]))


def _trial(dtype: np.dtype) -> list[np.ndarray]:
    """It uses no layers, which would draw from Paddle's generator."""
    rng = np.random.default_rng(0)

    def draw(*shape: int, scale: float = 1.0) -> paddle.Tensor:
        return sharing(rng.normal(0, scale, shape).astype(FLOAT32)).clone()

    weights = {name: draw(*shape, scale=np.prod(shape[1:] or 100) ** -0.5) for name, shape in _SHAPES.items()}
    for weight in weights.values():
        weight.stop_gradient = False
    statistics = [draw(_WIDTH, scale=0.1), draw(_WIDTH, scale=0.1) + 1]
    with paddle.set_grad_enabled(True):
        result = calls.call(_network, dtype, draw(2, 3, 44, 60), weights, statistics)
        gradients = paddle.grad(result, list(weights.values()), draw(*result.shape))
    return [tensor.numpy() for tensor in (result, *gradients)]


def _network(
    images: paddle.Tensor, weights: dict[str, paddle.Tensor], statistics: list[paddle.Tensor]
) -> paddle.Tensor:
    """It takes every kind of step that may compute in bfloat16."""

    def normalised(x: paddle.Tensor, training: bool = True) -> paddle.Tensor:
        return F.batch_norm(x, *statistics, None, weights["shift"], training, momentum=1.0)

    stem = F.max_pool2d(F.relu(normalised(F.conv2d(images, weights["stem"], stride=2, padding=3))), 3, 2, 1)
    fine = F.relu(F.conv2d(stem, weights["square"], weights["shift"], padding=1) + stem)
    middle = F.hardswish(normalised(F.conv2d(fine, weights["depthwise"], stride=2, padding=1, groups=_WIDTH)))
    middle = middle * F.hardsigmoid(F.conv2d(F.adaptive_avg_pool2d(middle, 1), weights["pointwise"]))
    coarse = F.relu(
        normalised(F.conv2d(middle, weights["square"], stride=2, padding=1)) + F.avg_pool2d(middle, 3, 2, 1)
    )
    levels = [F.interpolate(level, fine.shape[2:], mode="bilinear") for level in (middle, coarse)]
    joined = normalised(F.conv2d(paddle.concat([fine, *levels], axis=1), weights["pyramid"], padding=1), training=False)
    tokens = F.gelu(F.linear(joined.flatten(2).transpose([0, 2, 1]), weights["linear"], weights["shift"]))
    return paddle.matmul(F.softmax(paddle.matmul(tokens, tokens, transpose_y=True) / _WIDTH), tokens)
