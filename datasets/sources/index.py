"""The labels of a whole data set in one flat buffer, which can be a file that all loader workers map.

The buffer holds each image's labels, then where each starts (uint64), then a JSON summary, then two uint64:
the number of images and the size of the summary.
"""

import json
import mmap
import struct
from array import array
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from psenet.datasets.files import native_name
from psenet.datasets.records import Instance

_COUNTS = struct.Struct("<4I")
_TRAILER = struct.Struct("<2Q")


class Labels(NamedTuple):
    name: str
    instances: tuple[Instance, ...]
    file: str = ""
    line: int | None = None

    def encode(self) -> bytes:
        """Packs hold these bytes too, so a change here needs a new pack version. docs/data.md gives the layout."""
        name, file = (text.encode(errors="surrogateescape") for text in (self.name, self.file))
        texts = [word.text.encode(errors="replace") for word in self.instances]
        table = [
            value
            for word, text in zip(self.instances, texts, strict=True)
            for value in (len(word.polygon), len(text), word.line or 0, word.ignore)
        ]
        counts = _COUNTS.pack(len(name), len(file), self.line or 0, len(texts))
        return b"".join([counts, name, file, struct.pack(f"<{len(table)}I", *table), _points(self.instances), *texts])

    @staticmethod
    def decode(data: bytes) -> "Labels":
        name_size, file_size, line, count = _COUNTS.unpack_from(data)
        start = _COUNTS.size + name_size + file_size
        table = np.frombuffer(data, "<u4", 4 * count, start).reshape(count, 4).tolist()
        points = np.frombuffer(data, "<f4", 2 * sum(row[0] for row in table), start + 16 * count)
        text_at, points, words = start + 16 * count + points.nbytes, points.astype(np.float32).reshape(-1, 2), []
        for point_count, text_size, word_line, ignore in table:
            text = data[text_at : text_at + text_size].decode()
            words.append(Instance(points[:point_count], bool(ignore), text, word_line or None))
            text_at, points = text_at + text_size, points[point_count:]
        file = _name(data[_COUNTS.size + name_size : start])
        return Labels(Labels.decode_name(data), tuple(words), file, line or None)

    @staticmethod
    def decode_name(data: bytes) -> str:
        """Several times faster than `decode`, for those who go through all names."""
        return _name(data[_COUNTS.size : _COUNTS.size + _COUNTS.unpack_from(data)[0]])

    def essence(self) -> bytes:
        """What training sees. Transcriptions are left out, so mending one does not change a fingerprint."""
        shape = [(len(word.polygon), bool(word.ignore)) for word in self.instances]
        return f"{self.name}\0{shape}".encode(errors="surrogateescape") + _points(self.instances)


class IndexWriter:
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._bounds = stream, array("Q", [0])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def add(self, labels: Labels) -> None:
        self._bounds.append(self._bounds[-1] + self._stream.write(labels.encode()))

    def finish(self, summary: dict[str, Any]) -> None:
        text = json.dumps(summary).encode()
        self._stream.write(np.array(self._bounds, "<u8").tobytes() + text + _TRAILER.pack(len(self), len(text)))
        self._stream.flush()


class LabelIndex:
    def __init__(self, buffer: bytes | mmap.mmap) -> None:
        count, summary_size = _TRAILER.unpack(buffer[-_TRAILER.size :])
        summary_at = len(buffer) - _TRAILER.size - summary_size
        self.summary: dict[str, Any] = json.loads(buffer[summary_at : -_TRAILER.size])
        self._buffer, self._count, self._bounds_at = buffer, count, summary_at - 8 * (count + 1)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Labels:
        return Labels.decode(self._encoded(index))

    def name(self, index: int) -> str:
        return Labels.decode_name(self._encoded(index))

    def _encoded(self, index: int) -> bytes:
        start, end = struct.unpack_from("<2Q", self._buffer, self._bounds_at + 8 * range(self._count)[index])
        return self._buffer[start:end]


def _points(words: Sequence[Instance]) -> bytes:
    return np.concatenate([word.polygon for word in words], dtype="<f4").tobytes() if words else b""


def _name(data: bytes) -> str:
    return native_name(data.decode(errors="surrogateescape"))
