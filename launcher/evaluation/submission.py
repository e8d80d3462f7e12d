"""Writes `test_cfg.result_path`: a result file for every image, in a zip for the ICDAR server or in a folder."""

import os
import re
import sys
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from numpy.typing import NDArray

from psenet.datasets.formats.labels import image_stem
from psenet.datasets.records import Records
from psenet.datasets.scoring import format_result
from psenet.errors import ConfigError, DataError
from psenet.launcher.checkpoints import storage

#: Takes an image's name and its detections.
WriteResult = Callable[[str, Sequence[NDArray]], None]

_RESERVED = re.compile(r'[\x00-\x1f\\:*?"<>|]' if sys.platform == "win32" else r"[\x00\\]")


@contextmanager
def writing_results(path: Path, records: Records) -> Iterator[WriteResult]:
    """Each result is written as it comes. A zip takes the place of an earlier one only once it is whole."""
    _require_distinct_names(records)
    try:
        if path.suffix.lower() == ".zip":
            path.parent.mkdir(parents=True, exist_ok=True)
            with storage.replacing(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
                yield lambda image, polygons: archive.writestr(_entry_name(image), format_result(polygons))
        else:
            path.mkdir(parents=True, exist_ok=True)
            yield lambda image, polygons: storage.save_text(path / _file_name(image), format_result(polygons))
    except OSError as error:
        raise ConfigError(
            f"test_cfg.result_path is {str(path)!r}, which cannot be written: {error.strerror or error}. "
            "Choose another with -o test_cfg.result_path=PATH, or None."
        ) from error


def _require_distinct_names(records: Records) -> None:
    first: dict[str, int] = {}
    for index in range(len(records)):
        name = _entry_name(records.name(index))
        if (other := first.setdefault(name, index)) != index:
            raise DataError(
                f"test_cfg.result_path: the results of {records.name(other)} and {records.name(index)} would both "
                f"be {name}. Rename one of the images, or add -o test_cfg.result_path=None."
            )


def _file_name(image: str) -> str:
    return f"res_{_RESERVED.sub('_', image_stem(image))}.txt"


def _entry_name(image: str) -> str:
    """A zip's names are UTF-8, whatever the locale."""
    return os.fsencode(_file_name(image)).decode(errors="replace")
