"""A table for each image, with a row for each word and a header that names the columns."""

from dataclasses import replace

from psenet.datasets.files import File
from psenet.datasets.formats.labels import LabelError
from psenet.datasets.formats.lines import header_of, line_format
from psenet.datasets.records import Instance


def _recognises(file: File) -> bool:
    return bool((columns := header_of(file)) and not columns.is_plain())


def _before_the_header(_: str) -> Instance:
    raise LabelError("expected a header such as x,y,width,height,text")


_LOOKS_LIKE = "<image>.csv with a header such as x,y,width,height,text"
FORMAT = replace(
    line_format("csv", "CSV", _LOOKS_LIKE, _before_the_header, None, (".csv", ".tsv", ".txt"), by_header=True),
    recognises=_recognises,
)
