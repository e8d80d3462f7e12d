"""Opens the records that a section of the config describes."""

from typing import Literal

from psenet.configs.schema.data import SOURCE_TYPES, DataConfig, Source
from psenet.datasets.records import Records
from psenet.datasets.sources.custom import open_custom
from psenet.datasets.sources.generated import GeneratedText
from psenet.datasets.sources.labelled import LabelledImages, locate
from psenet.datasets.sources.layouts import LAYOUTS
from psenet.datasets.sources.limited import FirstRecords
from psenet.errors import ConfigError


def open_split(data: DataConfig, split: Literal["train", "val", "test"], seed: int) -> Records:
    """The records of one split of a run. They are a function of `data` and the run's `seed` alone."""
    source = getattr(data, split)
    if source is None:
        raise ConfigError(f"data.{split} is not set. Add that section to the config.")
    return open_source(source, f"data.{split}")


def open_source(source: Source, key: str) -> Records:
    """Reads and checks all labels, and no image. `key`, such as "data.train", is for messages."""
    records = _open_whole(source, key)
    if source.limit is not None and source.limit < len(records):
        return FirstRecords(records, source.limit)
    return records


def _open_whole(source: Source, key: str) -> Records:
    if source.type in LAYOUTS:
        return LabelledImages(LAYOUTS[source.type].locate(source, key), key)
    if source.type == "TextDataset":
        return LabelledImages(locate(source, key), key)
    if source.type == "GeneratedText":
        return GeneratedText(source.split or "train", source.length)
    if ":" in source.type:
        return open_custom(source, key)
    raise ConfigError(f"{key}.type: there is no type {source.type!r}. Use {', '.join(SOURCE_TYPES)} or module:Class.")
