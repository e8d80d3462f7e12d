"""Reads text files as people really save them. Every text format goes through here."""

import codecs
import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import IO, TypeVar

from psenet.datasets.files import File
from psenet.datasets.formats.labels import LabelError, shown
from psenet.datasets.limits import MAX_DOCUMENT_BYTES, MAX_LINE_CHARACTERS
from psenet.datasets.problems import Problem
from psenet.errors import DataError

T = TypeVar("T")

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16's, with which it starts
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_CHUNK = 2**16


def open_document(file: File) -> IO[bytes]:
    """Opens a file that is to be read whole."""
    stream = file.open()
    if (size := stream.seek(0, io.SEEK_END)) > MAX_DOCUMENT_BYTES:
        stream.close()
        raise LabelError(f"expected at most {MAX_DOCUMENT_BYTES:,} bytes in one file, found {size:,}")
    stream.seek(0)
    return stream


def read_text(file: File) -> str:
    with _decoding(open_document(file)) as text:
        return text.read().lstrip("\ufeff").rstrip("\x1a")


def read_start(file: File) -> str:
    """Enough of a file to tell its format, or nothing if it cannot be read."""
    with suppress(DataError), file.open() as stream:
        return _decoding(io.BytesIO(stream.read(4 * _CHUNK))).read().replace("\ufeff", "")
    return ""


def tidy(line: str) -> str:
    """Files that were joined have byte order marks inside them, and DOS tools end theirs with Ctrl-Z."""
    return line.replace("\ufeff", "").strip().rstrip(",; \t\x1a")


def parse_lines(file: File, parse: Callable[[str], T]) -> Iterator[tuple[int, T] | Problem]:
    """Parses the lines that hold something, numbered as an editor does. A `LabelError` becomes a problem."""
    with _decoding(file.open()) as text:
        for number, whole in enumerate(iter(partial(text.readline, MAX_LINE_CHARACTERS + 1), ""), start=1):
            if len(whole) > MAX_LINE_CHARACTERS:
                yield Problem(file.place, number, f"the line has over {MAX_LINE_CHARACTERS:,} characters. Remove it.")
                return
            try:
                if line := tidy(whole):
                    yield number, parse(line)
            except LabelError as error:
                yield Problem(file.place, number, f"{error} in {shown(line)}. Mend or remove the line.")


def unquote(field: str) -> str:
    """A field without the spaces around it, and without the quotes that a spreadsheet adds."""
    field = field.strip()
    if len(field) >= 2 and field[0] == field[-1] == '"':
        return field[1:-1].replace('""', '"')
    return field


def _decoding(stream: IO[bytes]) -> io.TextIOWrapper:
    """It never fails: digits and commas are the same in every 8-bit encoding, so a wrong guess moves no point."""
    encoding = _encoding(stream)
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding, errors="replace")


def _encoding(stream: IO[bytes]) -> str:
    start = stream.read(256)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    if start.count(0) > len(start) / 4:  # the high bytes of digits and punctuation
        return "utf-16-be" if start[::2].count(0) > start[1::2].count(0) else "utf-16-le"
    for encoding in ("utf-8", "gb18030"):
        stream.seek(0)
        with suppress(UnicodeDecodeError):
            for _ in codecs.iterdecode(iter(partial(stream.read, _CHUNK), b""), encoding):
                pass
            return encoding
    return "cp1252"
