"""The keys that may be `auto`. They stay so until training fits them to the data and the machine."""

from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any, TypeVar

from psenet.configs.schema import Config, RunConfig
from psenet.configs.schema.data import HOLDOUT, PER_IMAGE
from psenet.configs.schema.training import AUTO

AnyConfig = TypeVar("AnyConfig", bound=RunConfig)

BACKBONE = "model.backbone.type"
LAST_STAGE = "model.backbone.last_stage"
PRETRAIN = "train_cfg.pretrain"
FREEZE_STAGES = "train_cfg.freeze_stages"
EPOCH = "train_cfg.epoch"
EVAL_EVERY = "train_cfg.eval_every"
LAYOUT = "model.detection_head.layout"
HOLDOUT_SHARE = "data.train.holdout"
GENERATED_PAGES = "data.train.generated_pages"
LR = "train_cfg.lr"
EMA_WARMUP = "train_cfg.ema_warmup"
#: No other choice waits for this one, and a model that never learnt its value still works. So it is not in `auto_keys`.
UNIT = "model.unit"
_SIZES = ("data.train.short_size", "data.val.short_size", "data.test.short_size", "data.train.img_size")


def auto_keys(config: Config) -> list[str]:
    """Those that are still to be chosen. Under a budget, the run's own pace decides its length."""
    keys = [BACKBONE, LAST_STAGE, LAYOUT, *_SIZES, GENERATED_PAGES, HOLDOUT_SHARE]
    keys += [EPOCH, EVAL_EVERY, LR, EMA_WARMUP, PRETRAIN, FREEZE_STAGES]
    if config.train_cfg.budget and config.train_cfg.epoch == AUTO:
        keys = [key for key in keys if key not in (EPOCH, EVAL_EVERY)]
    absent = tuple(f"data.{split}." for split in ("val", "test") if not getattr(config.data, split))
    return [key for key in keys if not key.startswith(absent) and value_at(config, key) == AUTO]


def value_at(config: Config, key: str) -> Any:
    """The value of a dotted key. A split that is not there has the `short_size` of the split before it."""
    if key == "data.test.short_size" and not config.data.test:
        key = "data.val.short_size"
    if key == "data.val.short_size" and not config.data.val:
        key = "data.train.short_size"
    return attrgetter(key)(config)


def scale_of(config: Config, split: str) -> Any:
    """The `short_size` that a predictor takes for a split."""
    size = value_at(config, f"data.{split}.short_size")
    return AUTO if size == PER_IMAGE else size


def fill_auto(config: Config, values: Mapping[str, Any]) -> Config:
    """Take from `values` what it has for the keys that are `auto`."""
    for key in auto_keys(config):
        config = with_value(config, key, values.get(key, AUTO))
    if not config.data.train.holdout and config.data.val and config.data.val.type == HOLDOUT:
        config = with_value(config, "data.val", None)
    return config


def fill_auto_from(config: Config, trained: Config) -> Config:
    values = {key: value_at(trained, key) for key in auto_keys(config)}
    if trained.train_cfg.epoch is None:  # its length was in steps
        values.pop(EPOCH, None)
    return fill_auto(config, values)


def with_value(config: AnyConfig, key: str, value: Any) -> AnyConfig:
    name, _, rest = key.partition(".")
    if rest:
        value = with_value(getattr(config, name), rest, value)
    return replace(config, **{name: value})
