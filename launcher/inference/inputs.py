"""Turns files, folders and patterns into a list of images, each with a name of its own for its outputs."""

import glob
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from psenet.datasets.files import file_names, natural_key, subfolders
from psenet.datasets.images import IMAGE_SUFFIXES, decode_image, read_encoded, read_header
from psenet.datasets.scoring.results import distinct_names
from psenet.errors import DataError
from psenet.launcher.inference.predictor import Predictor
from psenet.models.postprocess import Detection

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
            raise DataError(f"{argument}: no image was found there. Give JPEG, PNG, BMP, GIF, TIFF or WebP files.")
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


@dataclass(frozen=True, eq=False)
class Prediction:
    path: Path
    #: Uint8 (height, width, 3) RGB: the picture that the polygons lie in.
    image: np.ndarray
    #: Whether its EXIF orientation made it differ from the stored pixels.
    turned: bool
    detections: list[Detection]

    def to_json(self) -> dict[str, Any]:
        detections = [
            {"polygon": found.polygon.astype(int).tolist(), "score": round(found.score, 4)} for found in self.detections
        ]
        height, width = self.image.shape[:2]
        return {"image": str(self.path), "width": width, "height": height, "detections": detections}


def predict_files(predictor: Predictor, paths: Sequence[Path], upright: bool) -> Iterator[Prediction | str]:
    """For each path in order: its prediction, or the reason why it could not be read."""
    waiting: deque[tuple[Path, np.ndarray, bool] | str] = deque()

    def readable() -> Iterator[np.ndarray]:
        for path in paths:
            try:
                data = read_encoded(path)
                image = decode_image(data, str(path), upright=upright)
            except DataError as error:
                missing = isinstance(error.__cause__, FileNotFoundError)  # a folder may as well have been meant
                waiting.append(f"{path}: no such file or folder. Check the path." if missing else str(error))
            else:
                waiting.append((path, image, upright and read_header(data, str(path)).orientation != 1))
                yield image

    for detections in predictor.many(readable()):
        while isinstance(first := waiting.popleft(), str):
            yield first
        yield Prediction(*first, detections)
    yield from map(str, waiting)
