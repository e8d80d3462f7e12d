"""Runs contenders in turns, each in a process of its own, so that none inherits another's heap or settings."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.processes import ROOT
from benchmarks.speed.settings import Measures, Settings

#: Each measure's value in each round.
Results = dict[str, list[float]]


@dataclass(frozen=True)
class Contender:
    #: `module.function` under `trials`: a generator that takes the settings and yields each round's measures.
    trial: str
    arguments: dict[str, Any] = field(default_factory=dict)
    #: Whether the process is set up as one of psenet's ranks: its MKL setting, its allocator and its threads.
    tuned: bool = True
    python: str = sys.executable
    environment: dict[str, str] = field(default_factory=dict)
    #: The folder whose `benchmarks` it runs.
    root: Path = ROOT


#: The first compiles kernels, the second still faults memory in, and Python's first full collection comes about then.
_WARM_UP_ROUNDS = 3


def alternate(
    settings: Settings, rounds: int, *contenders: Contender, warm_up: bool = True, threads: int = 1
) -> list[Results]:
    """Each contender's results. Only one works at a time, and all on the same core for each thread."""
    cores = on_cores(threads) if settings.device == "cpu" else contextlib.nullcontext()
    untimed = settings.repeats(_WARM_UP_ROUNDS) if warm_up else 0
    with cores, contextlib.ExitStack() as stack:
        players = [stack.enter_context(_started(contender, settings)) for contender in contenders]
        played = [[next(player) for player in players] for _ in range(untimed + settings.repeats(rounds))]
    by_contender = zip(*played[untimed:], strict=True)
    return [{name: [measures[name] for measures in own] for name in own[0]} for own in by_contender]


def once(settings: Settings, contender: Contender) -> Measures:
    (results,) = alternate(settings, 1, contender, warm_up=False)
    return {name: value for name, (value,) in results.items()}


@contextlib.contextmanager
def on_cores(count: int) -> Iterator[None]:
    """Confines the processes that start meanwhile."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[-count:])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def clean_environment() -> dict[str, str]:
    """Without what the shell or an import may have said about threads and MKL."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("MKL_", "OMP_", "OPENBLAS_"))}


@contextlib.contextmanager
def _started(contender: Contender, settings: Settings) -> Iterator[Iterator[Measures]]:
    fields = asdict(settings)
    del fields["other"]  # no trial needs it, and the other checkout may not know it
    order = json.dumps([contender.trial, contender.arguments, contender.tuned, fields])
    with subprocess.Popen(
        [contender.python, "-W", "ignore", "-m", "benchmarks.speed.player", order],
        cwd=contender.root,
        env=clean_environment() | {"OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"} | contender.environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    ) as process:
        questions, answers = process.stdin, process.stdout
        assert questions
        assert answers

        def answer() -> Measures:
            return json.loads(answers.readline() or sys.exit(f"{contender.trial} failed."))

        def play() -> Measures:
            questions.write(b"\n")
            return answer()

        answer()  # its imports are done, and will not disturb another's round
        yield iter(play, None)
