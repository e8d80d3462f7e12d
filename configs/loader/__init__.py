"""Turns a recipe name, a file, a dict or an mmcv `Config` into a validated `Config`, once."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from psenet.configs.loader.auto import stand_in
from psenet.configs.loader.draft import Draft
from psenet.configs.loader.families import family_name, leave_family
from psenet.configs.loader.files import draft_of_object, read_draft
from psenet.configs.loader.overrides import DataOptions, apply_overrides, replace_sources
from psenet.configs.loader.rules import check_detector, check_task, check_task_draft, fill_in
from psenet.configs.loader.typed import build_section, to_plain
from psenet.configs.schema import Config, TaskConfig
from psenet.errors import ConfigError

__all__ = [
    "ConfigLike",
    "DataOptions",
    "Overrides",
    "apply_options",
    "as_detector",
    "load_config",
    "load_detector_config",
    "read_config",
    "to_plain",
    "validate",
]

#: A path or recipe name, a dict, a `Config`, or an mmcv or mmengine `Config` (which has no common base).
ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | Config | TaskConfig | Any
Overrides = Iterable[str] | Mapping[str, Any]


_OWN_DATA = DataOptions()


def load_config(config: ConfigLike, overrides: Overrides = ()) -> Config | TaskConfig:
    """Read and validate a config. `overrides` are `"key=value"` strings, or a dict with dotted keys."""
    return validate(read_config(config), overrides)


def load_detector_config(config: ConfigLike, overrides: Overrides = (), data: DataOptions = _OWN_DATA) -> Config:
    """`load_config` for the commands that serve only text detectors."""
    return as_detector(validate(read_config(config), overrides, data))


def as_detector(loaded: Config | TaskConfig) -> Config:
    if isinstance(loaded, TaskConfig):
        raise ConfigError(
            f"The config is that of the task {loaded.task.type}, and this command is for text detectors. "
            "Read a task's best.pdparams with paddle.load, and see its curves with `psenet report`."
        )
    return loaded


def read_config(config: ConfigLike) -> Draft:
    if isinstance(config, str | os.PathLike):
        return read_draft(os.fspath(config))
    if isinstance(config, Config | TaskConfig):
        return Draft(to_plain(config), "config")
    return draft_of_object(config)


def apply_options(draft: Draft, overrides: Overrides, data: DataOptions) -> None:
    """`-o`, and then `--data` and the options that go with it."""
    family = family_name(draft)
    apply_overrides(draft, overrides)
    if family_name(draft) != family:
        leave_family(draft, family, lambda key: not draft.is_overridden(key))
    if draft.values.get("task") is None:
        replace_sources(draft, data)
    else:
        check_task_draft(draft, data)


def validate(draft: Draft, overrides: Overrides = (), data: DataOptions = _OWN_DATA) -> Config | TaskConfig:
    """It changes the draft."""
    apply_options(draft, overrides, data)
    if draft.values.get("task") is not None:
        auto = stand_in(draft)
        task_config = replace(build_section(TaskConfig, draft.values, "", draft), auto=auto)
        check_task(task_config, draft)
        return task_config
    fill_in(draft)
    auto = stand_in(draft)
    config = replace(build_section(Config, draft.values, "", draft), auto=auto)
    check_detector(config, draft)
    return config
