"""Wraps a batch, or the failure to make it, for its way through `paddle.io.DataLoader`.

Left alone, Paddle hangs on an exception, ends the epoch at a batch with no array, dies on an empty array,
and reads uint16 as bfloat16. A parcel always has an array, and hides from Paddle all that it would mishandle.
"""

import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from psenet.errors import DataError, InputError, LoaderError

_WIDENED = {"uint16": np.int32, "uint32": np.int64, "uint64": np.int64}


@dataclass
class Fault:
    """An exception as text, since the exception itself may not survive pickling."""

    message: str
    is_input_error: bool

    @staticmethod
    def of(error: BaseException, doing: str) -> "Fault":
        return Fault(str(error), True) if isinstance(error, InputError) else Fault.crash(error, doing)

    @staticmethod
    def crash(error: BaseException, doing: str) -> "Fault":
        return Fault(f"{doing} failed:\n{''.join(traceback.format_exception(error)).rstrip()}", False)


@dataclass
class _Slot:
    index: int


@dataclass
class _Layout:
    """Neither a sequence nor a mapping, so Paddle does not look inside."""

    content: Any


def pack(batch: Any) -> list[Any]:
    arrays: list[Any] = [np.zeros(1, np.uint8)]

    def take(leaf: Any) -> Any:
        if isinstance(leaf, paddle.Tensor):
            leaf = leaf.numpy()
        if not _is_numeric(leaf):
            return leaf
        leaf = leaf.astype(_WIDENED.get(leaf.dtype.name, leaf.dtype), order="C", copy=False)
        if leaf.size == 0:
            return leaf
        arrays.append(leaf)
        return _Slot(len(arrays) - 1)

    return [_Layout(_map_leaves(take, batch)), arrays]


def unpack(parcel: list[Any]) -> Any:
    """The batch with tensors for arrays. Raises the failure if that is what the parcel holds."""
    layout, tensors = parcel
    if isinstance(layout.content, Fault):
        raise (DataError if layout.content.is_input_error else LoaderError)(layout.content.message)

    def give(leaf: Any) -> Any:
        if isinstance(leaf, _Slot):
            return tensors[leaf.index]
        return paddle.to_tensor(leaf) if _is_numeric(leaf) else leaf

    return _map_leaves(give, layout.content)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _map_leaves(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_leaves(function, item) for item in value)
    return function(value)
