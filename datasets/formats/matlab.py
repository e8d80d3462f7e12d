"""Reads the variables of a MATLAB file, after checking its structure: a damaged one crashes SciPy's whole process.

After a header, the file is a series of elements, each a type, a size and data. An array is an element that holds
elements: its flags, its shape, its name, and then its values or, for a cell array, further arrays.
"""

import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psenet.datasets.files import File
from psenet.datasets.formats.labels import LabelError, shown
from psenet.datasets.formats.text import open_document
from psenet.datasets.limits import MAX_DOCUMENT_BYTES

_HEADER_BYTES = 128
_BYTE_ORDERS = {b"\0\1IM": "<", b"\1\0MI": ">"}
_ARRAY, _COMPRESSED = 14, 15
_VALUE_TYPES = frozenset({1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 16, 17, 18})
_CELL_CLASS, _VALUE_CLASSES = 1, frozenset({4, *range(6, 16)})
_COMPLEX_FLAG = 0x800
_MAX_DEPTH = 8


def read_variables(file: File, *names: str) -> list[NDArray[Any]]:
    from scipy.io import loadmat  # slow to import, and few data sets need it

    with open_document(file) as stream:
        _check_structure(stream.read(), names)
        stream.seek(0)
        try:
            found = loadmat(stream, variable_names=names)
        except Exception as error:  # SciPy has no one error for a damaged file
            raise LabelError(f"expected a whole MATLAB file, found {shown(error)}") from error
    for name in names:
        if not isinstance(found.get(name), np.ndarray):
            raise LabelError(f"expected an array named {name}, found none")
    return [found[name] for name in names]


def numbers_in(cell: Any) -> NDArray[Any]:
    if not isinstance(cell, np.ndarray) or cell.dtype.kind not in "iuf":
        raise LabelError(f"expected numbers, found {shown(cell)}")
    return cell


def strings_in(cell: Any) -> list[str]:
    return [str(item) for item in np.ravel(cell)]


def _check_structure(data: bytes, names: Sequence[str]) -> None:
    """The variables with these names must be whole, and hold only cells, text and real numbers."""
    order = _BYTE_ORDERS.get(data[_HEADER_BYTES - 4 : _HEADER_BYTES])
    if order is None:
        raise LabelError("expected a MATLAB file as `save -v7` writes it, found another header")
    try:
        for kind, body in _elements(memoryview(data)[_HEADER_BYTES:], order):
            start = zlib.decompressobj().decompress(body[:4096], 256) if kind == _COMPRESSED else bytes(body[:256])
            if any(name.encode() in start for name in names):
                if kind == _COMPRESSED:
                    [(kind, body)] = _elements(_inflate(body), order)
                _check_array(kind, body, order, depth=0)
    except (ValueError, struct.error, zlib.error) as error:
        raise LabelError(f"expected a whole MATLAB file of cells, text and numbers ({error})") from error


def _inflate(body: memoryview) -> memoryview:
    inflater = zlib.decompressobj()
    data = inflater.decompress(body, MAX_DOCUMENT_BYTES)
    if inflater.unconsumed_tail:
        raise ValueError(f"a variable has over {MAX_DOCUMENT_BYTES:,} bytes")
    return memoryview(data)


def _elements(data: memoryview, order: str) -> Iterator[tuple[int, memoryview]]:
    position = 0
    while position < len(data):
        kind, size = struct.unpack_from(f"{order}2I", data, position)
        if kind >> 16:  # up to four bytes, which share eight with their type and size
            yield kind & 0xFFFF, data[position + 4 : position + 8][: kind >> 16]
            position += 8
            continue
        if position + 8 + size > len(data):
            raise ValueError("it is cut short")
        yield kind, data[position + 8 : position + 8 + size]
        position += 8 + size + (0 if kind == _COMPRESSED else -size % 8)


def _check_array(kind: int, body: memoryview, order: str, depth: int) -> None:
    if kind != _ARRAY or depth > _MAX_DEPTH or len(body) % 8:
        raise ValueError("an array is damaged")
    if not body:
        return
    (_, flags), (_, shape), _name, *content = _elements(body, order)
    bits, _ = struct.unpack(f"{order}2I", flags)
    sides = struct.unpack(f"{order}{len(shape) // 4}I", shape)
    if len(sides) < 2:
        raise ValueError("an array has no shape")
    if bits & 0xFF == _CELL_CLASS and len(content) == math.prod(sides):
        for cell in content:
            _check_array(*cell, order, depth + 1)
        return
    holds_values = bits & 0xFF in _VALUE_CLASSES and not bits & _COMPLEX_FLAG and len(content) == 1
    # MATLAB stores no data for a blank text.
    if not holds_values or content[0][0] not in _VALUE_TYPES or math.prod(sides) > max(len(content[0][1]), 1024):
        raise ValueError("an array is damaged, or of another kind")
