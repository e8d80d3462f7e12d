"""What a label format is, and what its reader yields."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from psenet.datasets.files import File
from psenet.datasets.records import Instance
from psenet.errors import DataError

T = TypeVar("T")


@dataclass(frozen=True)
class Problem:
    """Something wrong in a file. `line` counts from 1, and `message` gives the value and the remedy."""

    file: str
    line: int | None
    message: str

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}:{self.line}"
        return f"{place}: {self.message}"


@dataclass(frozen=True)
class ImageLabels:
    """The words of one image, and where they were read. `image` is the image's name without its suffix."""

    image: str
    instances: tuple[Instance, ...]
    file: str
    line: int | None = None


@dataclass(frozen=True, kw_only=True)
class Format:
    #: What users give as `format`.
    name: str
    title: str
    #: The files and lines that it expects, for messages.
    looks_like: str
    #: Whether a file of this name would hold labels.
    owns: Callable[[str], bool]
    #: Whether some files that it owns are in this format, rather than another with the same names.
    recognises: Callable[[Sequence[File]], bool]
    #: The images of one file, be it one or many. It goes on past a problem, so that all can be listed.
    read: Callable[[File], Iterator[ImageLabels | Problem]]

    def read_all(self, files: Iterable[File]) -> Iterator[ImageLabels | Problem]:
        for file in files:
            if self.owns(file.name):
                yield from self.read(file)


def without_problems(entries: Iterable[T | Problem]) -> Iterator[T]:
    """Passes entries on, and raises `DataError` at the first problem."""
    for entry in entries:
        if isinstance(entry, Problem):
            raise DataError(str(entry))
        yield entry
