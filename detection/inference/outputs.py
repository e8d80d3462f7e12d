"""What `--out` and `--crops` hold. Whatever could be in the way is found before the first image is run."""

import contextlib
import filecmp
import json
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import cv2
import numpy as np

import psenet
from psenet.datasets.files import file_names, folded
from psenet.datasets.images import IMAGE_SUFFIXES, encode_png, read_image
from psenet.datasets.records import Instance
from psenet.datasets.result_files import fitted_name, format_result, result_file_name
from psenet.datasets.writers import labelme
from psenet.datasets.writers.pages import Changes, Page
from psenet.detection.inference.inputs import OVERLAY_SUFFIX, Prediction, Source, detection_to_json
from psenet.errors import ConfigError, DataError, StorageError
from psenet.models.postprocess import Detection
from psenet.system import files
from psenet.system.logs import counted, one_line

_log = logging.getLogger(__name__)

#: What PPOCRLabel itself calls a box that has no transcription yet.
_UNREAD = "TEMPORARY"


class Output:
    """One kind of file in `folder`. `names` has a distinct stem for each image, and each page of a document."""

    #: The one that names `folder`, for messages.
    option = "--out"

    def __init__(self, folder: Path, names: Mapping[Source, str]) -> None:
        if os.path.isfile(folder):
            raise ConfigError(f"{folder} is a file. Give {self.option} a folder.")
        self._folder, self._names = folder, names

    def add(self, prediction: Prediction) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        """Write what has to wait for the last image."""


class ResultFiles(Output):
    """`res_<image>.txt`, as ICDAR and `psenet score` take them."""

    def add(self, prediction: Prediction) -> None:
        text = format_result([found.polygon for found in prediction.detections])
        _write(self._folder / result_file_name(self._names[prediction.source]), text.encode())


class Texts(Output):
    """`text/<image>.txt`, with what the page says."""

    def add(self, prediction: Prediction) -> None:
        name = fitted_name(self._names[prediction.source], ".txt")
        _write(self._folder / "text" / name, f"{prediction.page.text}\n".encode())


class Overlays(Output):
    def __init__(self, folder: Path, names: Mapping[Source, str]) -> None:
        super().__init__(folder / "overlays", names)
        inputs = {source.path.resolve() for source in names}
        for source in names:
            if (target := self._target(source)).resolve() in inputs:
                raise ConfigError(f"{target} is an input, and the overlay of {source} would replace it. Change --out.")

    def add(self, prediction: Prediction) -> None:
        _write(self._target(prediction.source), encode_overlay(prediction.page.image, prediction.detections))

    def _target(self, source: Source) -> Path:
        return self._folder / fitted_name(self._names[source], OVERLAY_SUFFIX)


class BesidePictures(Output):
    """For labelling tools, which look for labels beside the pictures.

    Images that lie elsewhere are copied to the folder, and the pages of documents are saved there as PNG files.
    """

    def __init__(self, folder: Path, names: Mapping[Source, str]) -> None:
        super().__init__(folder, names)
        for source in names:
            copied = not source.page and os.path.isfile(source.path) and self._picture(source).exists()
            if copied and not filecmp.cmp(source.path, self._picture(source), shallow=False):
                raise self._in_the_way(source)

    def _place_picture(self, prediction: Prediction) -> Path:
        source, target = prediction.source, self._picture(prediction.source)
        if target.exists():
            if source.page and not _shows(target, prediction):
                raise self._in_the_way(source)
        elif source.page:
            _write(target, encode_png(prediction.page.image))
        else:
            with _writing(target):
                files.copy(source.path, target, contested=True)  # not a link: PPOCRLabel turns pictures in place
        return target

    def _picture(self, source: Source) -> Path:
        """Where the picture has to be, under a name that fits on a line and that a reader will take for an image."""
        suffix = ".png" if source.page else source.path.suffix
        folder, name = self._folder, self._names[source] + suffix
        if not source.page and self._stays_in(own := source.path.parent.resolve()):
            folder, name = folder / own.relative_to(folder.resolve()), source.path.name
        name = re.sub(r"^\.|[\x00-\x1f\\]", lambda match: f"%{ord(match[0]):02X}", name)
        stem, suffix = os.path.splitext(name) if suffix.lower() in IMAGE_SUFFIXES else (name, ".jpg")
        return folder / fitted_name(stem, suffix)

    def _stays_in(self, folder: Path) -> bool:
        return folder == self._folder.resolve()

    def _in_the_way(self, source: Source) -> ConfigError:
        target = self._picture(source)
        return ConfigError(f"{target} is another picture than {source}, which would replace it. Change --out.")


class LabelFile(BesidePictures):
    """`Label.txt`, for PPOCRLabel."""

    def __init__(self, folder: Path, names: Mapping[Source, str]) -> None:
        self._file, self._lines = folder / "Label.txt", list[str]()
        if self._file.exists():
            raise ConfigError(f"{self._file} exists, and may hold corrections. Move it away, or change --out.")
        super().__init__(folder, names)

    def add(self, prediction: Prediction) -> None:
        picture = self._place_picture(prediction)
        words = [
            {"transcription": found.text or _UNREAD, "points": found.polygon.astype(int).tolist(), "difficult": False}
            for found in prediction.detections
        ]
        # PPOCRLabel's paths start at the parent of the folder.
        self._lines.append(f"{self._folder.resolve().name}/{picture.name}\t{json.dumps(words)}\n")

    def finish(self) -> None:
        if self._lines:
            _write(self._file, "".join(self._lines).encode(errors="surrogateescape"))


