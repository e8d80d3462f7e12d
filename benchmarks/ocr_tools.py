"""Scores a model inside RapidOCR and PaddleOCR.

    python -m benchmarks.ocr_tools MODEL [LABELS] [--limit N]

It needs `rapidocr`, `rapidocr_onnxruntime` and `paddleocr==2.10.0` beside psenet, and downloads nothing. Without LABELS
it takes the run's validation split. It fails if a tool's hmean is further than 0.03 from ours.
"""

import argparse
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import psenet
from psenet.configs.loader import DataOptions
from psenet.datasets.records import Record
from psenet.datasets.scoring import Counts, score_image
from psenet.datasets.sources import open_split
from psenet.detection.inference.export import export_for_paddleocr
from psenet.detection.inference.loading import Model, load_model

#: From RGB pixels to polygons.
Detect = Callable[[np.ndarray], Sequence[np.ndarray]]
OURS = "psenet.Detector"
LARGEST_GAP = 0.03


def ours(model: Path, overrides: Sequence[str] = ()) -> Detect:
    detector = psenet.Detector(model, device="cpu", overrides=overrides)
    return lambda image: [found.polygon for found in detector(image)]


def bgr(image: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(image[..., ::-1])


def compare_scores(own: Detect, model: Model, pages: Sequence[Record], work: Path) -> bool:
    """Each tool gets the settings that the export prints, and no others that bear on its boxes."""
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
    import paddleocr
    import rapidocr
    import rapidocr_onnxruntime

    threads = model.place("cpu").threads
    onnx, paddle = (export_for_paddleocr(model, work / format, format) for format in ("onnx", "paddle"))
    first = rapidocr_onnxruntime.RapidOCR(**onnx["rapidocr_onnxruntime"], intra_op_num_threads=threads)
    others = {"EngineConfig.onnxruntime.intra_op_num_threads": threads, "Global.log_level": "error"}
    latest = rapidocr.RapidOCR(params=onnx["rapidocr"]["params"] | others)
    unused = dict.fromkeys(("rec_model_dir", "cls_model_dir"), str(work / "paddle"))  # or it would download them
    ocr = paddleocr.PaddleOCR(**paddle["paddleocr"], **unused, use_gpu=False, cpu_threads=threads, show_log=False)
    detectors: dict[str, Callable[[np.ndarray], Any]] = {
        OURS: own,
        "rapidocr_onnxruntime": lambda image: first(bgr(image), use_cls=False, use_rec=False)[0],
        "rapidocr": lambda image: latest(bgr(image), use_cls=False, use_rec=False).boxes,
        "paddleocr": lambda image: ocr.text_detector(bgr(image))[0],
    }
    print(f"{'':24}{'hmean':>8}{'to ours':>9}")
    scores = {}
    for name, detect in detectors.items():
        counts = Counts()
        for page in pages:
            polygons = [] if (found := detect(page.image)) is None else list(map(np.float32, found))
            counts += score_image(polygons, page.instances, model.config.test_cfg.protocol)
        scores[name] = counts.hmean
        print(f"{name:24}{scores[name]:8.4f}{scores[name] - scores[OURS]:+9.4f}", flush=True)

    labelled = Counter(word.text for word in pages[0].instances if word.text and not word.ignore)
    read = Counter(word for _, text, _ in first(bgr(pages[0].image))[0] or [] for word in text.split())
    print(f"On the first page, RapidOCR reads {(read & labelled).total()} of {labelled.total()} words as labelled.")
    return all(abs(score - scores[OURS]) <= LARGEST_GAP for score in scores.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", metavar="MODEL", type=Path)
    parser.add_argument("labels", metavar="LABELS", nargs="?", help="as --data of `psenet evaluate`")
    parser.add_argument("--limit", type=int, metavar="N", help="use the first so many pages")
    parser.add_argument("-o", dest="overrides", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()

    model = load_model(arguments.model, overrides=arguments.overrides, data=DataOptions(test=arguments.labels))
    records = open_split(model.config.data, "test" if arguments.labels else "val", model.config.train_cfg.seed)
    pages = [records[index] for index in range(len(records))[: arguments.limit]]
    own = ours(arguments.model, arguments.overrides)
    print(f"{len(pages)} of {records.describe()}, at short_size {model.short_size}")
    with tempfile.TemporaryDirectory() as work:
        close = compare_scores(own, model, pages, Path(work))
    if not close:
        raise SystemExit(f"A tool's hmean is further than {LARGEST_GAP} from ours.")


if __name__ == "__main__":
    main()
