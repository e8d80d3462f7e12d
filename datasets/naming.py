"""Names an image's result file, alike for `predict`, `evaluate` and `score`."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import count, takewhile

from psenet.datasets.files import folded
from psenet.datasets.formats.labels import image_stem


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
