"""Reads the variables of a MATLAB file."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from psenet.datasets.files import File
from psenet.datasets.formats.labels import LabelError, shown
from psenet.datasets.formats.matlab.structure import check_structure
from psenet.datasets.formats.text import open_document


def read_variables(file: File, *names: str) -> list[NDArray[Any]]:
    from scipy.io import loadmat  # slow to import, and few data sets need it

    with open_document(file) as stream:
        check_structure(stream.read(), names)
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
