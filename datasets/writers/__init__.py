"""The label formats that can be written. To add one, write a module that defines a `Writer`, and list it here."""

from psenet.datasets.writers import coco, icdar2015, labelme, paddleocr, yolo
from psenet.datasets.writers.pages import Writer

#: By the name that `FORMATS` reads them under.
WRITERS: dict[str, Writer] = {
    "paddleocr": paddleocr.WRITER,
    "icdar2015": icdar2015.WRITER,
    "coco": coco.WRITER,
    "labelme": labelme.WRITER,
    "yolo": yolo.WRITER,
}
