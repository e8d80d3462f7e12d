"""Keeps tuning away from test data, on which it would flatter every figure that is reported afterwards."""

from dataclasses import replace

from psenet.configs.schema import DataConfig, Section
from psenet.configs.schema.data import HOLDOUT
from psenet.datasets.sources import Split, open_source


def is_test_data(data: DataConfig, split: Split, test: Section | None) -> bool:
    """Whether a split is drawn from the same images and labels as `test`, under whatever path or `limit`."""
    section = getattr(data, split)
    source = data.train if section.type == HOLDOUT else section
    return test is not None and _identity(source, f"data.{split}") == _identity(test, "data.test")


def _identity(section: Section, key: str) -> tuple[str, object]:
    # The fingerprint of a user's class knows only its length.
    return open_source(replace(section, limit=None, exif=None), key).fingerprint(), section.arguments
