"""Defaults and checks that involve more than one key."""

import difflib
import json
import pickle
from dataclasses import astuple
from pathlib import PurePath
from typing import Any

from psenet.configs.loader.draft import Draft
from psenet.configs.loader.families import fill_in_family
from psenet.configs.loader.length import check_length, refuse_auto_length
from psenet.configs.loader.overrides import DataOptions
from psenet.configs.loader.typed import build_section
from psenet.configs.schema import STAGE_CHANNELS, BackboneConfig, Config, Section, Source, TaskConfig, TrainConfig
from psenet.configs.schema.data import HOLDOUT, LOCATING_KEYS, MIX, SOURCE_TYPES
from psenet.configs.schema.training import AUTO, Arguments
from psenet.errors import ConfigError

_SCORES = ("hmean", "precision", "recall")
_DETECTOR_KEYS = (
    "model",
    "test_cfg",
    "data.train",
    "data.val",
    "data.test",
    "train_cfg.forget_start",
    "train_cfg.freeze_stages",
    "train_cfg.tune_thresholds",
)


def build_task_config(draft: Draft) -> TaskConfig:
    for key in _DETECTOR_KEYS:
        if draft.get(key):
            raise draft.error(key, f"{key} belongs to a text detector, and this config has a `task`. Remove it.")
    config: TaskConfig = build_section(TaskConfig, draft.values, "", draft)
    _check_task(config, draft)
    return config


def build_detector_config(draft: Draft) -> Config:
    """It changes the draft."""
    _fill_in(draft)
    config: Config = build_section(Config, draft.values, "", draft)
    _check_detector(config, draft)
    return config


def _fill_in(draft: Draft) -> None:
    """Give the keys whose default is another key's value. Wrong types are left for validation to report."""
    if draft.values.get("test_cfg") is None:
        draft.values["test_cfg"] = {}
    fill_in_family(draft)
    _fill_in_holdout(draft)
    for key in ("data.train", "test_cfg"):
        _set_default(draft.get(key), "kernel_num", draft.get("model.detection_head.num_classes"))
    for key in ("data.val", "data.test"):
        _set_default(draft.get(key), "short_size", draft.get("data.train.short_size"))
    for split in ("train", "val", "test"):
        if isinstance(section := draft.get(f"data.{split}"), dict):
            for source in (section, *_fill_in_mix(section, f"data.{split}", draft)):
                if "split" in SOURCE_TYPES.get(str(source.get("type")), ()):
                    _set_default(source, "split", split)


def _set_default(section: object, name: str, value: object) -> None:
    if isinstance(section, dict) and section.get(name) is None and value is not None:
        section[name] = value


def _fill_in_holdout(draft: Draft) -> None:
    """A held-out share is `data.val`, so that nothing else needs to know of it."""
    if draft.get("data.train.holdout"):
        _set_default(draft.get("data"), "val", {})
        if not draft.get("data.val.sources"):
            _set_default(draft.get("data.val"), "type", HOLDOUT)
        if draft.get("data.val.type") == HOLDOUT:
            _set_default(draft.get("data.val"), "on_error", draft.get("data.train.on_error"))
    elif draft.get("data.val.type") == HOLDOUT:
        draft.values["data"]["val"] = None


def _fill_in_mix(section: dict[str, Any], key: str, draft: Draft) -> list[dict[str, Any]]:
    """`sources` replaces the source that a section has from its base. Returns them."""
    parts = section.get("sources")
    if parts is None or ":" in str(section.get("type")):
        return []
    for name in ("type", *LOCATING_KEYS):
        if name not in ("sources", "categories") and f"{key}.{name}" not in draft.overridden:
            section.pop(name, None)
    section.setdefault("type", MIX)
    return [part for part in parts if isinstance(part, dict)] if isinstance(parts, list | tuple) else []


def refuse_data_options(data: DataOptions) -> None:
    for option, value in zip(
        ("--data", "--val", "--data", "--format", "--images", "--categories"), astuple(data), strict=True
    ):
        if value:
            raise ConfigError(f"{option} is for a text detector's labels. Give a task its data with -o task.KEY=VALUE.")


def _check_task(config: TaskConfig, draft: Draft) -> None:
    refuse_auto_length(config.train_cfg, draft)
    _check_training(config.train_cfg, draft)
    for name, value in config.task.arguments:
        if not _survives_json(value):
            raise draft.error(
                f"task.{name}",
                f"task.{name} is {value!r}, which cannot be saved as JSON for a resume. Pass numbers, text, paths, "
                "lists, and dicts whose keys are text, and build any other object inside your class.",
            )


def _survives_json(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _survives_json(part) for key, part in value.items())
    if isinstance(value, list | tuple):
        return all(map(_survives_json, value))
    return isinstance(value, str | int | float | PurePath | None)


def check_arguments(arguments: Arguments, key: str, draft: Draft) -> None:
    for name, value in arguments:
        try:
            pickle.dumps(value)
            json.dumps(value, default=str)  # as checkpoint.json will hold it
        except Exception:
            raise draft.error(
                f"{key}.{name}",
                f"{key}.{name} is {value!r}, which cannot be saved or sent to another process. "
                "Pass a plain value, such as a path, and build the object inside your class.",
            ) from None


