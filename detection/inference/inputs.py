"""Turns files, folders and patterns into a list of pages, each with a name of its own for its outputs."""

import contextlib
import glob
import os
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from psenet.datasets.files import file_names, folded, natural_key, subfolders
from psenet.datasets.images import IMAGE_SUFFIXES, read_header
from psenet.datasets.result_files import distinct_names
from psenet.detection.inference.documents import DEFAULT_DPI, Picture, open_document
from psenet.detection.inference.logits import Logits
from psenet.detection.inference.pages import Page, to_page, with_square_pixels
from psenet.detection.inference.predictor import Predictor
from psenet.detection.inference.recognition import Recogniser
from psenet.errors import DataError
from psenet.models.postprocess import Detection

#: How the names of our own overlays end. They are taken as input only when named one by one.
OVERLAY_SUFFIX = ".overlay.jpg"
_SUFFIXES = IMAGE_SUFFIXES | {".pdf"}


class Source(NamedTuple):
    """A plain image, or one page of a PDF or of a multi-page TIFF."""

    path: Path
    #: From 1, and None for a plain image.
    page: int | None = None

    def __str__(self) -> str:
        return f"{self.path}, page {self.page}" if self.page else str(self.path)

    def output_name(self, stem: str) -> str:
        return f"{stem}_p{self.page:04d}" if self.page else stem


def find_files(arguments: Sequence[str], outputs: Sequence[Path] = ()) -> tuple[list[Path], Counter[str]]:
    """Each image and PDF once, in the order given, and how many other files of each kind were passed over.

    A file that is missing stays in the list, to be reported in its turn. The search of a folder does not enter
    `outputs`, which may hold copies from an earlier run.
    """
    taken: dict[str, Path] = {}
    passed_over: dict[str, str] = {}
    avoided = {folder.resolve() for folder in outputs}
    for argument in map(os.path.expanduser, arguments):
        found: list[tuple[Path, str | None]]
        if os.path.isdir(argument):
            found = list(_walk(Path(argument), avoided))
        elif os.path.exists(argument) or not re.search(r"[*?[]", argument):
            found = [(Path(argument), None)]
        else:  # Windows shells leave patterns to the program
            found = []
            for match in map(Path, sorted(glob.glob(argument, recursive=True), key=natural_key)):
                found += _walk(match, avoided) if match.is_dir() else [(match, _other_kind(match))]
        if all(kind for _, kind in found):
            raise DataError(f"{argument}: no image was found there. Give PDF, JPEG, PNG, BMP, GIF, TIFF or WebP files.")
        for path, kind in found:
            key = os.path.normcase(os.path.abspath(path))
            if kind:
                passed_over[key] = kind
            else:
                taken.setdefault(key, path)
    return list(taken.values()), Counter(kind for key, kind in passed_over.items() if key not in taken)


def _walk(folder: Path, avoided: set[Path]) -> Iterator[tuple[Path, str | None]]:
    """Each entry, and what kind it is if it is to be passed over."""
    names, folders = file_names(folder), subfolders(folder)
    yield from ((folder / name, _other_kind(folder / name)) for name in names)
    hidden = set(os.listdir(folder)).difference(names, (subfolder.name for subfolder in folders))
    yield from ((folder / name, "hidden") for name in hidden)
    for subfolder in folders:
        if subfolder.is_symlink():  # it may loop
            yield subfolder, "linked folder"
        elif subfolder.resolve() in avoided:
            yield subfolder, "output folder"
        else:
            yield from _walk(subfolder, avoided)


def _other_kind(path: Path) -> str | None:
    if path.name.endswith(OVERLAY_SUFFIX):
        return OVERLAY_SUFFIX
    suffix = path.suffix.lower()
    return None if suffix in _SUFFIXES or _is_readable(path) else suffix or "without a suffix"


def _is_readable(path: Path) -> bool:
    """Downloads and scanners give images any suffix, or none. A file that is named is read by its content too."""
    if not os.path.isfile(path):  # a pipe would block
        return False
    with contextlib.suppress(DataError), open_document(path) as document:
        if not document.paged:
            read_header(path, str(path))  # so that a video is not read whole
            document.read(1)
        return True
    return False


def list_pages(paths: Sequence[Path]) -> list[Source]:
    """Decodes nothing. A file that cannot be opened counts as one image, to be reported in its turn."""
    sources = []
    for path in paths:
        numbers: Sequence[int | None] = [None]
        if os.path.isfile(path):  # a pipe can be read only once
            with contextlib.suppress(DataError), open_document(path) as document:
                numbers = range(1, document.pages + 1) if document.paged else numbers
        sources += [Source(path, number) for number in numbers]
    return sources


