"""The paths in a detector's config. A run stores them as absolute ones, and finds them again if its project moves."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from psenet.configs.loader.draft import lookup
from psenet.configs.loader.typed import names_a_class
from psenet.configs.schema.data import PATH_KEYS
from psenet.configs.schema.training import AUTO
from psenet.detection.inference.builtin import is_builtin
from psenet.system.addresses import parse_address


def relocate_config(values: dict[str, Any], before: Path, now: Path) -> None:
    """Make its paths absolute. They were given in the folder `before`, which has since become `now`."""
    for section in _sources(values.get("data")):
        relocate_keys(section, PATH_KEYS, before, now)
    pretrain = lookup(values, "train_cfg.pretrain")
    if _is_path(pretrain) and pretrain != AUTO and not is_builtin(Path(pretrain)):
        values["train_cfg"]["pretrain"] = str(parse_address(pretrain) or _relocate(pretrain, before, now))
    pretrained = lookup(values, "model.backbone.pretrained")
    if _is_path(pretrained):
        path = _relocate(pretrained, before, now)
        if os.path.exists(path):  # else it may name a repository
            values["model"]["backbone"]["pretrained"] = path


def _sources(data: Any) -> Iterator[dict[str, Any]]:
    """The sections that psenet reads itself. The keys of a user's class are that class's business."""
    for split in ("train", "val", "test"):
        section = lookup(data, split)
        if not isinstance(section, dict) or names_a_class(section.get("type")):
            continue
        yield section
        parts = section.get("sources")
        if isinstance(parts, list | tuple):
            yield from (part for part in parts if isinstance(part, dict) and not names_a_class(part.get("type")))


def relocate_keys(section: dict[str, Any], names: tuple[str, ...], before: Path, now: Path) -> None:
    for name in names:
        if _is_path(section.get(name)):
            section[name] = _relocate(section[name], before, now)


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and value != ""


def _relocate(given: str, before: Path, now: Path) -> str:
    path = Path(os.path.expanduser(given))
    if not path.is_absolute():
        return os.path.abspath(now / path)
    if before == now or path.anchor != before.anchor:
        return str(path)
    moved = os.path.abspath(now / os.path.relpath(path, before))
    has_moved = os.path.exists(moved) and (path.is_relative_to(before) or not os.path.exists(path))
    return moved if has_moved else str(path)
