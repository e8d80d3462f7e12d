"""Chooses the `auto` keys from a run's words, weights and machine. Nothing is timed, so the choice repeats."""

import contextlib
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from psenet.configs.loader.auto import (
    BACKBONE,
    EMA_WARMUP,
    EPOCH,
    EVAL_EVERY,
    FREEZE_STAGES,
    GENERATED_PAGES,
    HOLDOUT_SHARE,
    LAST_STAGE,
    LAYOUT,
    LR,
    PRETRAIN,
    UNIT,
    auto_keys,
    fill_auto,
    value_at,
    with_value,
)
from psenet.configs.schema import BackboneConfig, Config, TrainData
from psenet.configs.schema.data import PER_IMAGE, USUAL_HOLDOUT
from psenet.configs.schema.training import AUTO
from psenet.datasets.loading.order import FINAL_SHARE, SampleOrder
from psenet.datasets.records import Records
from psenet.datasets.sources import Reader, open_source, select_split
from psenet.datasets.sources.with_generated import with_generated
from psenet.datasets.text_sizes import TextSizes, measure_text
from psenet.detection.inference import builtin
from psenet.detection.inference.saved_detector import open_detector
from psenet.detection.task import TextDetection
from psenet.detection.units import unit_of
from psenet.errors import InputError
from psenet.launcher.engine.task import model_shapes
from psenet.launcher.runs.checkpoint import Arrays
from psenet.launcher.runs.stores import Need, store_at
from psenet.launcher.runtime.placement import Placement
from psenet.models.families import family_of
from psenet.models.weights.fitting import has_layout, last_stage_of, small_resnet_of
from psenet.system.machine import usable_cores

_log = logging.getLogger(__name__)

#: The median height to give words, and the least for the lowest tenth of them, in pixels.
_TEXT_HEIGHTS = (24, 12)
#: For each stride of the logits, the heights that are not worth enlarging an image for.
_ENOUGH_HEIGHTS = {1: (13, 8), 2: (18, 11), 4: _TEXT_HEIGHTS}
#: Enlarging an image further shows nothing new.
_MAX_ZOOM = 2
_SHORT_SIZES = (64, 2560)
#: A crop is this many times the extent of all but the longest quarter of the words, within the device's range.
_CROP_MARGIN = 1.5
_CPU_CROPS, _GPU_CROPS = (128, 320), (512, 736)
#: What a core or a GPU trains on in about half an hour, in pixels of crops. That of a GPU is an estimate.
_CORE_BUDGET, _GPU_BUDGET = 320e6, 30e9
#: Fewer words need fewer steps, down to what a fresh neck and head need.
_CROPS_PER_WORD, _MIN_STEPS = 20, 300
#: The stem and the first stage.
_FROZEN_STAGES = 2
#: Images with this many words, on average, are pages. A ResNet-10 finds print as well as a ResNet-18 does.
_WORDS_OF_A_PAGE = 50
#: How many times a run validates.
_EVALUATIONS = 3
#: On fewer images, a start that knows the layout is only nudged. Each counts for too much to be held out.
_FEW_IMAGES, _FEWEST_TO_SPARE = 40, 10
#: From such a start, with few images and with many, and from any other. Generated pages keep what it knew, and so
#: does an average that begins with its weights.
_ADAPTING = {
    "data.train.short_size": PER_IMAGE,
    "data.train.img_size": 160,
    LR: 1e-3,
    GENERATED_PAGES: 0.5,
    EMA_WARMUP: False,
}
_LEAST_EPOCHS, _IMAGES_PER_EPOCH = 2, 4
_RETRAINING = {GENERATED_PAGES: 0.1}
_USUAL = {LR: 2e-3, EMA_WARMUP: True, GENERATED_PAGES: 0.0, HOLDOUT_SHARE: USUAL_HOLDOUT}
#: For data with no words to measure.
_UNFITTED = {"data.train.short_size": 736, "data.train.img_size": 256, EPOCH: 20, EVAL_EVERY: 4}


def fit_unit(config: Config, read: Reader | None = None) -> Config:
    unit = unit_of(open_source(config.data.train, "data.train", read=read))
    if unit == "lines":
        _log.info("The labels outline lines, so the model will find lines. If they are words, add -o model.unit=words.")
    return with_value(config, UNIT, unit)


def fit_config(config: Config, placement: Placement, read: Reader | None = None) -> Config:
    """Give each `auto` key a value."""
    keys = auto_keys(config)
    config = fit_to(config, open_source(config.data.train, "data.train", read=read), placement)
    choices = " ".join(f"{key}={value_at(config, key)}" for key in keys)
    _log.info(f"Fitted to the data and the machine: {choices}. Any of them can be set with -o.")
    return config


