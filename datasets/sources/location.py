"""Works out what a `TextDataset` section leaves unsaid: which labels it stands for, and where their images are."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from psenet.configs.schema.data import Source
from psenet.datasets.formats.labels import Format, ImageLabels, Reading
from psenet.datasets.problems import Problem
from psenet.datasets.sources.image_search import (
    IMAGES_TO_SAMPLE,
    ImageFinder,
    finder_within,
    search,
    vet_dropped_folders,
)
from psenet.datasets.sources.label_search import FoundLabels, LabelSet, find_labels
from psenet.errors import DataError


@dataclass(frozen=True)
class Part:
    """A set of labels with its images, ready to be read, once."""

    labels: LabelSet
    images: ImageFinder
    reading: Reading


@dataclass(frozen=True)
class Location:
    found: FoundLabels
    parts: Sequence[Part]
    #: The one label file, or the folder that all are in or below. And that folder of the images.
    labels: Path
    images: Path
    warnings: Sequence[Problem]

    @property
    def format(self) -> Format:
        return self.parts[0].labels.format


def format_setting(key: str) -> str:
    return f"--format or {key}.format"


def locate(source: Source, key: str, split: str = "train") -> Location:
    """`split` is the one to read, of a data set that has several."""
    if source.path is None:
        raise DataError(f"{key}.path is not set. Set it to a folder of labels, or a label file.")
    path = Path(source.path).expanduser()
    if not path.exists():
        raise DataError(f"{key}.path: {path.absolute()} does not exist. Give a folder of labels, or a label file.")
    if path.suffix.lower() == ".zip" and path.is_file():
        raise DataError(f"{key}.path: {path} is a zip. Unpack it, and give the folder.")
    images = None if source.images is None else Path(source.images).expanduser()
    if images and not images.is_dir():
        raise DataError(f"{key}.images: {images.absolute()} is not a folder. Give the folder that holds the images.")
    return with_images(find_labels(path, source.format, split, key, format_setting(key)), path, images, key)


def with_images(found: FoundLabels, given: Path, images: Path | None, key: str) -> Location:
    """`given` is the path that the user gave, which may be the image folder."""
    parts, warnings = [], list(found.warnings)
    folder = given if given.is_dir() else None
    is_alone = len(found.sets) == 1 and not found.split
    is_beside = not found.sets[0].path.is_relative_to(given)
    for labels in found.sets:
        reading = labels.read()
        start = list(islice(reading, IMAGES_TO_SAMPLE))
        sample = [entry for entry in start if isinstance(entry, ImageLabels)]
        try:
            if images or not sample:
                finder = finder_within(images or labels.folder, labels.path, sample, labels.format)
            else:
                finder = search(
                    labels.path, folder if is_alone or is_beside else None, folder, sample, labels.format, key
                )
                warnings += vet_dropped_folders(finder, sample, labels.format, key)
        except DataError:
            if not labels.nested:
                raise
            finder = ImageFinder(labels.folder)
        if labels.nested and not any(entry.embedded or finder.find(entry, labels.format.per_image) for entry in sample):
            message = "its labels are left out, as no images were found for them. Add those, or move the labels away."
            warnings.append(Problem(str(labels.path), None, message, fatal=False))
        else:
            parts.append(Part(labels, finder, chain(start, reading)))
    return Location(
        found,
        parts,
        _common([part.labels.path for part in parts], given),
        _common([part.images.root for part in parts], given),
        warnings,
    )


def _common(paths: Sequence[Path], given: Path) -> Path:
    """If it can, it starts as `given` does, so that a project with relative paths can move."""
    if len(paths) == 1:
        return paths[0]
    common, start = Path(os.path.commonpath(list(map(os.path.abspath, paths)))), os.path.abspath(given)
    return given / common.relative_to(start) if common.is_relative_to(start) else common
