"""The keys that depend on `model.type`.

A config that changes the family of its base, in a file or with `-o`, keeps the base's backbone, widths, data and
schedule. It drops what the base says about the other family's head, targets and thresholds.
"""

from dataclasses import fields
from typing import Any

from psenet.configs.loader.draft import Draft
from psenet.configs.schema import HeadConfig, ModelConfig

FAMILY = "model.type"
_HEAD = "model.detection_head."
_SHARED_HEAD = ("type", "in_channels", "hidden_dim")
_DB_HEAD = ("upsample_dim", "k", "loss_probability", "loss_threshold", "loss_binary")

#: Those that only one family has.
_OWN_KEYS = {
    "PSENet": (
        *(_HEAD + field.name for field in fields(HeadConfig) if field.name not in (*_SHARED_HEAD, *_DB_HEAD)),
        *("data.train.kernel_num", "test_cfg.kernel_num", "test_cfg.seed_score", "test_cfg.score_seeds"),
        "test_cfg.score_inside",
    ),
    "DBNet": (
        *(_HEAD + name for name in _DB_HEAD),
        *("data.train.min_text_size", "test_cfg.pixel_score", "test_cfg.unclip_ratio"),
    ),
}
#: Every family has these, but a value that suits one does not suit another.
_RETUNED = (f"{_HEAD}type", "data.train.min_scale", "test_cfg.min_score", "test_cfg.min_area")
#: In place of the schema's.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "PSENet": {f"{_HEAD}type": HeadConfig.type},
    "DBNet": {
        f"{_HEAD}type": "DBHead",
        f"{_HEAD}in_channels": 256,
        f"{_HEAD}hidden_dim": 64,
        "test_cfg.min_score": 0.6,
    },
}


def family_name(draft: Draft) -> str:
    return str(draft.get(FAMILY) or ModelConfig.type)


def leave_family(draft: Draft, family: str) -> None:
    """Drop the inherited values that were meant for `family`."""
    for key in (*_OWN_KEYS.get(family, ()), *_RETUNED):
        if not draft.is_overridden(key):
            draft.remove(key)


def foreign_keys(family: str) -> dict[str, str]:
    """Each key that this family does not have, and whose it is."""
    others = (name for name in _OWN_KEYS if name != family and family in _OWN_KEYS)
    return {key: name for name in others for key in _OWN_KEYS[name]}


def fill_in_family(draft: Draft) -> None:
    """Refuse the keys of other families, and give this one's defaults. An unknown one is left for validation."""
    family = family_name(draft)
    for key, owner in foreign_keys(family).items():
        if draft.get(key) is not None:
            raise draft.error(
                key, f"{key} belongs to {owner}, and {FAMILY} is {family}. Remove it, or set {FAMILY}={owner}."
            )
        draft.remove(key)
    if family not in _DEFAULTS or not isinstance(model := draft.get("model"), dict):
        return
    model.setdefault("detection_head", {})
    for key, value in _DEFAULTS[family].items():
        section, _, name = key.rpartition(".")
        if isinstance(values := draft.get(section), dict):
            values.setdefault(name, value)
    head, wanted = draft.get(key := f"{_HEAD}type"), _DEFAULTS[family][f"{_HEAD}type"]
    if head not in (wanted, None):
        raise draft.error(key, f"{key} is {head!r}, but {FAMILY} is {family}. Set it to {wanted!r}.")
