"""The keys that may be `auto`, which training fits to the data and the machine before it starts."""

from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from typing import Any, TypeVar

from psenet.configs.loader.draft import Draft
from psenet.configs.schema import Config, TaskConfig

AnyConfig = TypeVar("AnyConfig", bound=Config | TaskConfig)

AUTO = "auto"
BACKBONE, LAST_STAGE = "model.backbone.type", "model.backbone.last_stage"
PRETRAIN, FREEZE_STAGES = "train_cfg.pretrain", "train_cfg.freeze_stages"
EPOCH, EVAL_EVERY, BUDGET = "train_cfg.epoch", "train_cfg.eval_every", "train_cfg.budget"
#: What each key holds until then, and wherever there is nothing to fit it to.
STAND_INS: dict[str, int | str | None] = {
    BACKBONE: "resnet18",
    LAST_STAGE: "full",
    "data.train.short_size": 736,
    "data.val.short_size": 736,
    "data.test.short_size": 736,
    "data.train.img_size": 256,
    EPOCH: 20,
    EVAL_EVERY: 4,
    PRETRAIN: None,
    FREEZE_STAGES: 0,
}


def stand_in(draft: Draft) -> tuple[str, ...]:
    """Replace each `auto`, so that the rest of psenet sees only plain values. Returns their keys."""
    has_budget = draft.get(BUDGET) is not None
    if has_budget and draft.get(EPOCH) is None:
        draft.put(EPOCH, AUTO)
    allowed = STAND_INS if draft.get("task") is None else [EPOCH] * has_budget
    keys = tuple(key for key in allowed if draft.get(key) == AUTO)
    for key in keys:
        draft.put(key, STAND_INS[key])
    return keys


def auto_values(config: Config, source: Config) -> dict[str, Any]:
    """What `source` has for the `auto` keys of `config`."""
    return {key: value_at(source, key) for key in config.auto}


def value_at(config: Config, key: str) -> Any:
    """The value of a dotted key."""
    return attrgetter(size_key(config, key.split(".")[1]) if key.endswith(".short_size") else key)(config)


def size_key(config: Config, split: str = "test") -> str:
    """The key that holds the `short_size` of a split. One that is not there takes that of the split before it."""
    splits = ("test", "val", "train")
    return next(f"data.{name}.short_size" for name in splits[splits.index(split) :] if getattr(config.data, name))


def with_values(config: AnyConfig, values: Mapping[str, Any]) -> AnyConfig:
    """Give some `auto` keys their values, which ends their being `auto`."""

    def put(section: Any, key: str, value: Any) -> Any:
        name, _, rest = key.partition(".")
        return replace(section, **{name: put(getattr(section, name), rest, value) if rest else value})

    for key, value in {**values, "auto": tuple(key for key in config.auto if key not in values)}.items():
        config = put(config, key, value)
    return config
