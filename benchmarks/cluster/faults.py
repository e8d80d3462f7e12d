"""Sends seeded faults into an elastic job. An outage or a partition often lasts into the next fault."""

import collections
import json
import random
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.cluster.site import Host, Site, await_steps
from benchmarks.processes import ROOT, wait_for
from tests.runs import manifest, results
from tests.servers import Server

#: Each kind's share of 100 faults.
MIX = {
    "kill the leader": 13,
    "kill a follower": 12,
    "SIGTERM to the leader": 5,
    "SIGTERM to a follower": 5,
    "cut off the leader": 12,
    "cut off a follower": 5,
    "power off the leader": 4,
    "a newcomer": 20,
    "etcd is down": 12,
    "the store is down": 12,
}
#: Of each host.
RANKS = (1, 1, 1, 2)
FEWEST = 2
CONFIG = {
    "task": {"type": "spirals:Spirals", "length": 1600},
    "data": {"batch_size": 15, "shards": sum(RANKS), "num_workers": 0},
    "train_cfg": {"epoch": 10_000, "lr": 2e-3, "ema": 0.9, "eval_steps": 40, "best": "-error", "log_every": 1},
}
_PATH = {"PYTHONPATH": f"{ROOT}:{ROOT / 'benchmarks' / 'faulty'}"}


class Tormentor:
    def __init__(self, site: Site, config: Path, seed: int) -> None:
        self.hosts = [site.add_host() for _ in RANKS]
        #: The commands that have ended by themselves, which none should.
        self.surprises: list[str] = []
        self._site = site
        self._config = config
        self._rng = random.Random(seed)
        #: What is out of order, and the timer that ends that.
        self._repairs: dict[Host | Server, threading.Timer] = {}

    def begin(self) -> None:
        for host in self.hosts[:-1]:
            self._start(host)
        await_steps(self.hosts)

    def strike(self, kind: str) -> None:
        leader = await_steps(self.hosts)
        time.sleep(self._rng.uniform(0, 1))
        followers = [host for host in self._present() if host is not leader]
        victim = leader if "leader" in kind or not followers else self._rng.choice(followers)
        if kind == "a newcomer":
            self._add_newcomer()
        elif kind.endswith("is down"):
            self._take_down(self._site.etcd if "etcd" in kind else self._site.s3)
        elif kind.startswith("SIGTERM"):
            victim.terminate()
            self._await_exit(victim)
        else:
            if kind.startswith(("cut off", "power off")):
                victim.cut_off()
                self._repair_later(victim, victim.reconnect, self._rng.uniform(1, 16))
            if kind.startswith(("kill", "power off")):
                victim.kill()
                victim.process = None
        while len(self._present()) < FEWEST:
            self._add_newcomer()

    def end(self) -> None:
        for timer in self._repairs.values():
            timer.join()
        await_steps(self.hosts)
        running = [host for host in self.hosts if host.is_running]
        for host in running:
            host.terminate()
        for host in running:
            self._await_exit(host)

    def _present(self) -> list[Host]:
        for host in self.hosts:
            if host.process and not host.is_running:
                self._await_exit(host, expected=None)
        return [host for host in self.hosts if host.is_running and not host.is_cut_off]

    def _add_newcomer(self) -> None:
        """Where all hosts are running, one makes room first."""
        for timer in self._repairs.values():
            timer.join()
        idle = [host for host in self.hosts if not host.is_running]
        host = self._rng.choice(idle or [host for host in self.hosts if not host.leads])
        host.kill()
        self._start(host)
        wait_for(lambda: re.search("Using .* rank", host.output) or not host.is_running, pause=0.2)

    def _start(self, host: Host) -> None:
        size = ("--nnodes", f"{FEWEST}:{len(RANKS)}", "--nprocs", RANKS[self.hosts.index(host)])
        host.start([self._config, *size, *self._site.place("faults")], _PATH | {"SPIRALS_PAUSE": "0.04"})

    def _take_down(self, server: Server) -> None:
        """It dies, or it stands still and so answers nothing."""
        if server in self._repairs:
            self._repairs[server].join()
        seconds = self._rng.uniform(1, 10)
        if self._rng.random() < 0.5:
            server.stop()
            self._repair_later(server, server.start, seconds)
        else:
            server.process.send_signal(signal.SIGSTOP)
            self._repair_later(server, lambda: server.process.send_signal(signal.SIGCONT), seconds)

    def _repair_later(self, what: Host | Server, repair: Callable[[], None], seconds: float) -> None:
        self._repairs[what] = threading.Timer(seconds, repair)
        self._repairs[what].start()

    def _await_exit(self, host: Host, expected: int | None = 75) -> None:
        assert host.process
        if (code := host.process.wait(120)) != expected:
            self.surprises.append(f"{host.name} exited with {code}: {host.output[-500:]}")
            print(self.surprises[-1], flush=True)
        host.process = None


def check(site: Site, count: int, seed: int) -> bool:
    config = site.folder / "task.json"
    config.write_text(json.dumps(CONFIG))
    kinds = [kind for kind, share in MIX.items() for _ in range(-(-share * count // 100))]
    kinds = random.Random(seed).sample(kinds, count)
    tormentor = Tormentor(site, config, seed)
    tormentor.begin()
    for number, kind in enumerate(kinds, 1):
        print(f"{time.strftime('%T')} {number}: {kind}", flush=True)
        tormentor.strike(kind)
    tormentor.end()

    broken = site.s3.download("faults", site.folder / "broken")
    status = json.loads((broken / "status.json").read_text())
    step = manifest(broken)["step"] + 2  # the signal may have cut a validation short
    _train_alone(site.folder, step, "--resume", broken)
    _train_alone(site.folder, step, config, "--checkpoint", "whole")
    (rows, arrays), (whole_rows, whole_arrays) = results(broken), results(site.folder / "whole")
    intrusions = site.ledger.intrusions()
    terms = {write.term for write in site.ledger.writes}
    checks = {
        "the weights, the optimizer and the best weights have the bits of one unbroken rank": arrays == whole_arrays,
        f"so have all {len(whole_rows):,} rows": rows == whole_rows,
        f"none of {len(site.ledger.writes):,} writes by {len(terms)} leaders came from a second writer": not intrusions,
        "no command ended by itself, and each that was told to exited with 75": not tormentor.surprises,
    }
    print(*(f"{number:4} {kind}" for kind, number in collections.Counter(kinds).most_common()), sep="\n")
    print(f"{step:,} steps, of which {status['repeated_steps']} are known to be repeated", *intrusions, sep="\n")
    print(*(f"{'ok    ' if holds else 'FAILED'} {claim}" for claim, holds in checks.items()), sep="\n")
    return all(checks.values())


def _train_alone(folder: Path, step: int, *arguments: object) -> None:
    command = [sys.executable, ROOT / "dist_train.py", *arguments, "--nprocs", 1, "--stop-after", step]
    subprocess.run(list(map(str, command)), cwd=folder, env=_PATH, stdout=subprocess.DEVNULL, check=True)
