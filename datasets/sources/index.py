"""Holds the labels of a whole data set in a few flat buffers.

Every loader worker has a copy. Here a quadrilateral takes 41 bytes and its text, and no Python object.
"""

import hashlib
import os
from array import array
from collections.abc import Iterable

import numpy as np

from psenet.datasets.records import Instance


class _Blobs:
    """Byte strings laid end to end."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.bounds = array("I", [0])

    def append(self, blob: bytes) -> None:
        self.data += blob
        self.bounds.append(len(self.data))

    def __getitem__(self, index: int) -> bytearray:
        return self.data[self.bounds[index] : self.bounds[index + 1]]


class LabelIndex:
    """The name and the words of each image, in the order given. Positions count from 0."""

    def __init__(self, images: Iterable[tuple[str, Iterable[Instance]]]) -> None:
        self._names, self._polygons, self._texts = _Blobs(), _Blobs(), _Blobs()
        self._ignored = bytearray()
        self._word_bounds = array("I", [0])
        for name, words in images:
            self._names.append(os.fsencode(name))  # the file's own bytes, whatever the locale
            for word in words:
                self._polygons.append(np.asarray(word.polygon, np.float32).tobytes())
                self._texts.append(word.text.encode(errors="replace"))
                self._ignored.append(word.ignore)
            self._word_bounds.append(len(self._ignored))

    def __len__(self) -> int:
        return len(self._word_bounds) - 1

    def name(self, position: int) -> str:
        return os.fsdecode(bytes(self._names[position]))

    def instances(self, position: int) -> tuple[Instance, ...]:
        return tuple(
            Instance(
                polygon=np.frombuffer(self._polygons[word], np.float32).reshape(-1, 2),
                ignore=bool(self._ignored[word]),
                text=self._texts[word].decode(),
            )
            for word in range(self._word_bounds[position], self._word_bounds[position + 1])
        )

    def digest(self) -> str:
        """Covers what training sees. Transcriptions are left out, so mending one does not stop a resume."""
        digest = hashlib.sha256(self._word_bounds)
        digest.update(self._ignored)
        for blobs in (self._names, self._polygons):
            digest.update(blobs.bounds)
            digest.update(blobs.data)
        return digest.hexdigest()
