"""Layers are plain, and run on any device or in an exported graph. `tune` gives them their fast forms."""

import warnings

from paddle import nn

from psenet.models.ops import cpu
from psenet.models.ops.layers import PyramidConv, SlicedPyramidConv

# Every BatchNorm says this in training, whatever its settings.
warnings.filterwarnings("ignore", "When training, we now always track global mean and variance")

#: Stands in for a device where the network is to become a graph for that runtime.
PADDLE_INFERENCE = "paddle_inference"
#: For each device, the subclass that takes the place of a plain layer.
_FAST_FORMS = {"cpu": cpu.FAST_FORMS, PADDLE_INFERENCE: {PyramidConv: SlicedPyramidConv}}


def tune(model: nn.Layer, device: str) -> nn.Layer:
    """Turn `model`, in place, into its fast form for a device such as "cpu" or "gpu".

    Its parameters and their keys stay the same. Any layer but those of `ops.layers` runs as it is.
    """
    forms = _FAST_FORMS.get(device, {})
    for layer in model.sublayers(include_self=True):
        if form := forms.get(type(layer)):
            layer.__class__ = form
    return model
