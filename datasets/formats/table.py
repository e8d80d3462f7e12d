"""One table for all images, with a row for each word and a header that names the columns."""

from collections import defaultdict
from dataclasses import replace

from psenet.datasets.files import File
from psenet.datasets.formats.columns import Columns
from psenet.datasets.formats.labels import Format, LabelError, Reading, gather, image_path
from psenet.datasets.formats.lines import header_of, titles_of
from psenet.datasets.formats.text import parse_lines
from psenet.datasets.problems import Problem
from psenet.datasets.records import Instance


def _recognises(file: File) -> bool:
    return bool((columns := header_of(file)) and "image" in columns.names)


def _read(file: File) -> Reading:
    columns, image, titles = None, "", titles_of(file)
    words, sizes = defaultdict[str, list[Instance | Problem]](list), dict[str, tuple[int, int] | None]()

    def parse(line: str) -> Instance | None:
        nonlocal columns, image
        image = ""
        if columns is None:
            if not (columns := Columns.of(line)) and line.lstrip() not in titles:
                raise LabelError("expected a header such as filename,xmin,ymin,xmax,ymax,text")
            return None
        row = columns.row(line)
        image = image_path(row.get("image"))
        sizes.setdefault(image, columns.size(row))
        return columns.word(row)

    for parsed in parse_lines(file, parse, keep_tabs=True):
        if isinstance(parsed, Problem):
            words[image].append(parsed)
        elif parsed[1]:
            words[image].append(replace(parsed[1], line=parsed[0]))
    yield from (problem for problem in words[""] if isinstance(problem, Problem))
    for image, size in sizes.items():
        yield from gather(image, words[image], file, size=size)


FORMAT = Format(
    name="table",
    title="CSV",
    looks_like="one CSV file with a header such as filename,xmin,ymin,xmax,ymax,text",
    suffixes=(".csv", ".tsv", ".txt"),
    per_image=False,
    recognises=_recognises,
    read=_read,
)
