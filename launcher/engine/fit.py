"""Gives a config's `auto` keys their values: those of the run that is resumed, or else ones that suit a new run."""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from psenet.configs.loader import load_detector_config
from psenet.configs.loader.auto import FREEZE_STAGES, LAST_STAGE, auto_values, value_at
from psenet.configs.loader.files import RECIPES
from psenet.configs.schema import Config
from psenet.datasets.sources import open_split
from psenet.errors import InputError
from psenet.launcher.engine.job import Request
from psenet.launcher.engine.preflight import Notify, model_shapes
from psenet.launcher.engine.sizing import fit_sizes
from psenet.launcher.inference.loading import open_model
from psenet.launcher.runs.checkpoint import Arrays, Checkpoint
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runtime.placement import Placement
from psenet.models.weights.fitting import last_stage_of

#: The stem and the first stage.
_FROZEN_STAGES = 2
#: The first release's `finetune` had no gap loss, and other values for these.
_RETUNED = (
    "model.detection_head.loss_text.loss_weight",
    "model.detection_head.loss_kernel.loss_weight",
    "model.detection_head.loss_kernel.gap_weight",
    "data.train.final_img_size",
    "data.train.word_crops",
    "train_cfg.lr",
    "train_cfg.ema",
)


def choose_values(request: Request, placement: Placement, notify: Notify) -> dict[str, Any]:
    """Overrides, which fit JSON, that leave no `auto` in the request's config."""
    config = request.config
    if saved := _saved_config(request):
        return auto_values(config, saved) | _as_begun(config, saved)
    records = open_split(config.data, "train", config.train_cfg.seed)
    values = auto_values(config, fit_sizes(config, records, placement))
    if open_keys := values.keys() & {LAST_STAGE, FREEZE_STAGES}:
        backbone = _fit_backbone(config, placement)
        values |= {key: backbone[key] for key in open_keys}
    choices = " ".join(f"{key}={value}" for key, value in values.items())
    notify(f"Fitted to the data and the machine: {choices}. Any of them can be set with -o.")
    return values


def with_values(request: Request, values: dict[str, Any]) -> Request:
    return replace(request, config=load_detector_config(request.config, values))


def _saved_config(request: Request) -> Config | None:
    """That of the run to be resumed. What is wrong with its folder is reported later, under the lock."""
    folders = [request.folder] if request.resume and not request.overwrite else []  # a branch comes before its origin
    for folder in folders + ([RunFolder(request.resume)] if isinstance(request.resume, Path) else []):
        with contextlib.suppress(InputError):
            if isinstance(newest := folder.newest(), Checkpoint):
                return load_detector_config(newest.manifest.config)
    return None


def _as_begun(config: Config, saved: Config) -> dict[str, Any]:
    """A run keeps the recipe's values that it began with, wherever the user has not replaced them."""
    if saved.model.detection_head.loss_kernel.gap_weight:
        return {}
    recipe = load_detector_config(RECIPES / "finetune.py")
    return {key: value_at(saved, key) for key in _RETUNED if value_at(config, key) == value_at(recipe, key)}


def _fit_backbone(config: Config, placement: Placement) -> dict[str, Any]:
    """Only layers that start from one set of trained weights are frozen."""
    backbone, weights = config.model.backbone, _pretrain_weights(config)
    if weights:
        shapes = model_shapes(config.model).items()
        early = {key: shape for key, shape in shapes if key.startswith("backbone.") and ".layer4." not in key}
        thin = last_stage_of(weights) == "thin"
        trained = all(key in weights and weights[key].shape == shape for key, shape in early.items())
    else:
        thin = placement.device == "cpu" and backbone.type != "tiny"
        trained = bool(backbone.pretrained) and backbone.stem == "classic"  # most ImageNet weights have no deep stem
    return {LAST_STAGE: "thin" if thin else "full", FREEZE_STAGES: _FROZEN_STAGES if trained else 0}


def _pretrain_weights(config: Config) -> Arrays:
    with contextlib.suppress(InputError):  # reported when they are loaded
        if pretrain := config.train_cfg.pretrain:
            return open_model(Path(pretrain).expanduser()).weights
    return {}