def fit_to(config: Config, source: Records, placement: Placement) -> Config:
    """`source` has all the training images, with those that are to be held out."""
    images = len(source.real_indices())
    if {BACKBONE, LAST_STAGE, LAYOUT, PRETRAIN, FREEZE_STAGES} & {*auto_keys(config)}:
        config = fill_auto(config, _fit_backbone(config, placement, _are_pages(source) and images >= _FEW_IMAGES))
    if config.model.detection_head.layout is True and config.train_cfg.pretrain:
        if images < _FEW_IMAGES and _starts_whole(config):
            config = fill_auto(config, _ADAPTING | {EPOCH: _LEAST_EPOCHS + images // _IMAGES_PER_EPOCH})
            config = fill_auto(config, {HOLDOUT_SHARE: 0.0 if images < _FEWEST_TO_SPARE else AUTO})
        config = fill_auto(config, _RETRAINING)
    config = fill_auto(config, _USUAL)
    records = select_split(source, config.data, "train", config.train_cfg.seed)
    return fit_sizes(config, with_generated(records, config.data.train), placement)


def fit_sizes(config: Config, records: Records | None, placement: Placement) -> Config:
    """Fill in the sizes and the length. Each choice sees the ones before it, or what the user gave in their place."""
    if records:
        config = _fit_to_words(config, records, placement)
    config = fill_auto(config, _UNFITTED)
    short_size = config.data.train.short_size
    return fill_auto(config, {"data.val.short_size": short_size, "data.test.short_size": short_size})


def _fit_to_words(config: Config, records: Records, placement: Placement) -> Config:
    order = SampleOrder(len(records), config.data.batch_size, config.train_cfg.seed, records.weights())
    text = measure_text(records)
    if not (text and order.steps_per_epoch):  # checking the data will say what is wrong
        return config
    stride = family_of(config.model).stride(config.model)
    config = fill_auto(config, {"data.train.short_size": _short_size(text, stride)})
    config = fill_auto(config, {"data.train.img_size": _crop(text, config.data.train.short_size, placement)})
    config = fill_auto(config, {EPOCH: _epochs(text, config.data.train, order, placement)})
    options = config.train_cfg
    epochs = math.inf if options.max_steps is None else options.max_steps / order.steps_per_epoch
    if isinstance(options.epoch, int | float):
        epochs = min(epochs, options.epoch)
    if epochs == math.inf:  # a budget sets the length
        return config
    return fill_auto(config, {EVAL_EVERY: math.ceil(epochs / _EVALUATIONS)})


def _short_size(text: TextSizes, stride: int) -> int:
    heights, native = np.percentile(text.heights, (50, 10)), np.median(text.short_sides)
    least, best = (np.max(np.divide(wanted, heights)) for wanted in (_ENOUGH_HEIGHTS[stride], _TEXT_HEIGHTS))
    return _whole_strides(min(np.clip(native, least, best), _MAX_ZOOM * native), *_SHORT_SIZES)


def _crop(text: TextSizes, setting: int | str, placement: Placement) -> int:
    short_size = setting if isinstance(setting, int) else _short_size(text, stride=4)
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


def _are_pages(records: Records) -> bool:
    text = measure_text(records)
    return text is not None and text.words >= _WORDS_OF_A_PAGE * len(records.real_indices())


def _fit_backbone(config: Config, placement: Placement, pages: bool) -> dict[str, Any]:
    """A CPU gets a light one. Only our own layers that start from one set of trained weights are frozen."""
    backbone = config.model.backbone
    pretrain = None if config.train_cfg.pretrain == AUTO else config.train_cfg.pretrain
    shape = {BACKBONE: "resnet18", LAST_STAGE: "full"}
    if placement.accelerator.is_host and backbone.type.startswith(("resnet", AUTO)):
        shape = {BACKBONE: "resnet10" if pages else "resnet18", LAST_STAGE: "thin"}
        if config.train_cfg.pretrain == AUTO and _is_part_of_builtin(fill_auto(config, shape).model.backbone):
            return {
                **shape,
                PRETRAIN: builtin.NAME,
                FREEZE_STAGES: _FROZEN_STAGES,
                LAYOUT: has_layout(builtin.read_builtin().weights),
            }
    weights = _weights_of(pretrain) if pretrain else {}
    if weights:
        shape = {BACKBONE: small_resnet_of(weights), LAST_STAGE: last_stage_of(weights)}
        shapes = model_shapes(TextDetection(fill_auto(config, {**shape, FREEZE_STAGES: 0}))).items()
        early = {key: shape for key, shape in shapes if key.startswith("backbone.") and ".layer4." not in key}
        trained = all(key in weights and weights[key].shape == shape for key, shape in early.items())
    else:
        trained = bool(backbone.pretrained) and backbone.stem == "classic"  # most ImageNet weights have no deep stem
    frozen = _FROZEN_STAGES if trained and not backbone.is_custom else 0
    return {**shape, PRETRAIN: pretrain, FREEZE_STAGES: frozen, LAYOUT: has_layout(weights)}


def _weights_of(pretrain: str) -> Arrays:
    with contextlib.suppress(InputError):  # reported when they are loaded
        return open_detector(store_at(Path(pretrain).expanduser()).fetch(Need.MODEL)).weights
    return {}


def _starts_whole(config: Config) -> bool:
    """A layer that starts fresh needs more than a nudge."""
    weights = _weights_of(str(config.train_cfg.pretrain))
    shapes = model_shapes(TextDetection(config))
    return all(key in weights and weights[key].shape == shape for key, shape in shapes.items())


def _is_part_of_builtin(backbone: BackboneConfig) -> bool:
    """Also false where the user has asked for other starting weights, or for none."""
    whole = BackboneConfig(type="resnet18", stem="classic", last_stage="thin", pretrained=True)
    return backbone in (whole, replace(whole, type="resnet10"))


def _whole_strides(pixels: float, least: int, most: int) -> int:
    return min(max(32 * round(float(pixels) / 32), least), most)
