"""`thresholds.json`: the values for `test_cfg` that a sweep chose, and the weights that it chose them for."""

import json
from collections.abc import Mapping
from pathlib import Path

from psenet.launcher.runs.checkpoint import FORMAT_VERSION, Damaged, read_versioned_json
from psenet.launcher.runs.folder import THRESHOLDS
from psenet.launcher.runs.stores import store_at
from psenet.models.families import FAMILIES
from psenet.system import files

TUNED_KEYS = ("min_score", *dict.fromkeys(family.tuned_key for family in FAMILIES.values()))


def read_thresholds(folder: Path, checksum: str) -> dict[str, float]:
    """Keys of `test_cfg`. There are none unless they were stored for exactly the weights with this checksum."""
    try:
        content = read_versioned_json(folder / THRESHOLDS)
        values = {key: float(value) for key, value in content.items() if key in TUNED_KEYS}
        return values if content["checksum"] == checksum else {}
    except (Damaged, KeyError, TypeError, ValueError):
        return {}


def write_thresholds(folder: Path, checksum: str, thresholds: Mapping[str, float], tuned_on: str) -> None:
    with files.writing_to(folder), files.replacing(folder / THRESHOLDS, contested=True) as file:
        file.write(encode_thresholds(checksum, thresholds, tuned_on))
    store_at(folder).send(folder / THRESHOLDS)


def encode_thresholds(checksum: str, thresholds: Mapping[str, float], tuned_on: str) -> bytes:
    """`tuned_on` describes the data, for whoever opens the file."""
    content = {"format_version": FORMAT_VERSION, **thresholds, "checksum": checksum, "tuned_on": tuned_on}
    return (json.dumps(content, indent=1) + "\n").encode()
