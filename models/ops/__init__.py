"""Layers are plain, and run on any device or in an exported graph. On a CPU, `tune` makes any model fast."""

import contextlib
import warnings
from collections.abc import Iterator

import numpy as np
from paddle import nn

from psenet.models.ops.cpu import bfloat16, calls, library
from psenet.models.ops.layers import PyramidConv, SlicedPyramidConv

# Every BatchNorm says this in training, whatever its settings.
warnings.filterwarnings("ignore", "When training, we now always track global mean and variance")

#: Stands in for a device where the network is to become a graph for that runtime.
PADDLE_INFERENCE = "paddle_inference"


def tune(model: nn.Layer, device: str, *, fast: bool = True, precision: str | None = None) -> nn.Layer:
    """Ready `model`, in place, for a device such as "cpu" or "gpu". Its classes, parameters and keys stay the same.

    Without `fast` it runs in Paddle alone. `precision` holds outside `autocast`.
    """
    if device == "cpu" and fast and library.version():
        calls.tune(model, _dtype(precision))
    elif device in ("cpu", PADDLE_INFERENCE):
        calls.untune(model)
        for layer in model.sublayers(include_self=True):
            if type(layer) is PyramidConv:
                layer.__class__ = SlicedPyramidConv
    return model


def untune(model: nn.Layer) -> None:
    """Its calls are Paddle's own again."""
    calls.untune(model)


def tune_all(precision: str | None = None) -> None:
    """Every layer that this process calls on a CPU, for a program whose models we never see."""
    if library.version():
        calls.tune_all(_dtype(precision))


@contextlib.contextmanager
def autocast(precision: str | None) -> Iterator[None]:
    """With "bfloat16", models that are tuned for a CPU take their products in that type, forward and later backward.

    Their weights, gradients and results stay float32, as does all that runs in Paddle.
    """
    token = calls.precision.set(_dtype(precision))
    try:
        yield
    finally:
        calls.precision.reset(token)


def has_fast_bfloat16() -> bool:
    """Whether the CPU has instructions for it, up to ONEDNN_MAX_CPU_ISA, and a trial of them agrees with float32."""
    return bfloat16.is_fast()


def _dtype(precision: str | None) -> np.dtype:
    return library.BFLOAT16 if precision == "bfloat16" else library.FLOAT32
