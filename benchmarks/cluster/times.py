"""Times a change of nodes, from the rows that the job has stored."""

import collections
import contextlib
import statistics
import time
from collections.abc import Iterator

from benchmarks.cluster.site import Host, Site, await_steps
from psenet.launcher.runs.metrics import Row, read_rows

ARGUMENTS = (
    "quickstart --device cpu -o train_cfg.epoch=1000 train_cfg.eval_every=1000 train_cfg.log_every=1 "
    "data.num_workers=0 data.batch_size=8 data.train.img_size=96"
)
LOSSES = ("A follower closes", "A follower goes silent", "The leader closes", "The leader goes silent")
NEWCOMER = "A newcomer's pause"


def report(site: Site, counts: list[int], turns: int) -> None:
    hosts = [site.add_host() for _ in range(max(counts))]
    print("| Nodes |", *(f"{column} |" for column in (*LOSSES, NEWCOMER)))
    print("|---" * (len(LOSSES) + 2) + "|")
    for count in counts:
        seconds = _measure(site, hosts[:count], turns)
        cells = (
            f"{statistics.median(seconds[name]):.1f} s (≤ {max(seconds[name]):.1f}) |" for name in (*LOSSES, NEWCOMER)
        )
        print(f"| {count} |", *cells, flush=True)


def _measure(site: Site, hosts: list[Host], turns: int) -> dict[str, list[float]]:
    job = f"times-{len(hosts)}"
    arguments = [*ARGUMENTS.split(), "--nnodes", f"1:{len(hosts)}", *site.place(job)]
    moments: list[tuple[str, float]] = []

    @contextlib.contextmanager
    def timed(name: str, nodes: int) -> Iterator[None]:
        moments.append((name, time.time()))
        yield
        _settle(hosts, nodes)

    for host in hosts:
        host.start(arguments)
    _settle(hosts, len(hosts))
    for loss in LOSSES * turns:
        victim = next(host for host in hosts if host.leads == ("leader" in loss))
        with timed(loss, len(hosts) - 1):
            if "silent" in loss:
                victim.cut_off()
            victim.kill()
        victim.reconnect()
        with timed(NEWCOMER, len(hosts)):
            victim.start(arguments)
    for host in hosts:
        host.kill()

    rows = list(read_rows(site.s3.download(job, site.folder / job) / "metrics.jsonl"))
    seconds = collections.defaultdict(list)
    for name, moment in moments:
        before, after = _steps_around_restart(rows, moment)
        seconds[name].append(after - (before if name == NEWCOMER else moment))
    return seconds


def _settle(hosts: list[Host], nodes: int) -> None:
    """Until the spares are ready, which have to share the cores with the ranks of all hosts."""
    await_steps(hosts, nodes)
    time.sleep(2 + 2 * nodes)


def _steps_around_restart(rows: list[Row], moment: float) -> tuple[float, float]:
    """When the last step before the next restart ended, and the first one after it."""
    restart = next(number for number, row in enumerate(rows) if row["event"] == "resume" and row["time"] > moment)
    steps = [(number, row["time"]) for number, row in enumerate(rows) if row["event"] == "train"]
    return max(at for number, at in steps if number < restart), min(at for number, at in steps if number > restart)
