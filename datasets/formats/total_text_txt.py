"""Total-Text as text: `x: [[...]], y: [[...]], ornt: [u'h'], transcriptions: [u'EXIT']`, which may wrap over lines."""

import re
from collections.abc import Iterator

from psenet.datasets.files import File
from psenet.datasets.formats.json_values import polygon_of
from psenet.datasets.formats.labels import IGNORED_TEXT, Format, LabelError, Reading, gather, named_image, shown
from psenet.datasets.formats.text import first_lines, parse_lines
from psenet.datasets.problems import Problem
from psenet.datasets.records import Instance

_START = re.compile(r"x:\s*\[")
_RECORD = re.compile(
    r"x:[\s\[]+([^\s\[\]][^\[\]]*)\]+,?\s*y:[\s\[]+([^\s\[\]][^\[\]]*)\]+"
    r"(?:,?\s*ornt:\s*\[([^\]]*)\])?(?:,?\s*transcriptions:\s*\[(.*)\])?"
)


def _read(file: File) -> Reading:
    if (lines := first_lines(file)) and not any(map(_START.match, lines)):
        yield Problem(file.place, None, "no line starts with x:, so the file is passed over.", fatal=False)
    else:
        yield from gather(named_image(file), _words(file), file)


def _words(file: File) -> Iterator[Instance | Problem]:
    records: list[tuple[int, list[str]]] = []
    for line in parse_lines(file, str):
        if isinstance(line, Problem):
            yield line
        elif records and not _START.match(line[1]):
            records[-1][1].append(line[1])
        else:
            records.append((line[0], [line[1]]))
    for number, lines in records:
        try:
            yield _parse(" ".join(lines), number)
        except LabelError as error:
            yield Problem(file.place, number, f"{error} in {shown(' '.join(lines))}. Fix or remove the record.")


def _parse(record: str, line: int) -> Instance:
    if not (found := _RECORD.fullmatch(record)):
        raise LabelError("expected x: [[...]], y: [[...]], ornt: [...], transcriptions: [...]")
    xs, ys = (numbers.replace(",", " ").split() for numbers in found.groups()[:2])
    if len(xs) != len(ys):
        raise LabelError(f"expected as many x as y, found {len(xs)} and {len(ys)}")
    orientation, text = (re.sub(r"""^u?(['"])(.*)\1$""", r"\2", part.strip()) for part in found.groups("")[2:])
    ignore = orientation == "#" or text in ("#", IGNORED_TEXT)
    polygon = polygon_of([[x, y] for x, y in zip(xs, ys, strict=True)])
    return Instance(polygon, ignore, IGNORED_TEXT if ignore else text, line)


FORMAT = Format(
    name="total_text_txt",
    title="Total-Text",
    looks_like="poly_gt_<image>.txt with lines of x: [[...]], y: [[...]]",
    suffixes=(".txt",),
    recognises=lambda file: any(map(_START.match, first_lines(file))),
    read=_read,
)
