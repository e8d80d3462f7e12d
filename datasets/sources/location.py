"""Works out where a data set's labels and images are, and pairs them."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

from psenet.configs.schema.data import Source
from psenet.datasets.files import File, folded, folder_files
from psenet.datasets.formats.detection import choose_labels
from psenet.datasets.formats.labels import Format, ImageLabels, Reading, image_stem
from psenet.datasets.images import IMAGE_SUFFIXES
from psenet.datasets.problems import Problem
from psenet.datasets.sources.folders import find_image_folder, find_label_folder, names_other_split, unread_subfolders
from psenet.datasets.sources.strays import without_results
from psenet.errors import DataError

#: How many labelled images are looked for when their folder has to be found.
_IMAGES_TO_SAMPLE = 100


class ImageFinder:
    """Finds images under `root` whatever the case of their names. `prefix` is dropped from the labels' paths."""

    def __init__(self, root: Path, prefix: str = "") -> None:
        self.root, self._prefix = root, prefix
        self._listings: dict[str, dict[str, list[str]]] = {}

    def find(self, labels: ImageLabels, per_image: bool) -> list[str]:
        """The paths from `root` that fit best, of which there should be one."""
        found = self._matches(labels.image.removeprefix(self._prefix))
        if per_image and not found:  # the pair was moved or renamed, or the image's own name starts with gt_
            own_stem = os.path.splitext(os.path.basename(labels.file))[0]
            return self._matches(posixpath.basename(labels.image)) or self._matches(own_stem)
        return found

    def folders(self) -> list[Path]:
        """Those that it has looked into."""
        return [self.root / folder for folder in self._listings]

    def seen(self) -> int:
        """How many images those folders hold."""
        return sum(len(names) for listing in self._listings.values() for names in listing.values())

    def _matches(self, path: str) -> list[str]:
        folder, name = posixpath.split(path)
        stem = image_stem(name)
        names = self._listing(folder).get(folded(stem), [])
        if len(names) > 1:
            same_name = [other for other in names if other == name]
            same_but_for_case = [other for other in names if folded(other) == folded(name)]
            names = same_name or same_but_for_case or [other for other in names if image_stem(other) == stem] or names
        return sorted(posixpath.join(folder, other) for other in names)

    def _listing(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._listings:
            listing = self._listings[folder] = {}
            with suppress(OSError):  # its images are then reported missing
                for name in os.listdir(self.root / folder):
                    stem, suffix = os.path.splitext(name)
                    if suffix.lower() in IMAGE_SUFFIXES and not name.startswith("."):
                        listing.setdefault(folded(stem), []).append(name)
        return self._listings[folder]


@dataclass(frozen=True)
class Location:
    """A data set that is ready to be read, once."""

    #: A folder with a file for each image, or the one label file.
    labels: Path
    format: Format
    images: ImageFinder
    reading: Reading


def locate(source: Source, key: str) -> Location:
    """Works out what a `TextDataset` section leaves unsaid."""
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
    labels = find_label_folder(path, key, source.format) if path.is_dir() else path
    location = locate_labels(labels, source.format, key, images=images, given=path)
    return replace(location, reading=chain(unread_subfolders(labels), location.reading))


def locate_labels(
    labels: Path, format_name: str | None, key: str, images: Path | None, given: Path | None = None
) -> Location:
    """`given` is the path that the user gave, which may be the image folder."""
    files, warnings = without_results(folder_files(labels) if labels.is_dir() else [File.at(labels)])
    format, files = choose_labels(files, format_name, str(labels), f"--format or {key}.format")
    if files and not format.per_image:
        labels = Path(files[0].place)
    reading = format.read_all(files)
    start = list(islice(reading, _IMAGES_TO_SAMPLE))
    sample = [entry for entry in start if isinstance(entry, ImageLabels)]
    home = labels if labels.is_dir() else labels.parent
    if images or not sample:
        finder = _best_finder(images or home, sample, format) or ImageFinder(images or home)
    else:
        finder = _search(labels, [*([given] if given and given.is_dir() else []), home], sample, format, key)
        warnings += _vet_dropped_folders(finder, sample, format, key)
    return Location(labels, format, finder, chain(warnings, start, reading))


def _vet_dropped_folders(finder: ImageFinder, sample: Sequence[ImageLabels], format: Format, key: str) -> list[Problem]:
    """Splits reuse file names, so an image that lies elsewhere than its labels say may be another one."""
    root, dropped = Path(os.path.abspath(finder.root)), dict[str, ImageLabels]()
    for labels in sample:
        for found in finder.find(labels, format.per_image)[:1]:
            folders = labels.image.split("/")[: -len(found.split("/"))]
            dropped.setdefault("/".join(folders), labels)
    remedy, warnings = f"with --images or {key}.images", []
    for prefix, labels in dropped.items():
        names = [name for name in prefix.split("/") if name not in ("", ".", "..")]
        if all(folded(name) == folded(own) for name, own in zip(names[::-1], root.parts[::-1], strict=False)):
            continue
        if names_other_split(names, root):
            raise DataError(
                f"{labels.file}: {labels.image} was not found, and its namesake in {finder.root} may belong to "
                f"another split than {prefix}/. Give the images' folder {remedy}."
            )
        message = (
            f"{prefix}/ is dropped from the labels' paths, to read the images in {finder.root}. "
            f"Confirm or change that folder {remedy}."
        )
        warnings.append(Problem(labels.file, None, message, fatal=False))
    return warnings


def _search(labels: Path, near: list[Path], sample: Sequence[ImageLabels], format: Format, key: str) -> ImageFinder:
    def holds_images(folder: Path) -> bool:
        return _count(ImageFinder(folder), sample, format) > 0

    # PPOCRLabel's paths start at the parent. Those as they are written go before those that lose a folder.
    roots = near if format.per_image else [*near, Path(os.path.abspath(near[-1])).parent]
    finders = chain(map(ImageFinder, roots), (_best_finder(root, sample, format) for root in near))
    for finder in finders:
        if finder and _count(finder, sample, format):
            return finder
    return ImageFinder(find_image_folder(labels, holds_images, sample[0].image, key))


def _best_finder(root: Path, sample: Sequence[ImageLabels], format: Format) -> ImageFinder | None:
    """Labels often name folders that have since been renamed. One prefix goes from all, so no two paths merge."""
    prefixes = dict.fromkeys(prefix for labels in sample for prefix in _prefixes(labels.image))
    best, most = None, 0
    for finder in (ImageFinder(root, prefix) for prefix in sorted(prefixes, key=len)):
        if (count := _count(finder, sample, format)) > most:
            best, most = finder, count
        if most == len(sample):
            break
    return best


def _prefixes(path: str) -> Iterator[str]:
    """Those that leave a path which stays under the root."""
    starts = [0, *(position + 1 for position, character in enumerate(path) if character == "/")]
    return (path[:start] for start in starts if not path.startswith(("../", "/"), start))


def _count(finder: ImageFinder, sample: Sequence[ImageLabels], format: Format) -> int:
    return sum(bool(finder.find(labels, format.per_image)) for labels in sample)
