"""Sends seeded faults into a two-rank run, and checks that it ends as if it had met none. Linux only.

    python -m benchmarks.faults [--faults 100] [--seed 0] [--only "SIGKILL rank" ...]

Each fault comes at a random moment after the run has taken a step, so some land in saves and evaluations.
Where the parent exits or is killed, this script does what a scheduler would, and gives the command again.
"""

import argparse
import collections
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.processes import wait_for
from benchmarks.run import Run

FAULTS = (
    *(f"{name} {role}" for name in ("SIGKILL", "SIGSTOP") for role in ("rank", "worker", "parent")),
    "SIGTERM group",
    "damage checkpoint",
)
STALL_TIMEOUT = 4
STEPS_PER_EPOCH = 8
#: Each look reads all of metrics.jsonl, on the cores that the run needs.
wait_until = partial(wait_for, pause=0.05)


def arguments(epochs: int) -> list[str]:
    keys = (
        f"train_cfg.epoch={epochs} train_cfg.save_every=3 train_cfg.eval_every=2 data.num_workers=1 data.batch_size=4 "
        f"data.train.length={4 * STEPS_PER_EPOCH} data.train.img_size=96 data.val.length=4 data.test.length=4"
    )
    # Faults may come faster than saves, and must not use up the restarts.
    limits = f"--stall-timeout {STALL_TIMEOUT} --max-restarts 100"
    return ["quickstart", "--nprocs", "2", "--device", "cpu", *limits.split(), "-o", *keys.split()]


def send(fault: str, run: Run, rng: random.Random) -> None:
    name, role = fault.split()
    if role == "group":
        os.killpg(run.parent.pid, signal.SIGTERM)
        assert run.parent.wait(60) == 75
        return
    victim = rng.choice(run.roles()["parent" if role == "checkpoint" else role])
    victim.send_signal(signal.SIGKILL if role == "checkpoint" else signal.Signals[name])
    if fault == "SIGSTOP parent":  # nobody watches the watcher, so it goes on as after Ctrl-Z and fg
        time.sleep(STALL_TIMEOUT + 1)
        victim.resume()
    elif role in ("parent", "checkpoint"):
        run.parent.wait()
        wait_until(lambda: not run.alive(), 10, "processes outlived their parent")
    if role == "checkpoint":
        damage(run.folder, rng)


def damage(folder: Path, rng: random.Random) -> None:
    path = rng.choice(sorted(max(folder.glob("generations/step-*")).iterdir()))
    data = bytearray(path.read_bytes())
    index = rng.randrange(len(data) // 2, len(data) - 2)
    data[index] ^= 0x40
    path.write_bytes(data[:index] if rng.random() < 0.5 else data)


def next_step(run: Run, fault: str, sent: float) -> float:
    """When the run took its first step after dealing with the fault."""
    found = []

    def stepped() -> bool:
        if run.parent.poll() is not None:
            assert run.parent.returncode in (75, -signal.SIGKILL), f"the run exited with {run.parent.returncode}"
            run.start()
        rows = run.rows()
        restarts = [row["time"] for row in rows if row["event"] == "resume" and row["time"] > sent]
        since = sent if fault == "SIGSTOP parent" else min(restarts, default=float("inf"))
        found[:] = [row["time"] for row in rows if row["event"] == "train" and row["time"] > since]
        return bool(found)

    wait_until(stepped, 180, f"no step followed {fault}")
    return found[0]


def torment(run: Run, count: int, kinds: list[str], rng: random.Random) -> dict[str, list[float]]:
    """Returns the seconds from each fault to the next step, by kind of fault."""
    delays = collections.defaultdict(list)
    wait_until(lambda: len(run.steps()) > STEPS_PER_EPOCH, 180, "the run did not start")
    for number in range(1, count + 1):
        fault = rng.choice(kinds)
        time.sleep(rng.uniform(0, 0.6))
        run.alive()  # notes the ids after which files in shared memory are named
        sent = time.time()
        send(fault, run, rng)
        delays[fault].append(next_step(run, fault, sent) - sent)
        if fault == "damage checkpoint":  # until the next save there is only one intact generation
            last = max(run.steps())
            wait_until(lambda last=last: max(run.steps()) > last + 6, 60, "no save replaced the damaged one")
        print(f"{number:3}. {fault:18} next step after {delays[fault][-1]:5.1f} s, step {max(run.steps())}", flush=True)
    return delays


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=FAULTS, default=FAULTS, metavar="FAULT")
    options = parser.parse_args()
    work = Path(tempfile.mkdtemp(prefix="psenet-faults-"))
    print(f"Runs and their logs are in {work}")
    epochs = 3 * options.faults + 30  # enough that the run outlasts the faults

    run = Run(work / "broken", *arguments(epochs))
    try:
        delays = torment(run, options.faults, options.only, random.Random(options.seed))
        run.alive()
        assert run.parent.wait() == 0
        time.sleep(1)
        processes = run.alive()
    finally:
        run.kill()
    left = [name for name in os.listdir("/dev/shm") if any(f"_{pid}" in name for pid in run.pids)]
    unbroken = Run(work / "unbroken", *arguments(epochs))
    assert unbroken.parent.wait() == 0

    print(f"\n{'Fault':20}{'Count':>6}{'Median s':>10}{'Worst s':>9}")
    for fault in FAULTS:
        if seconds := delays[fault]:
            print(f"{fault:20}{len(seconds):6}{statistics.median(seconds):10.1f}{max(seconds):9.1f}")
    checks = {
        f"{name} equals the unbroken run's": (run.folder / name).read_bytes() == (unbroken.folder / name).read_bytes()
        for name in ("checkpoint.pdparams", "checkpoint.pdopt", "best.pdparams")
    } | {
        "metrics.jsonl has each step once": run.steps() == list(range(1, epochs * STEPS_PER_EPOCH + 1)),
        "metrics.jsonl has each evaluation once": evaluations(run) == evaluations(unbroken),
        "no process is left": not processes,
        "no file is left in shared memory": not left,
    }
    for claim, holds in checks.items():
        print(f"{'yes' if holds else 'NO ':4}{claim}")
    return int(not all(checks.values()))


def evaluations(run: Run) -> list[tuple]:
    return [(row["step"], row["split"], row["hmean"]) for row in run.rows() if row["event"] == "eval"]


if __name__ == "__main__":
    sys.exit(main())
