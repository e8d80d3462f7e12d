"""A user's own data set class, named in the config as `module:Class`."""

import functools
import hashlib
import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from psenet.configs.schema import Source
from psenet.datasets.images import decode_image, read_image
from psenet.datasets.loading.instances import InstancePerThread
from psenet.datasets.loading.lmdb_sharing import sharing_lmdb
from psenet.datasets.records import Instance, Record, Records
from psenet.errors import ConfigError, DataError, PSENetError


def open_custom(source: Source, key: str) -> Records:
    maker = _import_class(source.type, key)
    arguments = dict(source.arguments)
    try:
        inspect.signature(maker).bind(**arguments)
    except TypeError as error:
        raise ConfigError(
            f"{key}: {source.type} cannot be built from the keys {sorted(arguments)}: {error}. "
            f"Give the section the keys that it takes: {inspect.signature(maker)}."
        ) from None
    dataset = InstancePerThread(functools.partial(maker, **arguments))
    try:
        return _CustomRecords(dataset, source.type, len(dataset))
    except PSENetError:
        raise
    except Exception as error:
        raise DataError(
            f"{key}: building {source.type} from {arguments} raised {_where(error)}. Mend the class or its keys."
        ) from error


def _import_class(name: str, key: str) -> Any:
    module, _, attribute = name.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        with sharing_lmdb():
            return functools.reduce(getattr, attribute.split("."), importlib.import_module(module))
    except Exception as error:
        raise ConfigError(
            f"{key}.type: importing {name} raised {_where(error)}. "
            f"Write it as module:Class, with a module that can be imported from {os.getcwd()}."
        ) from error


def _where(error: Exception) -> str:
    """An exception on one line, with its last place outside psenet and the import system."""
    ours = (str(Path(__file__).parents[1]), "<frozen", os.path.dirname(importlib.__file__))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}: {error}"


class _CustomRecords:
    def __init__(self, dataset: InstancePerThread, title: str, length: int) -> None:
        self._dataset, self._title, self._length = dataset, title, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Record:
        item, name = self._dataset[index], self.name(index)
        if not isinstance(item, Mapping) or not {"image", "polygons"} <= item.keys():
            found = f"the keys {list(item)}" if isinstance(item, Mapping) else f"a {type(item).__name__}"
            raise DataError(f"{name}: found {found}. Return a dict with 'image' and 'polygons'.")
        return Record(name, _image(item["image"], name), _instances(item["polygons"], item.get("ignore"), name))

    def name(self, index: int) -> str:
        return f"{self._title}[{index}]"

    def describe(self) -> str:
        return f"{self._length:,} images from {self._title}"

    def fingerprint(self) -> str:
        """Reading every item could take hours, so this sees only the class and its length."""
        return hashlib.sha256(self.describe().encode()).hexdigest()


def _image(value: Any, name: str) -> NDArray[np.uint8]:
    if isinstance(value, bytes | bytearray | memoryview):
        return decode_image(bytes(value), name)
    if isinstance(value, str | os.PathLike):
        return read_image(os.fspath(value))
    image = np.asarray(value)
    if image.dtype == np.uint8 and image.size and image.ndim == 2:
        image = np.dstack([image] * 3)
    if image.dtype != np.uint8 or image.shape[2:] != (3,) or not image.size:
        raise DataError(
            f"{name}: 'image' is {image.dtype} of shape {image.shape}. "
            "Return uint8 RGB of shape (height, width, 3), encoded bytes or a path."
        )
    return np.array(image, order="C")  # a copy, since the class may keep its array


def _instances(polygons: Any, ignore: Any, name: str) -> tuple[Instance, ...]:
    try:
        shapes = [np.array(polygon, np.float32).reshape(-1, 2) for polygon in polygons]
        flags = [False] * len(shapes) if ignore is None else [bool(flag) for flag in ignore]
        valid = len(flags) == len(shapes) and all(shape.size and np.isfinite(shape).all() for shape in shapes)
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise DataError(
            f"{name}: 'polygons' is {polygons!r:.200} and 'ignore' is {ignore!r:.100}. "
            "Return a list of polygons, each a list of finite [x, y], and one flag for each polygon."
        )
    return tuple(Instance(shape, flag) for shape, flag in zip(shapes, flags, strict=True))
