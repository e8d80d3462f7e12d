"""Words for what went wrong with an attempt: who died, who is stuck, and where each process stands."""

import contextlib
import re
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from psenet.errors import PSENetError, RunError
from psenet.launcher.runtime.messages import Failure, Phase
from psenet.system.processes import describe_exit

_LAST_WORDS_BYTES = 3000
STARTUP_GRACE_SECONDS = 20


def out_of_memory_kills() -> int:
    """How many processes Linux has killed for memory since it booted."""
    with contextlib.suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(encoding="ascii"), re.M):
            return int(match[1])
    return 0


def sudden_death(rank: int, exit_code: int | None, phase: Phase, log: Path | None, since: int) -> Failure:
    """The failure of a rank that ended without a word. `since` is its log's size when it started."""
    message = f"Rank {rank} {describe_exit(exit_code)} while {phase.doing}."
    if log and "SIGKILL" not in message:
        with contextlib.suppress(OSError), log.open("rb") as file:
            file.seek(max(since, log.stat().st_size - _LAST_WORDS_BYTES))
            if last_words := file.read().decode(errors="replace").strip():
                message += f" The end of {log}:\n{last_words}"
    return Failure(rank, RunError(message))


def with_memory_advice(failure: Failure, kills: int, advice: str) -> PSENetError:
    """`kills` counts the kernel's kills for memory during the attempt."""
    killed = "killed by SIGKILL" in str(failure.error)
    if failure.ran_out_of_memory or (killed and kills):
        return RunError(f"{failure.error}\nIt ran out of memory. {advice}")
    if killed:
        return RunError(f"{failure.error}\nIf nobody sent that signal, it probably ran out of memory. {advice}")
    return failure.error


def suspended(families: Mapping[int, Sequence[psutil.Process]]) -> dict[int, str]:
    """For each rank that has a process suspended, which one that is."""
    found = {}
    for rank, family in families.items():
        for process in family:
            with contextlib.suppress(psutil.Error):
                if process.status() == psutil.STATUS_STOPPED:
                    found[rank] = f"{'its' if process is family[0] else 'its worker'} process {process.pid}"
    return found


def name_the_stuck(phases: dict[int, Phase], frozen: dict[int, str]) -> str:
    """One line for each unfinished rank, with those that the others wait for last."""
    stuck = frozen.keys() or [rank for rank, phase in phases.items() if not phase.waiting_for_peers] or phases
    lines = [f"Rank {rank} is {phase.doing}." for rank, phase in phases.items() if rank not in stuck]
    for rank in stuck:
        why = f": {frozen[rank]} is suspended (SIGSTOP)" if rank in frozen else ""
        lines.append(f"Rank {rank} is stuck while {phases[rank].doing}{why}.")
    return "\n".join(lines)


def dump_stacks(family: Sequence[psutil.Process], log: Path, ask_rank: Callable[[], None]) -> None:
    """Have a rank and its workers write their stacks to their log, one after the other."""
    for process in family:
        with contextlib.suppress(OSError, psutil.Error):
            who = "rank" if process is family[0] else "worker"
            with log.open("a", encoding="utf-8") as file:
                file.write(f"\n{time.strftime('%F %T')} Python stack of {who} process {process.pid}:\n")
            size = log.stat().st_size
            if sys.platform == "win32":
                ask_rank()
            else:
                process.send_signal(signal.SIGUSR2)
                process.resume()
            deadline = time.monotonic() + 0.5
            while log.stat().st_size == size and time.monotonic() < deadline:
                time.sleep(0.01)
            time.sleep(0.03)  # the rest follows the first line at once
