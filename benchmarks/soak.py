"""Trains the quick-start model for 5,000 steps, and shows each process's memory and open files on the way.

python -m benchmarks.soak [--steps 5000] [-o KEY=VALUE ...]
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks.run import Run

WINDOWS = 5
#: Between the second window, when evaluation and saving have warmed up, and the last.
ALLOWED_GROWTH = 1.03


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("-o", dest="overrides", nargs="+", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    width = options.steps // WINDOWS
    steps = width * WINDOWS
    samples: dict[str, dict[int, list[tuple[float, int]]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as work, Run(Path(work, "run")) as run:
        command = f"quickstart --nprocs 2 --checkpoint run --stop-after {steps} -o train_cfg.epoch={steps}"
        run.start(*command.split(), *options.overrides)
        while run.parent.poll() is None:
            step = run.step()
            with contextlib.suppress(psutil.Error):
                for role, processes in run.roles().items() if 0 < step < steps else ():
                    for number, process in enumerate(processes):
                        sample = process.memory_info().rss / 2**20, process.num_fds()
                        samples[f"{role} {number}"][step // width].append(sample)
            time.sleep(1)
        assert (run.parent.returncode, run.step()) == (0, steps), run.folder.with_suffix(".log").read_text()

    print("Median MB of memory / open files, up to step:")
    print(f"{'':10}" + "".join(f"{end:>12}" for end in range(width, steps + 1, width)))
    flat = True
    for name, windows in samples.items():
        medians = [[statistics.median(values) for values in zip(*window, strict=True)] for window in windows.values()]
        print(f"{name:10}" + "".join(f"{f'{memory:.1f} / {files:.0f}':>12}" for memory, files in medians))
        flat &= all(last <= early * ALLOWED_GROWTH for early, last in zip(medians[1], medians[-1], strict=True))
    print("All are flat." if flat else "Something GROWS.")
    return int(not flat)


if __name__ == "__main__":
    sys.exit(main())
