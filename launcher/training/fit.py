"""Chooses the values of a config's `auto` keys, from the data and the machine.

Nothing is timed, so the same command on the same machine gives the same run. A run that is resumed keeps its values.
"""

import contextlib
import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from psenet.configs.loader import load_config
from psenet.configs.loader.auto import LAST_STAGE, auto_values, value_at
from psenet.configs.schema import Config
from psenet.datasets.loading.order import SampleOrder
from psenet.datasets.sources import open_split
from psenet.datasets.text_sizes import TextSizes, measure_text
from psenet.errors import InputError
from psenet.launcher.checkpoints.checkpoint import Checkpoint
from psenet.launcher.checkpoints.folder import RunFolder
from psenet.launcher.inference.saved_model import open_model
from psenet.launcher.processes.placement import Placement
from psenet.launcher.training.job import Request
from psenet.launcher.training.preflight import Notify
from psenet.models.weights.fitting import last_stage_of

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


def fit_request(request: Request, placement: Placement, notify: Notify) -> Request:
    config, saved = request.config, _saved_config(request)
    if saved:
        return replace(request, config=load_config(config, auto_values(config, saved)))
    fitted = fit_config(config, placement)
    choices = " ".join(f"{key}={value}" for key, value in auto_values(config, fitted).items())
    notify(f"Fitted to the data and the machine: {choices}. Any of them can be set with -o.")
    return replace(request, config=fitted)


def fit_config(config: Config, placement: Placement) -> Config:
    """Each choice sees those before it, and any value that the user gave in place of one."""
    records = open_split(config.data, "train", config.train_cfg.seed)
    order = SampleOrder(len(records), config.data.batch_size, config.train_cfg.seed, records.weights())
    text = measure_text(records)
    values = auto_values(config, config)

    def settle(key: str, value: int) -> int:
        if key in values:
            values[key] = value
        return int(values.get(key, value_at(config, key)))

    if LAST_STAGE in values:
        values[LAST_STAGE] = _last_stage(config, placement)
    settle("train_cfg.freeze_stages", 2 if _has_trained_stem(config) else 0)
    if text and order.steps_per_epoch:  # else checking the data will say what is wrong
        short_size = settle("data.train.short_size", _short_size(text))
        settle("data.val.short_size", short_size)
        settle("data.test.short_size", short_size)
        crop = settle("data.train.img_size", _crop(text, short_size, placement))
        steps = _steps(text, crop, order.batch_size, placement)
        epochs = settle("train_cfg.epoch", max(1, round(steps / order.steps_per_epoch)))
        settle("train_cfg.eval_every", math.ceil(epochs / _EVALUATIONS))
    return load_config(config, values)


def _saved_config(request: Request) -> Config | None:
    """That of the run to be resumed. What is wrong with its folder is reported later, under the lock."""
    folder = RunFolder(request.resume) if isinstance(request.resume, Path) else request.folder
    with contextlib.suppress(InputError):
        if request.resume and isinstance(newest := folder.newest(lambda text: None), Checkpoint):
            return load_config(newest.manifest.config)
    return None


def _last_stage(config: Config, placement: Placement) -> str:
    if pretrain := config.train_cfg.pretrain:
        with contextlib.suppress(InputError):  # reported when the weights are loaded
            return last_stage_of(open_model(Path(pretrain).expanduser(), lambda text: None).weights)
    return "thin" if placement.device == "cpu" else "full"


def _has_trained_stem(config: Config) -> bool:
    backbone = config.model.backbone  # most ImageNet weights have no deep stem
    return bool(config.train_cfg.pretrain or (backbone.pretrained and backbone.stem == "classic"))


def _short_size(text: TextSizes) -> int:
    low, median = np.percentile(text.heights, (10, 50))
    wanted = max(_TEXT_HEIGHT / median, _LOW_TEXT_HEIGHT / low)
    return _whole_strides(min(wanted, _MAX_ZOOM * np.median(text.short_sides)), *_SHORT_SIZES)


def _crop(text: TextSizes, short_size: int, placement: Placement) -> int:
    wanted = _CROP_MARGIN * np.percentile(text.extents, 75) * short_size
    return min(_whole_strides(wanted, *_CROPS[placement.device]), short_size)


def _steps(text: TextSizes, crop: int, batch_size: int, placement: Placement) -> float:
    # The threads of one rank gain far less than further ranks do.
    power = placement.ranks * (math.sqrt(placement.threads) if placement.device == "cpu" else 1)
    crops = min(_BUDGET[placement.device] * power / crop**2, _CROPS_PER_WORD * text.words)
    return max(crops / batch_size, _MIN_STEPS)


def _whole_strides(pixels: float, least: int, most: int) -> int:
    return min(max(32 * round(pixels / 32), least), most)
