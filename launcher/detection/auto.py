"""Chooses the `auto` keys from a run's words, weights and machine. Nothing is timed, so the choice repeats."""

import contextlib
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from psenet.configs.loader.auto import FREEZE_STAGES, LAST_STAGE, auto_values, value_at, with_values
from psenet.configs.schema import Config, TrainData
from psenet.datasets.loading.order import FINAL_SHARE, SampleOrder
from psenet.datasets.records import Records
from psenet.datasets.sources import Reader, open_split
from psenet.datasets.text_sizes import TextSizes, measure_text
from psenet.errors import InputError
from psenet.launcher.detection.task import TextDetection
from psenet.launcher.engine.budget import EVALUATIONS
from psenet.launcher.engine.start import model_shapes
from psenet.launcher.runs.saved_model import open_model
from psenet.launcher.runtime.accelerators import Placement
from psenet.models.weights.fitting import last_stage_of
from psenet.system.machine import usable_cores

_log = logging.getLogger(__name__)

#: The median height to give words, and the least for the lowest tenth of them, in pixels.
_TEXT_HEIGHT, _LOW_TEXT_HEIGHT = 24, 12
#: Enlarging an image further shows nothing new.
_MAX_ZOOM = 2
_SHORT_SIZES = (64, 2560)
#: A crop is this many times the extent of all but the longest quarter of the words, within the device's range.
_CROP_MARGIN = 1.5
_CPU_CROPS, _GPU_CROPS = (128, 320), (512, 736)
#: What a core or a GPU trains on in about half an hour, in pixels of crops. That of a GPU is an estimate.
_CORE_BUDGET, _GPU_BUDGET = 320e6, 30e9
#: Fewer words need fewer steps, down to what a fresh neck and head need.
_CROPS_PER_WORD, _MIN_STEPS = 20, 600
#: The stem and the first stage.
_FROZEN_STAGES = 2


def choose_values(config: Config, placement: Placement, read: Reader | None = None) -> dict[str, Any]:
    """A value for each `auto` key of a new run."""
    records = open_split(config.data, "train", config.train_cfg.seed, read)
    values = auto_values(config, fit_sizes(config, records, placement))
    if open_keys := values.keys() & {LAST_STAGE, FREEZE_STAGES}:
        backbone = _fit_backbone(config, placement)
        values |= {key: backbone[key] for key in open_keys}
    choices = " ".join(f"{key}={value}" for key, value in values.items())
    _log.info(f"Fitted to the data and the machine: {choices}. Any of them can be set with -o.")
    return values


def fit_sizes(config: Config, records: Records, placement: Placement) -> Config:
    """Fill in those that are `auto`. Each choice sees the ones before it, or what the user gave in their place."""
    order = SampleOrder(len(records), config.data.batch_size, config.train_cfg.seed, records.weights())
    values: dict[str, int] = {}

    def settle(key: str, value: int) -> int:
        return values.setdefault(key, int(value)) if key in config.auto else value_at(config, key)

    if (text := measure_text(records)) and order.steps_per_epoch:  # else checking the data will say what is wrong
        short_size = settle("data.train.short_size", _short_size(text))
        settle("data.val.short_size", short_size)
        settle("data.test.short_size", short_size)
        crop = settle("data.train.img_size", _crop(text, short_size, placement))
        train = replace(config.data.train, short_size=short_size, img_size=crop)
        epochs = settle("train_cfg.epoch", _epochs(text, train, order, placement))
        settle("train_cfg.eval_every", math.ceil(epochs / EVALUATIONS))
    return with_values(config, values)


def _short_size(text: TextSizes) -> int:
    low, median = np.percentile(text.heights, (10, 50))
    wanted = max(_TEXT_HEIGHT / median, _LOW_TEXT_HEIGHT / low)
    return _whole_strides(min(wanted, _MAX_ZOOM * np.median(text.short_sides)), *_SHORT_SIZES)


def _crop(text: TextSizes, short_size: int, placement: Placement) -> int:
    wanted = _CROP_MARGIN * np.percentile(text.extents, 75) * short_size
    return min(_whole_strides(wanted, *(_CPU_CROPS if placement.accelerator.is_host else _GPU_CROPS)), short_size)


def _epochs(text: TextSizes, train: TrainData, order: SampleOrder, placement: Placement) -> int:
    pixels = (1 - FINAL_SHARE) * train.img_size**2 + FINAL_SHARE * train.final_crop**2
    crops = min(_budget(placement) / pixels, _CROPS_PER_WORD * text.words)
    return max(round(crops / order.batch_size / order.steps_per_epoch), math.ceil(_MIN_STEPS / order.steps_per_epoch))


def _budget(placement: Placement) -> float:
    """In pixels. A CPU rank's further threads gain far less than further ranks do."""
    if not placement.accelerator.is_host:
        return _GPU_BUDGET * placement.ranks
    cores = min(placement.threads, usable_cores() / placement.local_ranks)
    return _CORE_BUDGET * placement.ranks * min(cores, math.sqrt(cores))


def _fit_backbone(config: Config, placement: Placement) -> dict[str, Any]:
    """Only layers that start from one set of trained weights are frozen."""
    backbone, weights = config.model.backbone, {}
    with contextlib.suppress(InputError):  # reported when they are loaded
        if pretrain := config.train_cfg.pretrain:
            weights = open_model(Path(pretrain).expanduser()).weights
    if weights:
        shapes = model_shapes(TextDetection(config)).items()
        early = {key: shape for key, shape in shapes if key.startswith("backbone.") and ".layer4." not in key}
        thin = last_stage_of(weights) == "thin"
        trained = all(key in weights and weights[key].shape == shape for key, shape in early.items())
    else:
        thin = placement.accelerator.is_host and backbone.type.startswith("resnet")
        trained = bool(backbone.pretrained) and backbone.stem == "classic"  # most ImageNet weights have no deep stem
    return {LAST_STAGE: "thin" if thin else "full", FREEZE_STAGES: _FROZEN_STAGES if trained else 0}


def _whole_strides(pixels: float, least: int, most: int) -> int:
    return min(max(32 * round(pixels / 32), least), most)
