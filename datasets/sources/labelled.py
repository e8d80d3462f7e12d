"""Image files with label files: `TextDataset`, and the original's `PSENET_*` layouts."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from psenet.configs.schema.data import Source
from psenet.datasets.files import folder_files
from psenet.datasets.formats import choose_format
from psenet.datasets.formats.labels import Format, ImageLabels, Problem, without_problems
from psenet.datasets.images import read_image
from psenet.datasets.records import Instance, Record
from psenet.datasets.sources.folders import find_image_folder, find_label_folder, images_by_stem
from psenet.datasets.sources.index import LabelIndex
from psenet.errors import DataError

#: How many labelled images are looked for when the image folder has to be found.
_STEMS_TO_SAMPLE = 100


@dataclass(frozen=True)
class Location:
    """Where a data set is, and how to read it."""

    labels: Path
    images: Path
    format: Format


def locate(source: Source, key: str) -> Location:
    """Works out what a `TextDataset` section leaves unsaid."""
    if source.path is None:
        raise DataError(f"{key}.path is not set. Set it to the folder of labels.")
    path = _existing_folder(source.path, f"{key}.path")
    labels = find_label_folder(path, key)
    files = folder_files(labels)
    format = choose_format(files, source.format, str(labels), f"--format or {key}.format")
    if source.images is not None:
        return Location(labels, _existing_folder(source.images, f"{key}.images"), format)
    stems = (entry.image for entry in format.read_all(files) if isinstance(entry, ImageLabels))
    images = find_image_folder(path, labels, list(islice(stems, _STEMS_TO_SAMPLE)), key)
    return Location(labels, images, format)


def pair_with_images(
    entries: Iterable[ImageLabels | Problem], images: Mapping[str, list[str]], folder: Path
) -> Iterator[tuple[str, tuple[Instance, ...]] | Problem]:
    """Yields each image's file name with its words, and every problem on the way."""
    for entry in entries:
        if isinstance(entry, Problem):
            yield entry
            continue
        match images.get(entry.image, []):
            case [name]:
                yield name, entry.instances
            case []:
                message = f"there is no image {entry.image}.* in {folder}. Add it, or remove its labels."
                yield Problem(entry.file, entry.line, message)
            case names:
                message = f"the labels fit {' and '.join(names)} in {folder}. Keep one of the images."
                yield Problem(entry.file, entry.line, message)


class LabelledImages:
    """`Records` whose labels are all read and checked at once, and whose images are decoded on demand."""

    def __init__(self, location: Location, key: str) -> None:
        self._location = location
        images = images_by_stem(location.images)
        entries = location.format.read_all(folder_files(location.labels))
        self._index = LabelIndex(without_problems(pair_with_images(entries, images, location.images)))
        if not self._index:
            raise DataError(f"{key}: {location.labels} holds no labels. Put {location.format.looks_like} there.")
        self._unlabelled = len(images) - len(self._index)

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Record:
        position = range(len(self))[index]
        name = self._index.name(position)
        return Record(name, read_image(self._location.images / name), self._index.instances(position))

    def name(self, index: int) -> str:
        return self._index.name(range(len(self))[index])

    def describe(self) -> str:
        location = self._location
        labels = "beside them" if location.labels == location.images else f"in {location.labels}"
        line = f"{len(self):,} images in {location.images}, with {location.format.title} labels {labels}"
        return f"{line} (left out: {self._unlabelled:,} with no labels)" if self._unlabelled > 0 else line

    def fingerprint(self) -> str:
        return self._index.digest()


def _existing_folder(value: str, key: str) -> Path:
    path = Path(value).expanduser()
    if not path.is_dir():
        reason = "is not a folder" if path.exists() else "does not exist"
        raise DataError(f"{key}: {path.absolute()} {reason}. Give the folder that holds the files.")
    return path
