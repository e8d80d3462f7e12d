"""Times the start of a job of 1, 2 and 4 nodes on this machine, and its recovery from a killed rank and node.

    python -m benchmarks.nodes [--turns 3]

Each node has one rank and a folder of its own. It needs Linux.
"""

import argparse
import contextlib
import socket
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.processes import kill_all, wait_for
from benchmarks.run import Run

ARGUMENTS = (
    "quickstart --nprocs 1 --device cpu -o train_cfg.epoch=1000 train_cfg.save_every=3 train_cfg.eval_every=1000 "
    "data.num_workers=1 data.batch_size=4 data.train.img_size=96"
)


def measure(count: int) -> list[float]:
    """Seconds to the next step from the start, from killing the last node's rank, and from killing that node."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as stack:
        runs = [Run(Path(stack.enter_context(tempfile.TemporaryDirectory()), "run")) for _ in range(count)]
        first, last = runs[0], runs[-1]

        def start(number: int) -> None:
            place = ("--nnodes", count, "--node-rank", number, "--master", f"localhost:{port}") * (count > 1)
            runs[number].start(*ARGUMENTS.split(), *place, "--checkpoint", "run", "--resume")

        def next_step(since: float, restarted: bool) -> float:
            seconds = wait_for(lambda: first.first_step_after(since, restarted=restarted), pause=0.1) - since
            saved = first.saved_step()
            wait_for(lambda: first.saved_step() > saved, complaint="the run saved nothing")
            return seconds

        began = time.time()
        for number, run in enumerate(runs):
            stack.enter_context(run)
            start(number)
        times = [next_step(began, restarted=False)]

        victim, began = last.roles()["rank"][0], time.time()
        victim.kill()
        times.append(next_step(began, restarted=True))

        victims, began = last.alive(), time.time()
        kill_all(victims)
        start(count - 1)
        return [*times, next_step(began, restarted=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=3)
    turns = parser.parse_args().turns
    print("| Nodes | Start | A killed rank | A killed node, started again at once |\n|---|---|---|---|")
    for count in (1, 2, 4):
        columns = zip(*(measure(count) for _ in range(turns)), strict=True)
        print(f"| {count} |", *(f"{statistics.median(column):.1f} s |" for column in columns), flush=True)


if __name__ == "__main__":
    main()
