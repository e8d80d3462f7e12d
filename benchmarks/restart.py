"""Times a restart, from a killed rank to the next step, here and in another checkout. Linux only.

    python -m benchmarks.restart [OTHER_CHECKOUT] [--turns 4]

The two take turns, so that both meet the same load on the machine.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.processes import ROOT, wait_for
from benchmarks.run import Run

ARGUMENTS = (
    "quickstart --nprocs 2 --device cpu --max-restarts 100 -o train_cfg.epoch=1000 train_cfg.save_every=3 "
    "train_cfg.eval_every=1000 data.num_workers=1 data.batch_size=4 data.train.img_size=96"
)


def restart_seconds(checkout: Path) -> list[float]:
    """Of a new run, in which each rank is killed once."""
    with tempfile.TemporaryDirectory() as work, Run(Path(work, "run"), checkout) as run:
        run.start(*ARGUMENTS.split(), "--checkpoint", run.folder)
        return [_kill(run, rank) for rank in (0, 1)]


def _kill(run: Run, rank: int) -> float:
    saved = run.saved_step()
    wait_for(lambda: run.saved_step() > saved, complaint="the run saved nothing")
    victim, sent = run.roles()["rank"][rank], time.time()
    victim.kill()
    return wait_for(lambda: run.first_step_after(sent, restarted=True), complaint="no step followed", pause=0.1) - sent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", metavar="OTHER_CHECKOUT", nargs="?", type=Path)
    parser.add_argument("--turns", type=int, default=4)
    options = parser.parse_args()
    sides: list[tuple[Path, list[float]]] = [(path.resolve(), []) for path in (ROOT, options.other) if path]
    for turn in range(options.turns):
        for checkout, seconds in sides[:: -1 if turn % 2 else 1]:
            seconds += restart_seconds(checkout)
    for checkout, seconds in sides:
        print(f"{checkout}: median {statistics.median(seconds):.2f} s, from {min(seconds):.2f} to {max(seconds):.2f}")
    if options.other:
        ours, theirs = (statistics.median(seconds) for _, seconds in sides)
        print(f"Ratio: {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
