"""Fine-tunes on a few pages, several times, and scores each model beside `builtin` on other pages.

    python -m benchmarks.few_pages LABELS [--pages 4] [--draws 5] [--score 20] [--skip N] [-o KEY=VALUE ...]

The pages to score on are drawn first, and no draw trains on them or on another draw's pages.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from random import Random

from benchmarks.peer import Detect, ours, read_pages
from psenet.datasets.images import encode_png
from psenet.datasets.records import Record
from psenet.datasets.scoring import Counts, score_image
from psenet.detection.inference.loading import load_model


def hmean(detect: Detect, pages: Sequence[Record]) -> float:
    return sum((score_image(detect(page.image), page.instances) for page in pages), Counts()).hmean


def finetune(pages: Sequence[Record], folder: Path, overrides: Sequence[str]) -> Path:
    """Returns the run's folder. The pages have labels of four corners."""
    labels, run = folder / "labels", folder / "run"
    labels.mkdir(parents=True)
    for number, page in enumerate(pages):
        (labels / f"{number}.png").write_bytes(encode_png(page.image))
        rows = [[*one.polygon.ravel().tolist(), "###" if one.ignore else one.text or "?"] for one in page.instances]
        (labels / f"gt_{number}.txt").write_text("\n".join(",".join(map(str, row)) for row in rows), encoding="utf-8")
    command = [sys.executable, "-m", "psenet", "train", "finetune", "--data", labels, "--checkpoint", run]
    subprocess.run(
        [*map(str, command), "-o", "train_cfg.dashboards=[]", *overrides], check=True, stdout=subprocess.PIPE
    )
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("labels", metavar="LABELS", help="as --data of `psenet train`")
    parser.add_argument("--pages", type=int, default=4, metavar="N", help="to train on in each draw")
    parser.add_argument("--draws", type=int, default=5, metavar="N")
    parser.add_argument("--score", type=int, default=20, metavar="N", help="how many pages to score on")
    parser.add_argument("--skip", type=int, default=0, metavar="N", help="leave out the pages that chose the settings")
    parser.add_argument("-o", dest="overrides", nargs="+", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()

    pages = read_pages(arguments.labels)
    Random(0).shuffle(pages)
    scored = pages[arguments.skip :][: arguments.score]
    others = pages[arguments.skip + arguments.score :]
    before, gains = None, []
    with tempfile.TemporaryDirectory() as work:
        for draw in range(arguments.draws):
            start = time.perf_counter()
            run = finetune(
                others[draw * arguments.pages :][: arguments.pages], Path(work, str(draw)), arguments.overrides
            )
            seconds = time.perf_counter() - start
            if before is None:
                unit = load_model(run).config.model.unit
                before = hmean(ours("builtin", lines=unit == "lines"), scored)
                print(f"builtin's {unit} on {len(scored)} pages: hmean {before:.3f}", flush=True)
            gains.append(hmean(ours(str(run), lines=False), scored) - before)
            print(f"Draw {draw + 1}: {gains[-1]:+.3f}, after {seconds:.0f} s", flush=True)
    print(f"Mean {statistics.mean(gains):+.3f}, worst {min(gains):+.3f}")


if __name__ == "__main__":
    main()
