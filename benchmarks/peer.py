"""Scores and times a model beside PP-OCRv6 small, which is RapidOCR's own detector, on the same pages.

    python -m benchmarks.peer LABELS [--model MODEL] [--lines] [--turned] [--limit N]

It needs the extra `text`, and downloads nothing. The two take turns on each page, so that both meet the same load.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import cv2
import numpy as np

import psenet
from benchmarks.machine import describe_processor
from psenet.configs.schema import Source
from psenet.datasets.records import Record
from psenet.datasets.scoring import Counts, score_image
from psenet.datasets.sources import open_source
from psenet.detection.inference.recognition import open_rapidocr
from psenet.system.machine import usable_cores

#: From RGB pixels to polygons.
Detect = Callable[[np.ndarray], Sequence[np.ndarray]]
PEER = "PP-OCRv6 small"


def ours(model: str, lines: bool) -> Detect:
    detector = psenet.Detector(model, device="cpu")

    def detect(image: np.ndarray) -> list[np.ndarray]:
        (page,) = detector.pages(image)
        return [found.polygon for found in (page.lines if lines else page.words)]

    return detect


def theirs() -> Detect:
    ocr = open_rapidocr(usable_cores())

    def detect(image: np.ndarray) -> list[np.ndarray]:
        boxes = ocr(cv2.cvtColor(image, cv2.COLOR_RGB2BGR), use_cls=False, use_rec=False).boxes
        return [] if boxes is None else [np.array(box, np.float32) for box in boxes]

    return detect


def read_pages(labels: str, limit: int | None = None) -> list[Record]:
    return list(open_source(Source(type="TextDataset", path=labels, limit=limit), "LABELS"))


def turned(page: Record, turns: int) -> Record:
    """By so many quarters anticlockwise."""
    for _ in range(turns):
        last = page.image.shape[1] - 1
        labels = (replace(one, polygon=one.polygon[:, ::-1] * (1, -1) + (0, last)) for one in page.instances)
        page = Record(page.name, np.ascontiguousarray(np.rot90(page.image)), tuple(labels))
    return page


def compare(detectors: dict[str, Detect], pages: Sequence[Record]) -> None:
    counts = dict.fromkeys(detectors, Counts())
    seconds: dict[str, list[float]] = {name: [] for name in detectors}
    for page in pages:
        for name, detect in detectors.items():
            time.sleep(0.05)  # the last one's threads spin for a moment
            start = time.perf_counter()
            polygons = detect(page.image)
            seconds[name].append(time.perf_counter() - start)
            counts[name] += score_image(polygons, page.instances)
    print(f"{'':24}{'precision':>10}{'recall':>8}{'hmean':>8}{'median s':>10}{'to the peer':>13}")
    for name, total in counts.items():
        median = statistics.median(seconds[name])
        ratio = median / statistics.median(seconds[PEER])
        print(f"{name:24}{total.precision:10.3f}{total.recall:8.3f}{total.hmean:8.3f}{median:10.3f}{ratio:12.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("labels", metavar="LABELS", help="as --data of `psenet evaluate`")
    parser.add_argument("--model", default="builtin")
    parser.add_argument("--lines", action="store_true", help="score our lines, and not our words")
    parser.add_argument("--turned", action="store_true", help="turn the pages by one, two and three quarters in turn")
    parser.add_argument("--limit", type=int, metavar="N", help="use the first so many pages")
    arguments = parser.parse_args()

    pages = read_pages(arguments.labels, arguments.limit)
    if arguments.turned:
        pages = [turned(page, 1 + number % 3) for number, page in enumerate(pages)]
    print(f"{len(pages)} pages, on {describe_processor()}")
    compare({arguments.model: ours(arguments.model, arguments.lines), PEER: theirs()}, pages)


if __name__ == "__main__":
    main()
