"""YOLO: a line for each word, with a class and then a centre and size, or corners, as shares of the image's size."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import yaml

from psenet.datasets.files import File
from psenet.datasets.formats.attributes import means_ignored
from psenet.datasets.formats.labels import ImageLabels, LabelError, Reading, to_polygon
from psenet.datasets.formats.lines import MAX_SHARE, leading_numbers, line_format, split_fields
from psenet.datasets.formats.shapes import centred_box
from psenet.datasets.formats.text import read_start
from psenet.datasets.records import Instance

_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels", "data.yaml", "dataset.yaml", "data.yml")


def _parse(line: str) -> Instance:
    fields = split_fields(line)
    numbers = leading_numbers(fields)
    if len(numbers) < max(len(fields), 5) or len(numbers) % 2 == 0:
        raise LabelError(f"expected a class and then 4 numbers or pairs of them, found {len(numbers)} numbers")
    category, *shares = numbers
    if category < 0 or not category.is_integer():
        raise LabelError(f"expected the number of a class first, found {category:g}")
    if not 1 - MAX_SHARE <= min(shares) <= max(shares) <= MAX_SHARE:
        raise LabelError(f"expected shares of the image's size, found {min(shares):g} to {max(shares):g}")
    return Instance(centred_box(*shares) if len(shares) == 4 else to_polygon(shares), category=f"{category:.0f}")


def _read(file: File) -> Reading:
    if file.name.lower() not in _NAME_FILES:
        for entry in _LINES.read(file):  # gt_a.txt is for gt_a.png here
            yield replace(entry, image=os.path.splitext(file.name)[0]) if isinstance(entry, ImageLabels) else entry


def _with_names(folder: Path) -> Callable[[ImageLabels], ImageLabels]:
    paths = (above / name for above in [folder, *folder.parents][:3] for name in _NAME_FILES)
    names = next(filter(None, (_class_names(File.at(path)) for path in paths if os.path.isfile(path))), {})

    def named(word: Instance) -> Instance:
        name = names.get(word.category) or word.category
        return replace(word, category=name, ignore=means_ignored(name))

    return lambda labels: replace(labels, instances=tuple(map(named, labels.instances)))


def _class_names(file: File) -> dict[str, str]:
    names: object = read_start(file).strip().splitlines()
    if file.name.endswith((".yaml", ".yml")):
        names = None
        with suppress(yaml.YAMLError, AttributeError, RecursionError):  # the classes then go by number
            names = yaml.load(read_start(file), yaml.BaseLoader).get("names")
    pairs = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else ())
    return {str(index): name.strip() for index, name in pairs if isinstance(name, str)}


_LINES = line_format(
    "yolo", "YOLO", "<image>.txt with lines of a class and shares of the size", _parse, lambda *_: True, (".txt",)
)
FORMAT = replace(_LINES, read=_read, upright=True, relative=True, covers_folder=True, context=_with_names)
