"""A disk that fails on request. Every Python process with this folder on its PYTHONPATH runs this first.

`$FAULTY_DISK` names a run folder. While `<folder>.armed` holds `[fault, call, part of a path]`, the next such call
on a file in the folder meets that fault, once. The process that meets it renames the request to `<folder>.met`.
"""

import builtins
import errno
import io
import json
import os
import sys
import time

FOLDER = os.environ.get("FAULTY_DISK", "")
SLOW_SECONDS = 0.3
_open, _fsync = io.open, os.fsync


def _watched(path: object) -> bool:
    """Logs don't count: nothing depends on them."""
    if not isinstance(path, str | os.PathLike):
        return False
    path = os.path.abspath(path)
    return (path + "/").startswith(FOLDER + "/") and not path.startswith(FOLDER + "/logs")


def _meet(call: str, path: object) -> None:
    if not _watched(path):
        return
    try:
        with _open(f"{FOLDER}.armed", "rb") as file:
            fault, wanted, part = json.load(file)
        if call != wanted or part not in str(path):
            return
        os.rename(f"{FOLDER}.armed", f"{FOLDER}.met")
    except FileNotFoundError:
        return
    if fault != "slow":
        raise OSError(getattr(errno, fault), os.strerror(getattr(errno, fault)), str(path))
    time.sleep(SLOW_SECONDS)


class _File(io.FileIO):
    def write(self, data):
        _meet("write", self.name)
        return super().write(data)


def _faulty_open(file, mode="r", buffering=-1, *args, **options):
    if mode not in ("wb", "ab", "r+b") or not _watched(file):
        return _open(file, mode, buffering, *args, **options)
    buffered = io.BufferedRandom if "+" in mode else io.BufferedWriter
    return buffered(_File(file, mode)) if buffering else _File(file, mode)


def _faulty_fsync(descriptor: int) -> None:
    _meet("fsync", os.readlink(f"/proc/self/fd/{descriptor}"))
    _fsync(descriptor)


def _audit(event: str, arguments: tuple) -> None:
    if event in ("os.rename", "os.mkdir") or (event == "open" and arguments[2] & os.O_CREAT):
        _meet(event.removeprefix("os."), arguments[0])


if FOLDER:
    builtins.open = io.open = _faulty_open
    os.fsync = _faulty_fsync
    sys.addaudithook(_audit)
