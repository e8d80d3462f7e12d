"""SynthText: one `gt.mat`, with `imnames`, `wordBB` and `txt` for all images."""

from typing import Any

from psenet.datasets.files import File
from psenet.datasets.formats.json_values import parse_each
from psenet.datasets.formats.labels import Format, LabelError, Reading, gather, image_path, to_polygon
from psenet.datasets.formats.matlab import numbers_in, read_variables, strings_in
from psenet.datasets.limits import MAX_INSTANCES
from psenet.datasets.problems import Problem
from psenet.datasets.records import Instance


def _read(file: File) -> Reading:
    names, boxes, texts = (cells.ravel() for cells in read_variables(file, "imnames", "wordBB", "txt"))
    if not len(names) == len(boxes) == len(texts):
        raise LabelError(f"expected as many imnames, wordBB and txt, found {len(names)}, {len(boxes)} and {len(texts)}")
    for parsed in parse_each(zip(names, boxes, texts, strict=True), _parse_image, "wordBB", file):
        if isinstance(parsed, Problem):
            yield parsed
        else:
            yield from gather(*parsed, file)


def _parse_image(cells: tuple[Any, Any, Any]) -> tuple[str, list[Instance]]:
    """The corners are 2x4xN, or 2x4 for one word. Each text is a block of words."""
    name, corners, blocks = cells
    if numbers_in(corners).size and (corners.shape[:2] != (2, 4) or corners.size > 8 * MAX_INSTANCES):
        raise LabelError(f"expected corners of shape 2x4xN for at most {MAX_INSTANCES:,} words, found {corners.shape}")
    quads = corners.reshape(2, 4, corners.size // 8).T.reshape(-1, 8).tolist()
    words = " ".join(strings_in(blocks)).split()
    if len(words) != len(quads):  # detection needs only the corners
        words = [""] * len(quads)
    instances = [Instance(to_polygon(quad), text=word) for quad, word in zip(quads, words, strict=True)]
    return image_path("".join(strings_in(name))), instances


FORMAT = Format(
    name="synthtext",
    title="SynthText",
    looks_like="one gt.mat with imnames, wordBB and txt",
    suffixes=(".mat",),
    per_image=False,
    recognises=lambda file: file.name.lower() == "gt.mat",
    read=_read,
)
