"""ImageNet weights for a backbone: where they come from, and how their keys become ours."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from psenet.configs.schema import BackboneConfig
from psenet.errors import CheckpointError, ConfigError, InputError
from psenet.models.weights import hub
from psenet.models.weights.files import read_weights
from psenet.models.weights.fitting import Fit, Shape, fit_weights, last_stage_of

_PREFIX = "backbone."
_BEYOND_BACKBONE = ("fc", "fpn", "det_head", "probability", "threshold")
_DEEP_STEM_REPOSITORIES = {"resnet50": "timm/resnet50s.gluon_in1k", "resnet101": "timm/resnet101s.gluon_in1k"}
#: These take the first block of each stage from a deeper network.
_CUT_FROM = {"resnet10": "resnet18"}
#: timm keeps a deep stem in one Sequential, apart from its last BatchNorm.
_DEEP_STEM_LAYERS = {
    "conv1.0": "conv1",
    "conv1.1": "bn1",
    "conv1.3": "conv2",
    "conv1.4": "bn2",
    "conv1.6": "conv3",
    "bn1": "bn3",
}
_STATISTICS = {"running_mean": "_mean", "running_var": "_variance"}


def fit_backbone(config: BackboneConfig, shapes: Mapping[str, Shape]) -> Fit:
    """Fetch what `config.pretrained` names, and fit it to the backbone among a whole detector's `shapes`."""
    source, path = _named(config.pretrained) if isinstance(config.pretrained, str) else _default(config)
    wanted = {key: shape for key, shape in shapes.items() if key.startswith(_PREFIX)}
    if config.is_custom:  # the file has the class's own keys, or those of a whole detector
        own = {key if key in wanted else _PREFIX + key: array for key, array in read_weights(path).items()}
        return fit_weights(wanted, own, source)
    weights = _rename(read_weights(path))
    if config.last_stage == "thin" and last_stage_of(weights) == "full":  # a choice, and so no misfit to report
        weights = {key: array for key, array in weights.items() if not key.startswith(f"{_PREFIX}layer4.")}
    if config.type in _CUT_FROM:
        weights = {key: array for key, array in weights.items() if not re.search(r"\.layer\d\.[1-9]", key)}
    fit = _without_orphans(fit_weights(wanted, weights, source))
    if not fit.arrays:
        raise CheckpointError(
            f"{source}: none of its convolutions fits a {config.type}. Set model.backbone.type to match it."
        )
    for key, found, _ in fit.mismatched:
        if key == f"{_PREFIX}conv1.weight":
            stem = "classic" if found[-1] == 7 else "deep"
            return replace(fit, advice=f"These weights have a {stem} stem: try -o model.backbone.stem={stem}.")
    return fit


def _named(name: str) -> tuple[str, Path]:
    path = Path(name).expanduser()
    is_repository = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and path.suffix not in (
        ".pdparams",
        ".safetensors",
    )
    return name, hub.fetch(name) if is_repository and not path.is_file() else path


def _default(config: BackboneConfig) -> tuple[str, Path]:
    if config.type == "tiny":
        raise ConfigError(
            "model.backbone.pretrained: True, but the tiny backbone has no ImageNet weights. "
            "Set it to False, or choose a ResNet."
        )
    if config.stem == "deep":
        original = Path("pretrained", f"{config.type}-imagenet.pdparams")  # where the original looks
        if original.is_file():
            return str(original), original
        if repository := _DEEP_STEM_REPOSITORIES.get(config.type):
            with suppress(InputError):  # the plain ResNet fits all but the first few layers
                return _named(repository)
    return _named(f"timm/{_CUT_FROM.get(config.type, config.type)}.a1_in1k")


def _rename(weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Give our keys to a ResNet of timm, torchvision or Paddle, or to a whole detector's backbone."""
    layers = _DEEP_STEM_LAYERS if "conv1.6.weight" in weights else {}
    renamed = {}
    for key, array in weights.items():
        layer, _, name = key.removeprefix(_PREFIX).rpartition(".")
        if layer.partition(".")[0] not in _BEYOND_BACKBONE and name != "num_batches_tracked":
            renamed[f"{_PREFIX}{layers.get(layer, layer)}.{_STATISTICS.get(name, name)}"] = array
    return renamed


def _without_orphans(fit: Fit) -> Fit:
    """Leave out each BatchNorm whose convolution starts fresh: its statistics describe other filters."""
    orphans = [key for key in fit.arrays if _convolution(key) not in fit.arrays]
    arrays = {key: array for key, array in fit.arrays.items() if key not in orphans}
    return replace(fit, arrays=arrays, missing=(*orphans, *fit.missing))


def _convolution(key: str) -> str:
    """The key of the convolution that feeds the BatchNorm of `key`. A convolution gives its own."""
    layer = key.rpartition(".")[0]
    return layer.replace(".bn", ".conv").replace("downsample.1", "downsample.0") + ".weight"