def _check_detector(config: Config, draft: Draft) -> None:
    _check_training(config.train_cfg, draft)
    if (best := config.train_cfg.best) not in (None, *_SCORES):
        raise draft.error("train_cfg.best", f"train_cfg.best is {best!r}. Set it to {' or '.join(_SCORES)}.")
    _check_model(config, draft)
    for split in ("train", "val", "test"):
        if section := getattr(config.data, split):
            _check_section(section, f"data.{split}", draft)
    train = config.data.train
    if train.generated_pages != AUTO and train.generated_pages + train.generated_signs >= 1:
        raise draft.error(
            "data.train.generated_pages",
            f"data.train.generated_pages is {train.generated_pages} and generated_signs is {train.generated_signs}, "
            "which leaves no room for the data. Keep their sum under 1.",
        )
    if config.data.train.holdout and config.data.val and config.data.val.type != HOLDOUT:
        raise draft.error(
            "data.train.holdout",
            f"data.train.holdout is {config.data.train.holdout}, but data.val has a source of its own. "
            "Set data.val=None, or data.train.holdout=0.",
        )


def _check_training(options: TrainConfig, draft: Draft) -> None:
    check_length(options, draft)
    if options.momentum and options.optimizer != "SGD":
        raise draft.error(
            "train_cfg.momentum",
            f"train_cfg.momentum is {options.momentum}, which {options.optimizer} "
            "does not use. Set it to 0, or set train_cfg.optimizer=SGD.",
        )


def _check_model(config: Config, draft: Draft) -> None:
    backbone, neck, head = config.model.backbone, config.model.neck, config.model.detection_head
    if backbone.is_custom:
        check_arguments(backbone.arguments, "model.backbone", draft)
        if backbone.pretrained is True:
            raise draft.error(
                "model.backbone.pretrained",
                f"model.backbone.pretrained is True, but psenet has no ImageNet weights for {backbone.type}. "
                "Set it to a file of that class's weights, or to False.",
            )
    elif _is_settled(backbone) and neck.in_channels not in (None, backbone.channels, STAGE_CHANNELS[backbone.type]):
        raise draft.error(
            "model.neck.in_channels",
            f"model.neck.in_channels is {list(neck.in_channels or ())}, but {backbone.type} gives "
            f"{list(backbone.channels)}. Set it to that, or to None.",
        )
    if head.in_channels % 4:
        raise draft.error(
            "model.detection_head.in_channels",
            f"model.detection_head.in_channels is {head.in_channels}. It joins four levels of one width, "
            "so set it to a multiple of 4.",
        )
    for key, value, fits in (
        ("data.train.kernel_num", config.data.train.kernel_num, lambda maps: maps == head.num_classes),
        ("test_cfg.kernel_num", config.test_cfg.kernel_num, lambda maps: maps <= head.num_classes),
    ):
        if not fits(value):
            raise draft.error(
                key,
                f"{key} is {value}, but model.detection_head.num_classes is {head.num_classes}. "
                "Give both the same value.",
            )


def _is_settled(backbone: BackboneConfig) -> bool:
    return AUTO not in (backbone.type, backbone.last_stage)


def _check_section(section: Section, key: str, draft: Draft) -> None:
    if section.type == HOLDOUT and key == "data.val":
        _check_unused(section, (), key, draft)
    elif section.type == MIX:
        _check_unused(section, ("sources", "categories"), key, draft)
        if not section.sources:
            raise draft.error(f"{key}.sources", f"{key}.sources is empty. List a dict with a type for each source.")
        for position, part in enumerate(section.sources):
            place = f"{key}.sources.{position}"
            _check_source(part, place, draft)
            if part.weight != 1 and key != "data.train":
                raise draft.error(place, f"{place}.weight is {part.weight}, but only training has weights. Remove it.")
            if part.short_size and key != "data.train":
                raise draft.error(
                    place,
                    f"{place}.short_size is {part.short_size}, but only training scales each source its own way. "
                    f"Remove it, and set {key}.short_size.",
                )
    else:
        _check_source(section, key, draft)


def _check_source(source: Source, key: str, draft: Draft) -> None:
    if ":" in source.type:
        check_arguments(source.arguments, key, draft)
        return
    if source.type not in SOURCE_TYPES:
        close = difflib.get_close_matches(source.type, list(SOURCE_TYPES), n=1)
        raise draft.error(
            f"{key}.type",
            f"{key}.type is {source.type!r}.{f' Did you mean {close[0]}?' if close else ''} "
            f"Set it to one of {', '.join(SOURCE_TYPES)}, or to module:Class for a class of your own.",
        )
    _check_unused(source, SOURCE_TYPES[source.type], key, draft)
    if source.type == "TextDataset" and source.path is None and key != "data.train":
        raise draft.error(key, f"{key}.path is missing. Set it to a folder or a label file, or use --data.")


def _check_unused(source: Source, used: tuple[str, ...], key: str, draft: Draft) -> None:
    for name in LOCATING_KEYS:
        value = getattr(source, name, None)
        if value is not None and name not in ("split", *used):
            takes = f" This type takes {', '.join(used)}." if used else ""
            raise draft.error(
                f"{key}.{name}", f"{key}.{name} is {value!r}, which {source.type} does not use. Set it to None.{takes}"
            )
