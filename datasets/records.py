"""What every source of labelled images hands out."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Instance:
    """One labelled word. `polygon` is (points, 2) as x, y in the image's pixels."""

    polygon: NDArray[np.float32]
    ignore: bool = False
    text: str = ""


@dataclass(frozen=True, eq=False)
class Record:
    """One image, (height, width, 3) RGB, with its words. `name` identifies it in messages and results."""

    name: str
    image: NDArray[np.uint8]
    instances: tuple[Instance, ...]


class Records(Protocol):
    """A sequence of records in a fixed order. Any number of threads may read it at once."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Record: ...

    def name(self, index: int) -> str:
        """The record's name, without decoding its image."""

    def describe(self) -> str:
        """One line for the user: how many images, in what format, from where."""

    def fingerprint(self) -> str:
        """A digest of the names and labels in order. It stays the same when the data moves elsewhere."""
