"""What every source of labelled images hands out."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from psenet.datasets.images import GONE, Header, ImageSize, decode_image, measure_image, read_encoded, read_header
from psenet.datasets.problems import Problem
from psenet.errors import DataChangedError, DataError

#: The flag that `predict` sets in a LabelMe file. Whoever has checked the labels unticks it.
MODEL_LABELLED = "model-labelled"


@dataclass(frozen=True, eq=False, slots=True)
class Instance:
    """One labelled word. `polygon` is (points, 2) as x, y in the image's pixels."""

    polygon: NDArray[np.float32]
    ignore: bool = False
    text: str = ""
    #: In its label file, if that has a line for each word.
    line: int | None = None
    #: As its label file names it. It serves to choose the words, and is not stored.
    category: str = ""
    #: Generated words with the same number are on one line of text, and their polygons begin at the top left of their
    #: letters. Label files tell neither.
    text_line: int | None = None


@dataclass(frozen=True, eq=False)
class Record:
    """One image, (height, width, 3) RGB, with its words. `name` identifies it in messages and results."""

    name: str
    image: NDArray[np.uint8]
    instances: tuple[Instance, ...]
    #: The short side that training scales it to, if its source has one of its own.
    short_size: int | None = None


@dataclass(frozen=True, eq=False)
class Entry:
    """A record as its source holds it, before the image is decoded."""

    name: str
    image: Path | bytes | NDArray[np.uint8]
    instances: tuple[Instance, ...]
    #: Whether the labels are for the picture as its EXIF orientation turns it.
    upright: bool = False
    #: Where the labels were read.
    file: str | None = None
    line: int | None = None
    short_size: int | None = None
    #: The size that the image had when the run began. With another, the labels may no longer fit.
    stored_size: ImageSize | None = None

    def header(self) -> Header:
        """The image's size and orientation, with no decoding."""
        if isinstance(self.image, np.ndarray):
            return Header(self.image.shape[1], self.image.shape[0], orientation=1)
        return read_header(self.image, self._place)

    def load(self) -> Record:
        pixels = self.image if isinstance(self.image, np.ndarray) else self._decode(self.image)
        return Record(self.name, pixels, self.instances, self.short_size)

    @property
    def _place(self) -> str:
        return str(self.image) if isinstance(self.image, Path) else self.name

    def _decode(self, image: Path | bytes) -> NDArray[np.uint8]:
        if self.stored_size == GONE:  # so its absence is no outage
            raise DataError(f"{self._place}: the image could not be read when the run began. Check the file.")
        data = read_encoded(image) if isinstance(image, Path) else image
        pixels = decode_image(data, self._place, upright=self.upright)
        if self.stored_size and (size := measure_image(data)) != self.stored_size:
            raise DataChangedError(
                f"{self._place}: the image has changed since the run began, from {self.stored_size} to {size}. "
                "Put it back, or if its labels fit it as it is now, resume with --reload-data."
            )
        return pixels


@dataclass
class ImageNotes:
    """What a run has learned about the images of a source, which their labels do not tell."""

    #: The digest of each image whose file has the same bytes as another's, by index.
    twins: Mapping[int, str] = field(default_factory=dict)
    #: Changes when the run takes up other images under the same labels. Until then it is empty.
    revision: str = ""


class Records(ABC):
    """A sequence of records in a fixed order. Any number of threads may read it at once."""

    #: The name of the labels' format, or of the source's type.
    format: str
    #: What was found wrong on opening.
    problems: Sequence[Problem] = ()
    #: Whether an entry is only looked up, rather than drawn or made by a user's code.
    stored = False
    #: A run sets these on each source that it reads.
    notes: ImageNotes | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def entry(self, index: int) -> Entry: ...

    @abstractmethod
    def name(self, index: int) -> str:
        """The record's name, without making its entry."""

    def instances(self, index: int) -> tuple[Instance, ...]:
        """The record's words. A source that can do so gives them without reading the image."""
        return self.entry(index).instances

    def image_file(self, index: int) -> Path | None:
        """Where the record's image lies, if that is known without making its entry."""
        return None

    @abstractmethod
    def describe(self) -> str:
        """One line for the user: how many images, in what format, from where."""

    @abstractmethod
    def fingerprint(self) -> str:
        """A digest of the names and labels in order. It stays the same when the data moves elsewhere."""

    def weights(self) -> tuple[tuple[int, float], ...]:
        """Consecutive runs of records: how long each is, and how often its images appear in an epoch."""
        return ((len(self), 1.0),)

    def real(self) -> NDArray[np.bool_]:
        """For each record, False if it is made up to be trained on beside real ones."""
        return np.ones(len(self), bool)

    def real_indices(self) -> NDArray[np.intp]:
        """Those of the real records, or of all if none is real."""
        real = self.real()
        return np.flatnonzero(real if real.any() else ~real)

    def unchecked(self) -> NDArray[np.bool_]:
        """For each record, True if its labels still have the flag `MODEL_LABELLED`."""
        return np.zeros(len(self), bool)

    def twins(self) -> Mapping[int, str]:
        """As in `ImageNotes`."""
        return self.notes.twins if self.notes else {}

    def revision(self) -> str:
        """As in `ImageNotes`."""
        return self.notes.revision if self.notes else ""

    def drawn_on(self, photographs: "Records") -> "Records":
        """The same records, where those that are drawn on other images use these."""
        return self

    def __getitem__(self, index: int) -> Record:
        return self.entry(index).load()

    def __iter__(self) -> Iterator[Record]:
        return (self[index] for index in range(len(self)))