class LabelMeFiles(BesidePictures):
    """`<image>.json`, for LabelMe and X-AnyLabeling. One that exists is kept: even unchanged, it may be approved."""

    def __init__(self, folder: Path, names: Mapping[Source, str]) -> None:
        super().__init__(folder, names)
        self._kept, self._written = list[Path](), set[Path]()
        pictures = list(map(self._picture, names))
        owners = {folded(str(_labels_of(picture))): picture for picture in pictures}
        folders = filter(os.path.isdir, dict.fromkeys(picture.parent for picture in pictures))
        present = [one / name for one in folders for name in file_names(one)]
        for picture in [*pictures, *(path for path in present if path.suffix.lower() in IMAGE_SUFFIXES)]:
            owner = owners.get(folded(str(_labels_of(picture))), picture)
            if folded(owner.name) != folded(picture.name):
                raise ConfigError(f"{picture} and {owner} would share {_labels_of(owner).name}. Rename one of them.")

    def add(self, prediction: Prediction) -> None:
        page = prediction.page
        if not (picture := self._placed_before(prediction)):
            picture = self._picture(prediction.source)
            if picture.exists() or not os.path.lexists(_labels_of(picture)):  # else those labels are another's
                self._place_picture(prediction)
        if os.path.lexists(target := _labels_of(picture)):
            self._kept.append(target)
            return
        words = [Instance(_with_few_corners(found.polygon), text=found.text or "") for found in prediction.detections]
        text = labelme.document(
            Page(picture.name, page.width, page.height, words, unchecked=True),
            Changes(),
            description=f"Predicted by psenet {psenet.__version__}.",
        )
        _write(target, text.encode(errors="backslashreplace"))
        self._written.add(target)

    def finish(self) -> None:
        if kept := [path for path in dict.fromkeys(self._kept) if path not in self._written]:
            _log.warning(
                f"Kept {counted(len(kept), 'label file')} that may hold corrections, such as {one_line(kept[0])}. "
                "To predict an image again, delete its file."
            )

    def _stays_in(self, folder: Path) -> bool:
        return folder.is_relative_to(self._folder.resolve())  # the tools search subfolders, and so does training

    def _placed_before(self, prediction: Prediction) -> Path | None:
        """If the folder is searched too, a page that an earlier run saved is an input now, and has taken its name."""
        source = prediction.source
        picture = self._folder / f"{source.output_name(source.path.stem)}.png"
        if not source.page or self._names[source] == picture.stem or not os.path.isfile(picture):
            return None
        return picture if _shows(picture, prediction) else None


def _shows(picture: Path, prediction: Prediction) -> bool:
    try:
        return np.array_equal(read_image(picture, upright=True), prediction.page.image)
    except DataError:
        return False


def _labels_of(picture: Path) -> Path:
    return picture.with_name(fitted_name(picture.stem, ".json"))


def _with_few_corners(polygon: np.ndarray) -> np.ndarray:
    """A traced outline has a corner at every step of its pixels, and nobody could drag them all."""
    if len(polygon) <= 4:
        return polygon
    thickness = 2 * cv2.contourArea(polygon) / max(cv2.arcLength(polygon, True), 1)
    corners = cv2.approxPolyDP(polygon, max(1, thickness / 12), True)[:, 0]
    return corners if len(corners) >= 4 else polygon


class Crops(Output):
    """`<image>_0001.png` and so on in reading order, and `index.jsonl` with a row for each."""

    option = "--crops"

    def __init__(self, folder: Path, names: Mapping[Source, str]) -> None:
        super().__init__(folder, names)
        if os.path.isdir(folder) and file_names(folder):  # a recogniser would read old crops among the new
            raise ConfigError(f"{folder} already holds files. Remove them, or give --crops a new folder.")

    def add(self, prediction: Prediction) -> None:
        """A page's rows follow its crops, so after an interruption the index names only whole files."""
        rows = []
        with _writing(index := self._folder / "index.jsonl", self.option):
            for number, found in enumerate(prediction.detections, 1):
                name = fitted_name(self._names[prediction.source], f"_{number:04d}.png")
                (self._folder / name).write_bytes(encode_png(prediction.page.crop(found)))
                row = {"crop": name} | prediction.place() | detection_to_json(found)
                rows.append(json.dumps(row, ensure_ascii=False) + "\n")
            with index.open("ab") as file:
                file.write("".join(rows).encode(errors="backslashreplace"))  # a file's name may not be text


def _write(path: Path, content: bytes) -> None:
    with _writing(path), files.replacing(path, contested=True) as file:
        file.write(content)


@contextlib.contextmanager
def _writing(path: Path, option: str = Output.option) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise StorageError(f"{path}: cannot write there ({error.strerror}). Choose another {option}.") from error


#: BGR. They take turns, so that neighbours that were found apart do not look like one word.
_COLOURS = ((60, 230, 0), (255, 60, 255), (255, 200, 0), (0, 170, 255))
_JPEG_MAX_SIDE = 65_500


def encode_overlay(image: np.ndarray, detections: Sequence[Detection]) -> bytes:
    """A JPEG of the size of the uint8 RGB `image`."""
    canvas = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    for index, found in enumerate(detections):
        # As thick as suits the word and not the picture, since a large page may have small print.
        thickness = int(np.clip(min(cv2.minAreaRect(found.polygon)[1]) / 12, 1, max(2, min(image.shape[:2]) / 300)))
        for colour, width in (((0, 0, 0), thickness + 1), (_COLOURS[index % len(_COLOURS)], thickness)):
            cv2.polylines(canvas, [found.polygon.astype(np.int32)], True, colour, width, cv2.LINE_AA)
    if (excess := max(canvas.shape) / _JPEG_MAX_SIDE) > 1:
        canvas = cv2.resize(canvas, [max(1, int(side / excess)) for side in canvas.shape[1::-1]])
    return cv2.imencode(".jpg", canvas, [cv2.IMWRITE_JPEG_QUALITY, 92])[1].tobytes()
