"""Layers are plain, and run on any device or in an exported graph. `tune` gives them their fast forms."""

import warnings

from paddle import nn

from psenet.models.ops import cpu

# Every BatchNorm says this in training, whatever its settings.
warnings.filterwarnings("ignore", "When training, we now always track global mean and variance")

#: For each device, the subclass that takes the place of a plain layer.
_FAST_FORMS = {"cpu": cpu.FAST_FORMS}


def tune(model: nn.Layer, device: str) -> nn.Layer:
    """Turn `model`, in place, into its fast form for eager use on a device such as "cpu" or "gpu".

    Its parameters and their keys stay the same. Any layer but those of `ops.layers` runs as it is.
    """
    forms = _FAST_FORMS.get(device, {})
    for layer in model.sublayers(include_self=True):
        if form := forms.get(type(layer)):
            layer.__class__ = form
    return model
