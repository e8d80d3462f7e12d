"""Finds the labels and the image folder that a path stands for, and pairs them.

Training and test splits reuse file names, so matching names prove nothing: a wrong pair would train
without complaint and learn nothing. Hence folders named for different splits are never paired, and a
choice between equals is left to the user.
"""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from psenet.configs.schema.data import Source
from psenet.datasets.files import File, folded, folder_files, subfolders
from psenet.datasets.formats import known_formats
from psenet.datasets.formats.detection import choose_labels, fitting_formats, split_off_results, without_results
from psenet.datasets.formats.labels import Format, ImageLabels, Reading, image_stem
from psenet.datasets.images import IMAGE_SUFFIXES
from psenet.datasets.problems import Problem
from psenet.errors import DataError

#: How many labelled images are looked for when their folder has to be found.
_IMAGES_TO_SAMPLE = 100
T = TypeVar("T")
_SEARCH_DEPTH = 3
_SPLIT_WORD = re.compile(r"(train|test|val)(ing|id|idation)?(s|sets?|data|images?|imgs?|labels?|gts?)?")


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


def find_label_folder(path: Path, key: str, format: str | None = None) -> Path:
    """`path` is the label folder itself, an image folder near it, or a folder above it."""
    if _holds_labels(path):
        return path
    found = [folder for folder in _descendants(path, _SEARCH_DEPTH) if _holds_labels(folder)]
    if not found and any(file.name.lower().endswith(tuple(IMAGE_SUFFIXES)) for file in folder_files(path)):
        found = _partners(path, _holds_labels)
    if len(found) > 1:
        raise DataError(
            f"{key}: {path} has several label folders. Give one of them, or to train on several, "
            f"list them in data.train.sources:{_listed(found)}"
        )
    if not found and format is None:
        raise DataError(
            f"{key}: found no label files for {path}. Give their folder, or name their format with --format "
            f"to see what is wrong with them. {known_formats()}"
        )
    return found[0] if found else path


def unread_subfolders(labels: Path) -> list[Problem]:
    """A warning for each folder of labels under `labels`, since only the files directly in it are read."""
    message = (
        f"its labels are left out: only those directly in {labels} are read. Move them, or list both in `sources`."
    )
    found = filter(_holds_labels, _descendants(labels, _SEARCH_DEPTH))
    return [Problem(str(folder), None, message, fatal=False) for folder in found]


def names_other_split(written: Sequence[str], folder: Path) -> bool:
    """Whether the folders of a path in the labels are named for a split that `folder` is not named for."""

    def nearest(names: Sequence[str]) -> set[str]:  # two levels, as in test/images
        return next(filter(None, (_splits(Path(name)) for name in reversed(names[-2:]))), set())

    return nearest(written) not in (set(), nearest(folder.parts))


def find_image_folder(labels: Path, holds_images: Callable[[Path], bool], example: str, key: str) -> Path:
    """The nearest folder around `labels`, a folder or a file, that holds their images."""
    if labels.is_dir():
        found = _partners(labels, holds_images)
    else:
        found = _partners(labels.parent, holds_images, _splits(labels))
    remedy = f"with --images or {key}.images"
    if not found:
        raise DataError(
            f"{key}: found no images, such as {example}, for the labels in {labels}. Give their folder {remedy}."
        )
    if len(found) > 1:
        raise DataError(
            f"{key}: several folders have images that the labels in {labels} name. "
            f"Give one of them {remedy}:{_listed(found)}"
        )
    return found[0]


def _partners(folder: Path, fits: Callable[[Path], bool], split: set[str] | None = None) -> list[Path]:
    """The nearest folders that fit. Those named for the same split go before those named for none."""
    folder = Path(os.path.abspath(folder))  # so that "." has a name and a parent
    split = split or _splits(folder)
    for ring in _rings(folder):
        found = [other for other in ring if _may_pair(split, _splits(other)) and fits(other)]
        if found:
            return [other for other in found if split and _splits(other) == split] or found
    return []


def _rings(folder: Path) -> Iterator[list[Path]]:
    """The folders around one, nearest first."""
    yield _children(folder)
    yield [folder.parent, *(other for other in _children(folder.parent) if other != folder)]
    if _SPLIT_WORD.fullmatch(folder.name.lower()):  # labels/train beside images/train
        cousins = (other for uncle in _children(folder.parent.parent) for other in _children(uncle))
        yield [other for other in cousins if other != folder and other.name.lower() == folder.name.lower()]


def _splits(folder: Path) -> set[str]:
    """Which of train, val and test a folder or a file is named for."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", folder.name)
    return {match[1] for word in words if (match := _SPLIT_WORD.fullmatch(word.lower()))}


def _may_pair(first: set[str], second: set[str]) -> bool:
    return not first or not second or first == second


def _descendants(folder: Path, depth: int) -> Iterator[Path]:
    for child in _children(folder):
        yield child
        if depth > 1:
            yield from _descendants(child, depth - 1)


def _children(folder: Path) -> list[Path]:
    return _unless_unreadable(subfolders, folder)


def _holds_labels(folder: Path) -> bool:
    return bool(fitting_formats(split_off_results(_unless_unreadable(folder_files, folder))[0]))


def _unless_unreadable(listing: Callable[[Path], Iterable[T]], folder: Path) -> list[T]:
    """The search passes folders that are none of the user's business, such as lost+found."""
    try:
        return list(listing(folder))
    except DataError:
        return []


def _listed(folders: Iterable[Path]) -> str:
    return "".join(f"\n  {folder}" for folder in folders)
