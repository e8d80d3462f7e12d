"""Image files with label files: `TextDataset`, and the original's `PSENET_*` layouts."""

import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import astuple
from pathlib import Path
from typing import IO, Literal

import psenet
from psenet.configs.schema.data import Source
from psenet.datasets.formats import FORMATS
from psenet.datasets.formats.labels import ImageLabels
from psenet.datasets.problems import Problem, giving_up, too_many, way_out
from psenet.datasets.records import Entry, Records
from psenet.datasets.sources.index import IndexWriter, LabelIndex, Labels, cached_index, stamp_folders, stamp_labels
from psenet.datasets.sources.location import Location
from psenet.errors import DataError
from psenet.system.logs import counted

#: "list" is the checker's: it stops for nothing, and keeps the sound words of an image that has broken ones.
OnError = Literal["raise", "skip", "list"]


def open_labelled(source: Source, locate: Callable[[], Location], key: str, on_error: OnError) -> Records:
    where = source.type, source.split, source.root, source.path, source.format, source.images
    identity = repr((psenet.__version__, os.getcwd(), where, on_error))
    index = cached_index(identity, lambda stream: _write_index(locate(), stream, key, on_error))
    return LabelledImages(index, source.exif)


class LabelledImages(Records):
    """Records whose labels were all read and checked at once, and whose images are decoded on demand."""

    stored = True

    def __init__(self, index: LabelIndex, exif: str | None, labels: str = "", images: str = "") -> None:
        """`labels` and `images` say where those are, if no longer where they were indexed."""
        self.index, self._summary = index, index.summary
        self.labels: str = labels or self._summary["labels"]
        self.images: str = images or self._summary["images"]
        self.digest: str = self._summary["digest"]
        self.format = self._summary["format"]
        self.problems = [Problem(*fields) for fields in self._summary["problems"]]
        self._upright = FORMATS[self.format].upright if exif is None else exif == "apply"

    def __len__(self) -> int:
        return len(self.index)

    def entry(self, index: int) -> Entry:
        name, instances, file, line = self.index[index]
        file = os.path.join(self.labels, file) if file else self.labels
        return Entry(name, Path(self.images, name), instances, self._upright, file, line)

    def name(self, index: int) -> str:
        return self.index.name(index)

    def image_file(self, index: int) -> Path:
        return Path(self.images, self.name(index))

    def describe(self) -> str:
        beside = "beside it" if len(self) == 1 else "beside them"
        where = beside if self.labels == self.images else f"in {self.labels}"
        line = f"{counted(len(self), 'image')} in {self.images}, with {FORMATS[self.format].title} labels {where}"
        counts = {"with no labels": self._summary["unlabelled"], "bad": self._summary["skipped"]}
        left_out = ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count > 0)
        return f"{line} (left out: {left_out})" if left_out else line

    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.digest} {self._upright}".encode()).hexdigest()


def _write_index(location: Location, stream: IO[bytes], key: str, on_error: OnError) -> None:
    labels_stamp = stamp_labels(location.labels)  # first, so that an edit made meanwhile is noticed next time
    writer, digest, problems = IndexWriter(stream), hashlib.sha256(), []
    bad_places, paired, in_folder = set(), 0, location.labels.is_dir()
    for item in _pair(location):
        if isinstance(item, Problem):
            if item.fatal and on_error == "raise":
                raise DataError(f"{item} {way_out(key)}")
            problems.append(item)
            if item.fatal:
                bad_places.add(item.record(location.format.per_image))
            continue
        name, labels = item
        paired += 1
        # With a word missing, the image would teach that such text is background.
        if not labels.broken or on_error == "list":
            entry = Labels(name, labels.instances, os.path.basename(labels.file) if in_folder else "", labels.line)
            writer.add(entry)
            digest.update(entry.essence())

    bad = 0 if on_error == "list" else len(bad_places)
    if bad and (too_many(bad, bad + len(writer)) or not len(writer)):
        raise DataError(giving_up(key, bad, bad + len(writer), next(item for item in problems if item.fatal)))
    if not len(writer) and not bad_places:
        raise DataError(f"{key}: {location.labels} holds no labels. Give {location.format.looks_like}.")
    folders = [str(folder) for folder in location.images.folders()]
    writer.finish(
        {
            "format": location.format.name,
            "labels": str(location.labels),
            "images": str(location.images.root),
            "folders": folders,
            "stamps": [labels_stamp, stamp_folders(folders)],
            "digest": digest.hexdigest(),
            "unlabelled": location.images.seen() - paired,
            "skipped": bad,
            "problems": [astuple(problem) for problem in problems],
        }
    )


def _pair(location: Location) -> Iterator[tuple[str, ImageLabels] | Problem]:
    """Each image's path from the image folder with its labels, and every problem on the way."""
    root = location.images.root
    for labels in location.reading:
        if isinstance(labels, Problem):
            yield labels
            continue
        match location.images.find(labels, location.format.per_image):
            case [name]:
                yield name, labels
            case []:
                message = f"there is no image {labels.image} in {root}. Add it, or remove its labels."
                yield Problem(labels.file, labels.line, message)
            case names:
                message = f"the labels fit {' and '.join(names)} in {root}. Keep one of the images."
                yield Problem(labels.file, labels.line, message)