def output_names(sources: Sequence[Source]) -> dict[Source, str]:
    """A file's stem, or where several share one, as much of their paths as tells them apart. Then a page's number.

    An image's name never depends on the PDFs beside it: where `a.pdf` would take the name of `a_p0001.png`, it yields.
    """
    paths = dict.fromkeys(source.path for source in sources)
    pdfs = {path: None for path in paths if path.suffix.lower() == ".pdf"}
    stems = _distinct_stems([path for path in paths if path not in pdfs]) | _distinct_stems(list(pdfs))
    names = {source: stems[source.path] for source in sources if not source.page and source.path not in pdfs}
    taken = set(map(folded, names.values()))
    for path, group in groupby([source for source in sources if source not in names], lambda source: source.path):
        pages, longer = list(group), f"{stems[path]}_{path.suffix[1:]}"
        choices = chain([stems[path], longer], (f"{longer}_{number}" for number in count(2)))
        stem = next(stem for stem in choices if taken.isdisjoint(folded(page.output_name(stem)) for page in pages))
        names |= {page: page.output_name(stem) for page in pages}
        taken.update(folded(names[page]) for page in pages)
    return names


def _distinct_stems(files: Sequence[Path]) -> dict[Path, str]:
    paths = ["/".join(Path(os.path.abspath(path)).parts[1:]) for path in files]
    return dict(zip(files, distinct_names(paths, lambda path: Path(path).stem), strict=True))


@dataclass(frozen=True, eq=False)
class Prediction:
    source: Source
    page: Page
    #: Whether its EXIF orientation made it differ from the stored pixels.
    turned: bool
    by_lines: bool = False
    has_text: bool = False

    @property
    def detections(self) -> Sequence[Detection]:
        """What the outputs hold: the words, or the lines."""
        return self.page.lines if self.by_lines else self.page.words

    def place(self) -> dict[str, Any]:
        """What it takes to map a polygon back to its document."""
        page = self.page
        place = {"image": str(self.source.path), "page": page.number, "width": page.width, "height": page.height}
        return place | ({"dpi": page.dpi} if page.dpi else {})

    def to_json(self) -> dict[str, Any]:
        result = self.place() | {"detections": list(map(detection_to_json, self.page.words))}
        if self.by_lines:
            positions = {word: position for position, word in enumerate(self.page.words)}
            result["lines"] = [
                detection_to_json(line) | {"words": [positions[word] for word in line.words]}
                for line in self.page.lines
            ]
        if self.has_text:
            result["text"] = self.page.text
        if self.page.is_incomplete:
            result["incomplete"] = True
        return result


def detection_to_json(found: Detection) -> dict[str, Any]:
    result = {"polygon": found.polygon.astype(int).tolist(), "score": round(found.score, 4)}
    return result if found.text is None else result | {"text": found.text}


def predict_files(
    predictor: Predictor,
    sources: Sequence[Source],
    *,
    upright: bool = True,
    dpi: float = DEFAULT_DPI,
    lines: bool = False,
    recogniser: Recogniser | None = None,
) -> Iterator[Prediction | str]:
    """For each source in order: its prediction, or the reason why it could not be read."""
    waiting: deque[tuple[Source, Picture] | str] = deque()

    def readable() -> Iterator[np.ndarray]:
        for source, picture in zip(sources, _read_all(sources, upright, dpi), strict=True):
            waiting.append(picture if isinstance(picture, str) else (source, picture))
            if not isinstance(picture, str):
                yield with_square_pixels(picture)

    def decoded(logits: Logits) -> Logits:
        logits.decode(predictor.config)  # while the network runs on the next image
        return logits

    for logits in predictor.each(readable(), decoded):
        while isinstance(first := waiting.popleft(), str):
            yield first
        source, picture = first
        page = to_page(source.page or 1, picture, logits, predictor.config)
        yield Prediction(source, recogniser.read(page) if recogniser else page, picture.turned, lines, bool(recogniser))
    yield from map(str, waiting)


def _read_all(sources: Sequence[Source], upright: bool, dpi: float) -> Iterator[Picture | str]:
    """Each document stays open for all of its pages."""
    for path, group in groupby(sources, lambda source: source.path):
        pages = list(group)
        with contextlib.ExitStack() as stack:
            document = None
            for source in pages:
                try:
                    document = document or stack.enter_context(open_document(path, dpi=dpi, upright=upright))
                    if document.pages != len(pages):
                        raise DataError(f"{path}: it is a pipe, or is still being written. Give a finished file.")
                    yield document.read(source.page or 1)
                except DataError as error:
                    missing = isinstance(error.__cause__, FileNotFoundError)  # a folder may as well have been meant
                    yield f"{path}: no such file or folder. Check the path." if missing else str(error)
