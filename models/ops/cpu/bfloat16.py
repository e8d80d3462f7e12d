"""Whether to train in bfloat16 here. oneDNN has other kernels for each kind of processor, so they are tried first."""

import logging
from functools import cache

import numpy as np

from psenet.models.ops.cpu import kernels, onednn
from psenet.models.ops.cpu.onednn import BFLOAT16, FLOAT32
from psenet.models.ops.cpu.tape import Gradient, Tape, Value

_log = logging.getLogger(__name__)

#: Rounding flips some ReLUs and maxima, which moves a gradient by about a tenth. A faulty kernel moves it all.
_TOLERANCE = 0.3
_WIDTH = 32


@cache
def is_fast() -> bool:
    if not (onednn.version() and onednn.has_bfloat16_instructions()):
        return False
    try:
        if (error := deviation()) < _TOLERANCE:
            return True
        problem = f"is off by {error:.0%}"
    except RuntimeError as refusal:
        problem = f"fails ({refusal})"
    _log.warning(f"Warning: this processor has bfloat16, but a trial of it {problem}. float32 is the safe choice.")
    return False


def deviation() -> float:
    """The largest relative error among a small network's result and gradients, against float32."""
    pairs = zip(_trial(BFLOAT16), _trial(FLOAT32), strict=True)
    return float(np.max([np.linalg.norm(found - exact) / np.linalg.norm(exact) for found, exact in pairs]))


def _trial(dtype: np.dtype) -> list[np.ndarray]:
    """Takes every kind of step that a detector takes. It uses no layers, which would draw from Paddle's generator."""
    rng, tape, parameters = np.random.default_rng(0), Tape(dtype), []

    def draw(*shape: int, scale: float = 1.0) -> np.ndarray:
        return rng.normal(0, scale, shape).astype(FLOAT32)

    def parameter(array: np.ndarray) -> Value:
        parameters.append(Value(array, Gradient()))
        return parameters[-1]

    def convolve(inputs: list[Value], side: int, stride: int = 1, outputs: int = _WIDTH, **options: object) -> Value:
        channels = [x.array.shape[1] for x in inputs]
        weight = parameter(draw(outputs, sum(channels), side, side, scale=(sum(channels) * side**2) ** -0.5))
        filter = onednn.Filter(weight.array, draw(outputs, scale=0.1), stride)
        kernel = kernels.ConvolutionByLevel(filter, channels) if inputs[1:] else kernels.Convolution(filter)
        return tape.convolve(inputs, kernel, weight, **options)  # type: ignore[arg-type]

    def normalise(x: Value, stored: bool = False, relu: bool = True) -> Value:
        scale, shift = parameter(np.ones(_WIDTH, FLOAT32)), parameter(draw(_WIDTH, scale=0.1))
        norm = onednn.Norm(scale.array, shift.array, draw(_WIDTH, scale=0.1), scale.array.copy(), 1e-5, stored, relu)
        return tape.normalise(x, norm, scale, shift)

    stem = tape.max_pool(normalise(convolve([Value(draw(2, 3, 44, 60))], 7, 2)), onednn.Window(3, 2))
    fine = convolve([stem], 3, plus=stem, relu=True)
    coarse = tape.add(normalise(convolve([fine], 3, 2), relu=False), convolve([fine], 1, 2), relu=True, overwrite=True)
    fine = tape.add(tape.upsample(coarse, fine.array.shape[2:]), fine)
    logits = convolve([normalise(convolve([fine, coarse], 3), stored=True)], 1, outputs=7, dtype=FLOAT32)
    assert logits.gradient
    logits.gradient.add(draw(*logits.array.shape))
    tape.backward()
    return [logits.array, *(np.asarray(x.gradient.take()) for x in parameters if x.gradient)]
