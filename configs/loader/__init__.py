"""Turns a recipe name, a file, a dict or an mmcv `Config` into a validated `Config`, once."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from psenet.configs.loader.draft import Draft
from psenet.configs.loader.files import draft_of_object, read_draft
from psenet.configs.loader.overrides import DataOptions, apply_overrides, replace_sources
from psenet.configs.loader.rules import check_agreement, fill_in
from psenet.configs.loader.typed import build, to_plain
from psenet.configs.schema import Config

__all__ = ["ConfigLike", "DataOptions", "Overrides", "load_config", "load_with_data", "to_plain"]

#: A path or recipe name, a dict, a `Config`, or an mmcv or mmengine `Config` (which has no common base).
ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | Config | Any
Overrides = Iterable[str] | Mapping[str, Any]


def load_config(config: ConfigLike, overrides: Overrides = ()) -> Config:
    """Read and validate a config. `overrides` are `"key=value"` strings, or a dict with dotted keys."""
    return load_with_data(config, overrides, DataOptions())


def load_with_data(config: ConfigLike, overrides: Overrides, data: DataOptions) -> Config:
    """`load_config`, with the sources replaced as `--data` and `--val` ask."""
    draft = _draft_of(config)
    apply_overrides(draft, overrides)
    replace_sources(draft, data)
    fill_in(draft)
    validated = build(draft)
    check_agreement(validated, draft)
    return validated


def _draft_of(config: ConfigLike) -> Draft:
    if isinstance(config, str | os.PathLike):
        return read_draft(os.fspath(config))
    if isinstance(config, Config):
        return Draft(to_plain(config), "config")
    return draft_of_object(config)
