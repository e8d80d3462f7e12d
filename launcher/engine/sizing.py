"""Chooses a run's scale, crop and length from its words and its machine. Nothing is timed, so the choice repeats."""

import math
from dataclasses import replace

import numpy as np

from psenet.configs.loader import load_detector_config
from psenet.configs.loader.auto import value_at
from psenet.configs.schema import Config, TrainData
from psenet.datasets.loading.order import FINAL_SHARE, SampleOrder
from psenet.datasets.records import Records
from psenet.datasets.text_sizes import TextSizes, measure_text
from psenet.launcher.runtime.placement import Placement
from psenet.system.machine import usable_cores

#: The median height to give words, and the least for the lowest tenth of them, in pixels.
_TEXT_HEIGHT, _LOW_TEXT_HEIGHT = 24, 12
#: Enlarging an image further shows nothing new.
_MAX_ZOOM = 2
_SHORT_SIZES = (64, 2560)
#: A crop is this many times the extent of all but the longest quarter of the words, within the device's range.
_CROP_MARGIN = 1.5
_CROPS = {"cpu": (128, 320), "gpu": (512, 736)}
#: What a core or a GPU trains on in about half an hour, in pixels of crops. That of a GPU is an estimate.
_BUDGET = {"cpu": 320e6, "gpu": 30e9}
#: Fewer words need fewer steps, down to what a fresh neck and head need.
_CROPS_PER_WORD, _MIN_STEPS = 20, 600
_EVALUATIONS = 3


def fit_sizes(config: Config, records: Records, placement: Placement) -> Config:
    """Fill in those that are `auto`. Each choice sees the ones before it, or what the user gave in their place."""
    order = SampleOrder(len(records), config.data.batch_size, config.train_cfg.seed, records.weights())
    values: dict[str, int] = {}

    def settle(key: str, value: int) -> int:
        return values.setdefault(key, value) if key in config.auto else value_at(config, key)

    if (text := measure_text(records)) and order.steps_per_epoch:  # else checking the data will say what is wrong
        short_size = settle("data.train.short_size", _short_size(text))
        settle("data.val.short_size", short_size)
        settle("data.test.short_size", short_size)
        crop = settle("data.train.img_size", _crop(text, short_size, placement))
        train = replace(config.data.train, short_size=short_size, img_size=crop)
        epochs = settle("train_cfg.epoch", _epochs(text, train, order, placement))
        settle("train_cfg.eval_every", math.ceil(epochs / _EVALUATIONS))
    return load_detector_config(config, values)


def _short_size(text: TextSizes) -> int:
    low, median = np.percentile(text.heights, (10, 50))
    wanted = max(_TEXT_HEIGHT / median, _LOW_TEXT_HEIGHT / low)
    return _whole_strides(min(wanted, _MAX_ZOOM * np.median(text.short_sides)), *_SHORT_SIZES)


def _crop(text: TextSizes, short_size: int, placement: Placement) -> int:
    wanted = _CROP_MARGIN * np.percentile(text.extents, 75) * short_size
    return min(_whole_strides(wanted, *_CROPS[placement.device]), short_size)


def _epochs(text: TextSizes, train: TrainData, order: SampleOrder, placement: Placement) -> int:
    pixels = (1 - FINAL_SHARE) * train.img_size**2 + FINAL_SHARE * train.final_crop**2
    crops = min(_BUDGET[placement.device] * _power(placement) / pixels, _CROPS_PER_WORD * text.words)
    return max(round(crops / order.batch_size / order.steps_per_epoch), math.ceil(_MIN_STEPS / order.steps_per_epoch))


def _power(placement: Placement) -> float:
    """In GPUs, or in ranks with a core each. A rank's further threads gain far less than further ranks do."""
    if placement.device == "gpu":
        return placement.ranks
    cores = min(placement.threads, usable_cores() / placement.local_ranks)
    return placement.ranks * min(cores, math.sqrt(cores))


def _whole_strides(pixels: float, least: int, most: int) -> int:
    return min(max(32 * round(pixels / 32), least), most)
