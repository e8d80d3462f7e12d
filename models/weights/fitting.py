"""Match weights to a model by key and shape, and say what happened. Paddle itself would only warn."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from psenet.errors import CheckpointError

Shape = tuple[int, ...]


class Mismatch(NamedTuple):
    key: str
    found: Shape
    wanted: Shape

    def __str__(self) -> str:
        return f"{self.key} is {list(self.found)} but the model has {list(self.wanted)}"


@dataclass(frozen=True, kw_only=True)
class Fit:
    source: str
    #: The weights that fit, as float32 under the model's keys.
    arrays: dict[str, np.ndarray]
    #: The model's keys for which the source has nothing.
    missing: tuple[str, ...]
    mismatched: tuple[Mismatch, ...]
    #: The source's keys for which the model has no place.
    unused: tuple[str, ...]
    advice: str = ""

    def report(self) -> str:
        """A few short lines on what was and wasn't loaded."""
        fresh = sorted([*self.missing, *(mismatch.key for mismatch in self.mismatched)])
        lines = [f"Loaded {len(self.arrays)} of {len(self.arrays) + len(fresh)} tensors from {self.source}."]
        if fresh:
            lines.append(f"Starting fresh: {_some(_layers(fresh), 10)}.")
        if self.mismatched:
            lines.append(f"Shapes differ: {_some(self.mismatched, 1)}.")
        if self.unused:
            lines.append(f"Not used: {_some(_layers(self.unused), 4)}.")
        if self.advice:
            lines.append(self.advice)
        return "\n  ".join(lines)


def fit_weights(shapes: Mapping[str, Shape], weights: Mapping[str, np.ndarray], source: str) -> Fit:
    """Pick the `weights` that have a place among a model's `shapes`. `source` names them in messages."""
    arrays, mismatched = {}, []
    for key, shape in shapes.items():
        if key not in weights:
            continue
        if weights[key].shape == tuple(shape):
            arrays[key] = weights[key].astype(np.float32, copy=False)
        else:
            mismatched.append(Mismatch(key, weights[key].shape, tuple(shape)))
    if not arrays:
        evidence = (
            _some(mismatched, 2)
            or f"it has {_some(list(weights), 2) or 'no arrays'}, and the model has {_some(list(shapes), 2)}"
        )
        raise CheckpointError(
            f"{source}: nothing in it fits the model: {evidence}. "
            "Give weights that were made for the config's model section."
        )
    return Fit(
        source=source,
        arrays=arrays,
        missing=tuple(key for key in shapes if key not in weights),
        mismatched=tuple(mismatched),
        unused=tuple(key for key in weights if key not in shapes),
    )


def last_stage_of(weights: Mapping[str, np.ndarray]) -> str:
    """The `model.backbone.last_stage` that a detector's weights have. A thin one is narrower than the stage before."""
    third, last = (len(weights.get(f"backbone.layer{stage}.0.conv1.weight", ())) for stage in (3, 4))
    return "thin" if 0 < last < third else "full"


def has_layout(weights: Mapping[str, np.ndarray]) -> bool:
    """Whether a detector's weights have the maps of `model.detection_head.layout`."""
    return "det_head.layout.weight" in weights


def small_resnet_of(weights: Mapping[str, np.ndarray]) -> str:
    """The `model.backbone.type` of a ResNet-10's weights, and for any others that of a ResNet-18."""
    first, second = (f"backbone.layer2.{block}.conv1.weight" in weights for block in (0, 1))
    return "resnet10" if first and not second else "resnet18"


def _layers(keys: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(key.rsplit(".", 1)[0] for key in keys))


def _some(items: Sequence[object], limit: int) -> str:
    listed = ", ".join(map(str, items[:limit]))
    return f"{listed} and {len(items) - limit} more" if len(items) > limit else listed
