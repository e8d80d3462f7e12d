"""Defaults and checks that involve more than one key."""

import difflib
import pickle

from psenet.configs.loader.draft import Draft
from psenet.configs.schema import STAGE_CHANNELS, Config, Source
from psenet.configs.schema.data import LOCATING_KEYS, SOURCE_TYPES


def fill_in(draft: Draft) -> None:
    """Give the keys whose default is another key's value. Wrong types are left for validation to report."""
    if draft.values.get("test_cfg") is None:
        draft.values["test_cfg"] = {}
    maps, size = draft.get("model.detection_head.num_classes"), draft.get("data.train.short_size")
    defaults = [("data.train", "kernel_num", maps), ("test_cfg", "kernel_num", maps)]
    defaults += [("data.val", "short_size", size), ("data.test", "short_size", size)]
    for split in ("train", "val", "test"):
        if "split" in SOURCE_TYPES.get(str(draft.get(f"data.{split}.type")), ()):
            defaults.append((f"data.{split}", "split", split))
    for key, name, value in defaults:
        section = draft.get(key)
        if isinstance(section, dict) and section.get(name) is None and value is not None:
            section[name] = value


def check_agreement(config: Config, draft: Draft) -> None:
    _check_model(config, draft)
    for split in ("train", "val", "test"):
        if section := getattr(config.data, split):
            _check_source(section, f"data.{split}", draft)
    if config.train_cfg.momentum and config.train_cfg.optimizer != "SGD":
        raise draft.error(
            "train_cfg.momentum",
            f"train_cfg.momentum is {config.train_cfg.momentum}, which {config.train_cfg.optimizer} "
            "does not use. Set it to 0, or set train_cfg.optimizer=SGD.",
        )


def _check_model(config: Config, draft: Draft) -> None:
    backbone, neck, head = config.model.backbone, config.model.neck, config.model.detection_head
    channels = STAGE_CHANNELS[backbone.type]
    if neck.in_channels not in (None, channels):
        raise draft.error(
            "model.neck.in_channels",
            f"model.neck.in_channels is {list(neck.in_channels or ())}, but {backbone.type} gives "
            f"{list(channels)}. Set it to that, or to None.",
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


def _check_source(source: Source, key: str, draft: Draft) -> None:
    if ":" in source.type:
        for name, value in source.arguments:
            try:
                pickle.dumps(value)
            except Exception:
                raise draft.error(
                    f"{key}.{name}",
                    f"{key}.{name} is {value!r}, which cannot be sent to another process. "
                    "Pass a plain value, such as a path, and build the object inside your class.",
                ) from None
        return
    if source.type not in SOURCE_TYPES:
        close = difflib.get_close_matches(source.type, list(SOURCE_TYPES), n=1)
        raise draft.error(
            f"{key}.type",
            f"{key}.type is {source.type!r}.{f' Did you mean {close[0]}?' if close else ''} "
            f"Set it to one of {', '.join(SOURCE_TYPES)}, or to module:Class for a class of your own.",
        )
    for name in LOCATING_KEYS:
        value = getattr(source, name)
        if value is not None and name not in ("split", *SOURCE_TYPES[source.type]):
            raise draft.error(
                f"{key}.{name}",
                f"{key}.{name} is {value!r}, which {source.type} does not use. "
                f"Set it to None. This type takes {', '.join(SOURCE_TYPES[source.type])}.",
            )
    if source.type == "TextDataset" and source.path is None:
        raise draft.error(key, f"{key}.path is missing. Set it to a folder or a label file, or use --data.")
