"""MLT: as ICDAR 2015, with the name of a script before the text."""

from psenet.datasets.formats.labels import IGNORED_TEXT, to_polygon
from psenet.datasets.formats.lines import line_format, numbers_and_rest, separator_of, split_fields
from psenet.datasets.formats.text import unquote
from psenet.datasets.records import Instance

_SCRIPTS = frozenset(
    {"Arabic", "Bangla", "Chinese", "Hindi", "Japanese", "Korean", "Latin", "Mixed", "None", "Symbols", "null"}
)


def names_a_script(line: str) -> bool:
    fields = split_fields(line, maxsplit=9)
    return len(fields) == 10 and unquote(fields[8]) in _SCRIPTS


def _parse(line: str) -> Instance:
    coordinates, rest = numbers_and_rest(line, 8)
    script, _, text = map(unquote, rest.partition(separator_of(line) or " "))
    return Instance(to_polygon(coordinates), (text or script) == IGNORED_TEXT, text)


def _typical(line: str, _: Instance) -> bool:
    return names_a_script(line)


FORMAT = line_format("mlt", "MLT", "gt_<image>.txt with lines of x1,y1,...,x4,y4,SCRIPT,TEXT", _parse, _typical)
