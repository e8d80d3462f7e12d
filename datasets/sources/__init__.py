"""Opens the records that a section of the config describes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Literal

from psenet.configs.schema.data import HOLDOUT, SOURCE_TYPES, USUAL_HOLDOUT, DataConfig, Part, Section, Source
from psenet.configs.schema.training import AUTO
from psenet.datasets.generated import GeneratedPages, GeneratedSigns
from psenet.datasets.records import Records
from psenet.datasets.sources.combined import ByWords, Mix, Repeated, first, hold_out, with_backdrops
from psenet.datasets.sources.custom import open_custom
from psenet.datasets.sources.generated import GeneratedText
from psenet.datasets.sources.labelled import OnError, open_labelled
from psenet.datasets.sources.layouts import LAYOUTS
from psenet.datasets.sources.location import locate
from psenet.datasets.sources.pack import Pack, is_pack
from psenet.datasets.sources.skipping import BlankOnError
from psenet.errors import ConfigError

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
#: `read_source`, or what a run puts in its place to get the records that it stored.
Reader = Callable[[Source, str, OnError], Records]
_GENERATED: dict[str, Callable[[str, int | None], Records]] = {
    kind.format: kind for kind in (GeneratedText, GeneratedPages, GeneratedSigns)
}


def open_split(data: DataConfig, split: Split, seed: int, read: Reader | None = None) -> Records:
    """The records of one split of a run. They are a function of `data` and the run's `seed` alone."""
    section = getattr(data, split)
    if section is None:
        raise ConfigError(f"data.{split} is not set. Add that section to the config.")
    own = "train" if section.type == HOLDOUT else split
    records = select_split(open_source(getattr(data, own), f"data.{own}", read=read), data, split, seed)
    if split != "train" and section.on_error == "skip":
        return BlankOnError(records, f"data.{split}")
    return records


def select_split(records: Records, data: DataConfig, split: Split, seed: int) -> Records:
    """The side of a holdout that `split` stands for, given all training records. Without one, `records`."""
    if data.train.holdout and split != "test":
        kept, held = hold_out(records, USUAL_HOLDOUT if data.train.holdout == AUTO else data.train.holdout, seed)
        records = with_backdrops(kept) if split == "train" else first(held, data.val.limit if data.val else None)
    custom = any(":" in source.type for source in data.train.sources or [data.train])  # whose labels cost an image
    if data.train.weigh_by_words and split == "train" and not custom:
        records = ByWords(records)
    if data.train.min_epoch_size and split == "train" and len(records):
        return Repeated(records, data.train.min_epoch_size)
    return records


def open_source(source: Source, key: str, on_error: OnError | None = None, read: Reader | None = None) -> Records:
    """Reads and checks all labels, and decodes no image. `key`, such as "data.train", is for messages."""
    on_error = on_error or (source.on_error if isinstance(source, Section) else "raise")
    if isinstance(source, Section) and source.sources:
        parts = [_within(source, part) for part in source.sources]
        mix = [(open_source(part, f"{key}.sources.{n}", on_error, read), part.weight) for n, part in enumerate(parts)]
        return with_backdrops(first(Mix(mix, [part.short_size for part in parts]), source.limit))
    return first((read or read_source)(source, key, on_error), source.limit)


def _within(section: Section, part: Part) -> Part:
    inherits = part.type == "TextDataset" and part.categories is None
    return replace(part, exif=part.exif or section.exif, categories=section.categories if inherits else part.categories)


def read_source(source: Source, key: str, on_error: OnError) -> Records:
    """All the records of a single source, as they are now."""
    if source.type in LAYOUTS:
        return open_labelled(source, partial(LAYOUTS[source.type].locate, source, key), key, on_error)
    if source.type == "TextDataset":
        if source.path is None:  # a recipe may leave it to --data, and its weights need no data to be used
            raise ConfigError(
                f"{key}.path is missing. Give your labels with --data PATH: a folder, a label file or a pack. "
                "`psenet check PATH` shows whether they can be read."
            )
        if is_pack(source.path):
            if source.categories is not None:
                raise ConfigError(f"{key}.categories: a pack keeps none. Give --categories to `psenet pack` instead.")
            return Pack(source.path, source.exif)
        split = source.split or next((name for name in key.split(".") if name in SPLITS), "train")
        return open_labelled(replace(source, split=split), partial(locate, source, key, split), key, on_error)
    if source.type in _GENERATED:
        return _GENERATED[source.type](source.split or "train", source.length)
    if ":" in source.type:
        return open_custom(source, key)
    raise ConfigError(f"{key}.type: there is no type {source.type!r}. Use {', '.join(SOURCE_TYPES)} or module:Class.")
