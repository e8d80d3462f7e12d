"""Turns files, folders and patterns into a list of images, each with a name of its own for its outputs."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from psenet.datasets.files import file_names, natural_key, subfolders
from psenet.datasets.images import IMAGE_SUFFIXES
from psenet.datasets.naming import distinct_names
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
    paths = ["/".join(Path(os.path.abspath(path)).parts[1:]) for path in images]
    return dict(zip(images, distinct_names(paths, lambda path: Path(path).stem), strict=True))


def _walk(folder: Path, out: Path | None) -> Iterator[Path]:
    yield from (folder / name for name in file_names(folder) if _is_image(name))
    for subfolder in subfolders(folder):
        if not subfolder.is_symlink() and not (out and subfolder.resolve() == out.resolve()):  # a link may loop
            yield from _walk(subfolder, out)


def _is_image(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES and not name.endswith(OVERLAY_SUFFIX)
