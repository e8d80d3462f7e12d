"""Turns files, folders and patterns into a list of images, each with a name of its own for its outputs."""

import glob
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, takewhile
from pathlib import Path

from psenet.datasets.files import file_names, natural_key, subfolders
from psenet.datasets.images import IMAGE_SUFFIXES
from psenet.errors import DataError

#: How the names of our own overlays end. They are taken as input only when named one by one.
OVERLAY_SUFFIX = ".overlay.jpg"


def find_images(arguments: Sequence[str], out: Path | None = None) -> list[Path]:
    """Each image once, in the order given. A file that is missing stays in the list, to be reported in its turn.

    The search of a folder does not enter `out`, which may hold copies from an earlier run.
    """
    images: dict[str, Path] = {}
    for argument in map(os.path.expanduser, arguments):
        if os.path.isdir(argument):
            found = list(_walk(Path(argument), out))
        elif os.path.exists(argument) or not re.search(r"[*?[]", argument):
            found = [Path(argument)]
        else:  # Windows shells leave patterns to the program
            matches = map(Path, sorted(glob.glob(argument, recursive=True), key=natural_key))
            found = [path for match in matches for path in (_walk(match, out) if match.is_dir() else [match])]
            found = [path for path in found if _is_image(path.name)]
        if not found:
            raise DataError(f"{argument}: no image was found there. Give JPEG, PNG, BMP, TIFF or WebP files.")
        for path in found:
            images.setdefault(os.path.normcase(os.path.abspath(path)), path)
    return list(images.values())


def output_names(images: Sequence[Path]) -> dict[Path, str]:
    """An image's stem, or where several share one, as much of their paths as tells them apart."""
    namesakes = defaultdict(list)
    for path in images:
        namesakes[_folded(path.stem)].append(path)
    names = {paths[0]: paths[0].stem for paths in namesakes.values() if len(paths) == 1}
    taken = set(namesakes)
    for paths in (paths for paths in namesakes.values() if len(paths) > 1):
        folders = [Path(os.path.abspath(path)).parent.parts[1:] for path in paths]
        shared = sum(1 for _ in takewhile(lambda level: len(set(level)) == 1, zip(*folders, strict=False)))
        for path, folder in zip(paths, folders, strict=True):
            suffix = [path.suffix[1:]] if folders.count(folder) > 1 else []
            wanted = "_".join([*folder[shared:], path.stem, *suffix])
            choices = (wanted if number == 1 else f"{wanted}_{number}" for number in count(1))
            names[path] = next(name for name in choices if _folded(name) not in taken)
            taken.add(_folded(names[path]))
    return names


def _walk(folder: Path, out: Path | None) -> Iterator[Path]:
    yield from (folder / name for name in file_names(folder) if _is_image(name))
    for subfolder in subfolders(folder):
        if not subfolder.is_symlink() and not (out and subfolder.resolve() == out.resolve()):  # a link may loop
            yield from _walk(subfolder, out)


def _is_image(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES and not name.endswith(OVERLAY_SUFFIX)


def _folded(name: str) -> str:
    """Names that are equal in this form are one file on Windows or macOS."""
    return unicodedata.normalize("NFC", name).casefold()
