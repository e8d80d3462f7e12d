"""Read and write Paddle's weight files, which are pickles, without letting one run code.

`paddle.load` unpickles anything. The reader here builds only numeric arrays and plain containers.
"""

import codecs
import contextlib
import pickle
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy

from psenet.errors import CheckpointError


def read_pickle(path: Path, opened: BinaryIO | None = None) -> dict[str, Any]:
    """Read a `.pdparams` or `.pdopt` file. Its tensors become arrays, and the rest stays as it was saved."""
    try:
        with contextlib.nullcontext(opened) if opened else path.open("rb") as stream:
            content = _plain(_ArrayUnpickler(stream).load())
    except _Refused as error:
        raise CheckpointError(
            f"{path}: holds {error}, and loading that could run code. Only arrays and plain values are read. "
            "If you trust the file, load it with paddle.load and save its state dict alone."
        ) from None
    except Exception as error:  # damage can surface as almost any exception
        raise _unreadable(path, error) from error
    if not isinstance(content, dict) or not all(isinstance(key, str) for key in content):
        raise CheckpointError(
            f"{path}: expected a state dict with names as keys, found this {type(content).__name__} instead. "
            "Give a file written by paddle.save(model.state_dict(), ...)."
        )
    return content


def read_weights(path: Path, opened: BinaryIO | None = None) -> dict[str, np.ndarray]:
    """Read the arrays of a `.pdparams` or `.safetensors` file, which the caller may have `opened`."""
    if path.suffix != ".safetensors":
        return {key: value for key, value in read_pickle(path, opened).items() if isinstance(value, np.ndarray)}
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, TypeError, safetensors.SafetensorError) as error:  # TypeError: a type that NumPy lacks
        raise _unreadable(path, error) from error


def write_arrays(stream: BinaryIO, arrays: Mapping[str, np.ndarray]) -> None:
    """Write a file that `paddle.load` reads. Equal keys and values give equal bytes, in whatever order."""
    pickler = _ArrayPickler(stream, protocol=4)
    pickler.fast = True  # no memo, through which the bytes would depend on which objects are shared
    pickler.dump({key: np.asarray(arrays[key], order="C") for key in sorted(arrays)})


class _ArrayPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return NotImplemented
        # NumPy's own recipe names a private module that moved in 2.0, which older versions then can't import.
        return np.ndarray, (0,), value.__reduce__()[2]


class _Refused(Exception):
    """The pickle asks for something other than data."""


def _blank_array(*_: object) -> np.ndarray:
    """An array for the pickle to fill. The real constructor could also wrap a buffer of raw pointers."""
    return np.empty(0)


def _numeric_dtype(name: str, *_: object) -> np.dtype:
    dtype = np.dtype(name, copy=True)
    if dtype.kind not in "biufc":
        raise _Refused(f"an array of type {dtype}")
    return dtype


def _scalar(dtype: np.dtype, data: bytes) -> np.generic:
    return np.frombuffer(data, dtype)[0]


_ALLOWED: dict[str, object] = {
    "numpy.ndarray": _blank_array,
    "numpy.dtype": _numeric_dtype,
    "numpy.core.multiarray._reconstruct": _blank_array,
    "numpy._core.multiarray._reconstruct": _blank_array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
    "collections.OrderedDict": OrderedDict,
    "builtins.tuple": tuple,
    # Protocol 2 has Python 2's names, and no opcode for bytes.
    "__builtin__.tuple": tuple,
    "_codecs.encode": codecs.encode,
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if (qualified := f"{module}.{name}") not in _ALLOWED:
            raise _Refused(f"a reference to {qualified}")
        return _ALLOWED[qualified]


def _plain(value: Any) -> Any:
    """Unwrap the (name, array) pairs that `paddle.save` makes of tensors in nested dicts."""
    match value:
        case dict():
            return {key: _plain(item) for key, item in value.items()}
        case (str(), np.ndarray() as array):
            return array
    return value


def _unreadable(path: Path, error: Exception) -> CheckpointError:
    if not path.exists():
        return CheckpointError(f"{path}: no such file. Check the path.")
    if isinstance(error, OSError):
        return CheckpointError(f"{path}: {error.strerror or error}. Give a weights file that you can read.")
    return CheckpointError(
        f"{path}: damaged, or not a .pdparams, .pdopt or .safetensors file ({error}). Copy or download it again."
    )
