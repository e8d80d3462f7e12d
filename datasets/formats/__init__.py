"""The label formats. To add one, write a module that defines a `Format`, and list it in `FORMATS`."""

from psenet.datasets.formats import (
    coco,
    ctw1500,
    funsd,
    icdar2013,
    icdar2015,
    labelme,
    mlt,
    mmocr,
    paddleocr,
    polygon,
    synthtext,
    td500,
    total_text,
)
from psenet.datasets.formats.labels import Format

#: Where several read some files alike, the first is named.
FORMATS: dict[str, Format] = {
    module.FORMAT.name: module.FORMAT
    for module in (
        icdar2015,
        mlt,
        polygon,
        icdar2013,
        ctw1500,
        total_text,
        td500,
        synthtext,
        paddleocr,
        mmocr,
        coco,
        labelme,
        funsd,
    )
}


def known_formats() -> str:
    """The end of a message."""
    return "The formats are:" + "".join(f"\n  {name:<11}{format.looks_like}" for name, format in FORMATS.items())
