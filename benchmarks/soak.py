"""Trains the quick-start model for 5,000 steps, and shows each process's memory and open files on the way.

python -m benchmarks.soak
"""

import contextlib
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks.run import Run

STEPS, WINDOW = 5000, 1000
#: Between the second window, when evaluation and saving have warmed up, and the last.
ALLOWED_GROWTH = 1.03


def main() -> int:
    samples: dict[str, dict[int, list[tuple[float, int]]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as work:
        run = Run(Path(work, "run"), "quickstart", "--nprocs", "2", "-o", f"train_cfg.epoch={STEPS // 250}")
        try:
            while run.parent.poll() is None:
                step = len(run.steps())
                with contextlib.suppress(psutil.Error):
                    for role, processes in run.roles().items() if 0 < step < STEPS else ():
                        for number, process in enumerate(processes):
                            sample = process.memory_info().rss / 2**20, process.num_fds()
                            samples[f"{role} {number}"][step // WINDOW].append(sample)
                time.sleep(2)
            assert run.parent.returncode == 0
            assert len(run.steps()) == STEPS
        finally:
            run.kill()

    print("Median MB of memory / open files, up to step:")
    print(f"{'':10}" + "".join(f"{end:>12}" for end in range(WINDOW, STEPS + 1, WINDOW)))
    flat = True
    for name, windows in samples.items():
        medians = [[statistics.median(values) for values in zip(*window, strict=True)] for window in windows.values()]
        print(f"{name:10}" + "".join(f"{f'{memory:.0f} / {files:.0f}':>12}" for memory, files in medians))
        flat &= all(last <= early * ALLOWED_GROWTH for early, last in zip(medians[1], medians[-1], strict=True))
    print("All are flat." if flat else "Something GROWS.")
    return int(not flat)


if __name__ == "__main__":
    sys.exit(main())
