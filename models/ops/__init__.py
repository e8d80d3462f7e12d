"""Layers are plain, and run on any device or in an exported graph. `tune` gives them their fast forms."""

import contextlib
import warnings
from collections.abc import Iterator

from paddle import nn

from psenet.models.ops.cpu import bfloat16, fused, onednn
from psenet.models.ops.layers import PyramidConv, SlicedPyramidConv

# Every BatchNorm says this in training, whatever its settings.
warnings.filterwarnings("ignore", "When training, we now always track global mean and variance")

#: Stands in for a device where the network is to become a graph for that runtime.
PADDLE_INFERENCE = "paddle_inference"


def tune(model: nn.Layer, device: str) -> nn.Layer:
    """Turn `model`, in place, into its fast form for a device such as "cpu" or "gpu".

    Its parameters and their keys stay the same. Any layer but those of `ops.layers` runs as it is.
    """
    for layer in model.sublayers(include_self=True):
        if device == "cpu" and onednn.version():
            fused.fuse(layer)
        elif device in ("cpu", PADDLE_INFERENCE) and type(layer) is PyramidConv:
            layer.__class__ = SlicedPyramidConv
    return model


@contextlib.contextmanager
def autocast(precision: str | None) -> Iterator[None]:
    """With "bfloat16", layers that are tuned for a CPU compute in that type, forward and later backward.

    Their weights, gradients and results stay float32, as does every other layer.
    """
    token = fused.precision.set(onednn.BFLOAT16 if precision == "bfloat16" else onednn.FLOAT32)
    try:
        yield
    finally:
        fused.precision.reset(token)


def has_fast_bfloat16() -> bool:
    """Whether the CPU has instructions for it, up to ONEDNN_MAX_CPU_ISA, and a trial of them agrees with float32."""
    return bfloat16.is_fast()
