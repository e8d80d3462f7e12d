"""Lists the files of a folder or a zip, in the same order on every platform."""

import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from psenet.errors import DataError

#: Far above any real label file. It keeps a zip from unpacking to more than memory holds.
MAX_ZIP_MEMBER_BYTES = 2**28


@dataclass(frozen=True)
class File:
    """A file on disk or in a zip. `name` has no folder, and `place` is the whole path, for messages."""

    name: str
    place: str
    read: Callable[[], bytes]


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts img_2 before img_10, whatever the case."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name


def file_names(folder: Path) -> list[str]:
    """The files directly in a folder, without hidden ones such as macOS's `._a.jpg`."""
    return _list(folder, folders=False)


def subfolders(folder: Path) -> list[Path]:
    return [folder / name for name in _list(folder, folders=True)]


def folder_files(folder: Path) -> list[File]:
    paths = (folder / name for name in file_names(folder))
    return [File(path.name, str(path), partial(_read_file, path)) for path in paths]


@contextmanager
def open_files(path: Path) -> Iterator[list[File]]:
    """The files directly in a folder, or at any depth in a zip."""
    if path.is_dir():
        yield folder_files(path)
        return
    try:
        archive = zipfile.ZipFile(path)
    except (OSError, zipfile.BadZipFile) as error:
        reason = "is neither a folder nor a complete zip" if path.exists() else "does not exist"
        raise DataError(f"{path} {reason}. Give a folder or a zip of text files.") from error
    with archive:
        files = []
        for member in archive.infolist():
            name = PurePosixPath(member.filename.replace("\\", "/")).name
            place = f"{path}/{member.filename}"
            if not member.is_dir() and not _is_hidden(name):
                files.append(File(name, place, partial(_read_member, archive, member, place)))
        yield sorted(files, key=lambda file: natural_key(file.name))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _list(folder: Path, *, folders: bool) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if entry.is_dir() == folders]
    except OSError as error:
        raise DataError(f"{folder}: cannot list the folder ({error.strerror}). Check the path.") from error
    return sorted((name for name in names if not _is_hidden(name)), key=natural_key)


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"{path}: cannot read the file ({error.strerror}). Check the file.") from error


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, place: str) -> bytes:
    if member.file_size > MAX_ZIP_MEMBER_BYTES:
        raise DataError(
            f"{place}: unpacks to {member.file_size:,} bytes, and the limit is {MAX_ZIP_MEMBER_BYTES:,}. "
            "Remove it from the zip."
        )
    try:
        return archive.read(member)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:  # the last: a password
        raise DataError(f"{place}: cannot unpack it ({error}). Make the zip again.") from error
