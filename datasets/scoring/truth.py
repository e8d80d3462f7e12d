"""Reads ground truth for scoring, which needs no images."""

from pathlib import Path

from psenet.datasets.files import open_files
from psenet.datasets.formats.detection import choose_labels
from psenet.datasets.formats.labels import ImageLabels, image_stem
from psenet.datasets.naming import distinct_names
from psenet.datasets.problems import Problem, without_problems
from psenet.datasets.records import Instance
from psenet.datasets.sources.folders import find_label_folder, unread_subfolders
from psenet.datasets.sources.pack import Pack, is_pack
from psenet.datasets.sources.strays import without_results
from psenet.errors import DataError

#: Each image's words, under the name that its result file has.
Truth = dict[str, tuple[Instance, ...]]


def read_ground_truth(path: Path, format_name: str | None) -> tuple[Truth, list[str]]:
    """The words in a folder, a zip, a label file or a pack, and the warnings about them."""
    if is_pack(path):
        pack = Pack(path)
        names = distinct_names([pack.name(index) for index in range(len(pack))])
        return {name: pack.entry(index).instances for index, name in enumerate(names)}, []
    if path.is_dir():
        path = find_label_folder(path, "ground truth", format_name)
    with open_files(path) as files:
        labels, passed_over = without_results(files)
        format, chosen = choose_labels(labels, format_name, str(path), "--format")
        entries = [*unread_subfolders(path), *passed_over, *format.read_all(chosen)]
    images: dict[str, ImageLabels] = {}
    entry: ImageLabels
    for entry in without_problems(entries):
        image = image_stem(entry.image) if format.per_image else entry.image
        if (first := images.setdefault(image, entry)) is not entry:
            raise DataError(f"{entry.file}: {first.file} labels {image} too. Keep one of them.")
    if not images:
        raise DataError(f"{path} holds no labels. Give {format.looks_like}.")
    names = list(images) if format.per_image else distinct_names(list(images))
    truth = {name: entry.instances for name, entry in zip(names, images.values(), strict=True)}
    return truth, [str(problem) for problem in entries if isinstance(problem, Problem)]
