"""The names and the text of the result files that psenet writes. Predicting needs these, and nothing of scoring."""

import hashlib
import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import count, takewhile

import numpy as np
from numpy.typing import NDArray

from psenet.datasets.files import folded
from psenet.datasets.formats.labels import image_stem

#: In bytes, on the common file systems.
_LONGEST_NAME = 255


def format_result(polygons: Sequence[NDArray]) -> str:
    """The text of one image's result file, as the ICDAR server wants it: in integers, and clockwise on screen."""
    lines = []
    for polygon in polygons:
        points = np.rint(polygon).astype(np.int64)
        x, y = points.T
        # Rounding can turn a sliver inside out, and for one such line the server refuses a whole submission.
        clockwise = points if x @ np.roll(y, -1) >= y @ np.roll(x, -1) else points[::-1]
        lines.append(",".join(map(str, clockwise.flat)) + "\n")
    return "".join(lines)


def result_file_name(name: str) -> str:
    return fitted_name(f"res_{name}", ".txt")


def result_entry_name(name: str) -> str:
    """A zip's names are UTF-8, whatever the locale. A name that is not loses bytes, so a digest keeps it apart."""
    try:
        return result_file_name(os.fsencode(name).decode())
    except UnicodeError:
        return result_file_name(name.encode(errors="replace").decode().replace("?", "_") + _digest(name))


def fitted_name(stem: str, suffix: str) -> str:
    """The two joined. If that is too long for a file's name, a digest takes the place of the stem's end."""
    if len((stem + suffix).encode(errors="replace")) <= _LONGEST_NAME:
        return stem + suffix
    end = _digest(stem) + suffix
    room = max(0, _LONGEST_NAME - len(end.encode(errors="replace")))
    return stem[: len(stem.encode(errors="replace")[:room].decode(errors="ignore"))] + end


def _digest(name: str) -> str:
    return "~" + hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:12]


def distinct_names(paths: Sequence[str], stem_of: Callable[[str], str] = image_stem) -> list[str]:
    """Each image's stem, or where several share one, as much of their paths as tells them apart.

    `paths` have forward slashes. The folders that namesakes share are left out, so the root makes no difference.
    """
    names = [stem_of(path) for path in paths]
    namesakes = defaultdict(list)
    for index, name in enumerate(names):
        namesakes[folded(name)].append(index)
    taken = set(namesakes)
    for indices in (indices for indices in namesakes.values() if len(indices) > 1):
        folders = [paths[index].split("/")[:-1] for index in indices]
        shared = sum(1 for _ in takewhile(lambda level: len(set(level)) == 1, zip(*folders, strict=False)))
        for index, folder in zip(indices, folders, strict=True):
            suffix = posixpath.basename(paths[index])[len(names[index]) + 1 :] if folders.count(folder) > 1 else ""
            wanted = "_".join(filter(None, [*folder[shared:], names[index], suffix]))
            choices = (wanted if number == 1 else f"{wanted}_{number}" for number in count(1))
            names[index] = next(name for name in choices if folded(name) not in taken)
            taken.add(folded(names[index]))
    return names
