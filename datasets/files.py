"""Lists the files of a folder or a zip, in the same order on every platform."""

import io
import os
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from psenet.datasets.limits import MAX_ZIP_BYTES, MAX_ZIP_MEMBER_BYTES, MAX_ZIP_MEMBERS
from psenet.errors import DataError


@dataclass(frozen=True, slots=True)
class File:
    """A file on disk or in a zip. `name` has no folder, and `place` is the whole path, for messages."""

    name: str
    place: str
    open: Callable[[], IO[bytes]]

    @staticmethod
    def at(path: str | Path) -> "File":
        return File(os.path.basename(path), str(path), partial(open_file, path))


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts img_2 before img_10, whatever the case."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], name


def folded(name: str) -> str:
    """Names that are equal in this form are one file on Windows or macOS."""
    return unicodedata.normalize("NFC", name).casefold()


def file_names(folder: Path) -> list[str]:
    """The files directly in a folder, without hidden ones such as macOS's `._a.jpg`."""
    return _list(folder, folders=False)


def subfolders(folder: Path) -> list[Path]:
    return [folder / name for name in _list(folder, folders=True)]


def folder_files(folder: Path) -> list[File]:
    return [File.at(os.path.join(folder, name)) for name in file_names(folder)]


@contextmanager
def open_files(path: Path) -> Iterator[list[File]]:
    """The files directly in a folder, those at any depth in a zip, or the one file."""
    if path.is_dir():
        yield folder_files(path)
        return
    if path.is_file() and path.suffix.lower() != ".zip" and not zipfile.is_zipfile(path):
        yield [File.at(path)]
        return
    try:
        archive = zipfile.ZipFile(path)
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:
        reason = "is neither a folder nor a complete zip" if path.exists() else "does not exist"
        raise DataError(f"{path} {reason}. Give a folder or a zip of text files.") from error
    with archive:
        _check_size(archive, path)
        files = []
        for member in archive.infolist():
            name = PurePosixPath(member.filename.replace("\\", "/")).name
            place = f"{path}/{member.filename}"
            if not member.is_dir() and not _is_hidden(name):
                files.append(File(name, place, partial(_open_member, archive, member, place)))
        yield sorted(files, key=lambda file: natural_key(file.name))


def open_file(path: str | Path) -> IO[bytes]:
    try:
        return open(path, "rb")
    except OSError as error:
        raise DataError(f"{path}: cannot read the file ({error.strerror}). Check the file.") from error


def native_name(name: str) -> str:
    """A name from inside a file, as the file system spells it. They differ only without a UTF-8 locale."""
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        return os.fsdecode(name.encode(errors="surrogateescape"))
    return name


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _list(folder: Path, *, folders: bool) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if entry.is_dir() == folders]
    except OSError as error:
        raise DataError(f"{folder}: cannot list the folder ({error.strerror}). Check the path.") from error
    return sorted((name for name in names if not _is_hidden(name)), key=natural_key)


def _check_size(archive: zipfile.ZipFile, path: Path) -> None:
    members = archive.infolist()
    size = sum(member.file_size for member in members)
    if len(members) > MAX_ZIP_MEMBERS or size > MAX_ZIP_BYTES:
        raise DataError(
            f"{path}: unpacks to {len(members):,} files of {size:,} bytes, and the limits are {MAX_ZIP_MEMBERS:,} "
            f"and {MAX_ZIP_BYTES:,}. Unpack it, and give the folder."
        )


def _open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, place: str) -> IO[bytes]:
    if member.file_size > MAX_ZIP_MEMBER_BYTES:
        raise DataError(
            f"{place}: unpacks to {member.file_size:,} bytes, and the limit is {MAX_ZIP_MEMBER_BYTES:,}. "
            "Remove it from the zip."
        )
    try:
        with archive.open(member) as stream:
            return io.BytesIO(stream.read(member.file_size + 1))  # bounded, since a header may lie
    except Exception as error:  # each compression method has errors of its own, and so has a password
        raise DataError(f"{place}: cannot unpack it ({error}). Make the zip again.") from error
