"""This machine's ranks during one attempt: giving them their work, hearing from them, and looking into them."""

import codecs
import contextlib
import io
import pickle
import queue
import re
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from psenet.launcher.runtime.link import STARTING, Answer, Cause, Failure, Output, Phase, Pipe, Request, Result
from psenet.launcher.runtime.placement import Placement
from psenet.launcher.runtime.rank import Assignment, rank_log
from psenet.launcher.runtime.starter import RankProcesses, Starter
from psenet.launcher.runtime.store import StoreAddress
from psenet.system import files, processes

_LAST_WORDS_BYTES = 3000
_OUTPUT_SECONDS = 0.1


@dataclass(frozen=True)
class Work:
    #: Is called in each rank with its `ProcessGroup`.
    function: Callable[[Any], Any]
    #: Where ranks write what they print, and their stacks. None leaves their output on the terminal.
    logs: Path | None = None
    #: Whether it will look something up by name in the user's script, which ranks must then run again.
    names_main: bool = False
    #: The ranks' working folder, if it is not the parent's.
    home: Path | None = None

    @property
    def runs_main(self) -> bool:
        pickler = _MainNotingPickler(io.BytesIO())
        pickler.dump(self.function)
        return pickler.saw_main or self.names_main


class LocalNode:
    def __init__(self, work: Work, placement: Placement, first_rank: int, starter: Starter) -> None:
        self.host = socket.gethostname()
        self.number = 0
        self.ranks = ranks = range(first_rank, first_rank + placement.own_ranks)
        self._work = work
        self._placement = placement
        self._starter = starter
        self._started: RankProcesses | None = None
        self._processes: dict[int, BaseProcess] = {}
        self._connections: dict[int, Connection] = {}
        self._readers: dict[int, threading.Thread] = {}
        self._inbox: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        #: Of the ranks that have neither returned nor failed.
        self._phases = dict.fromkeys(ranks, STARTING)
        self._logs = {rank: rank_log(work.logs, rank) for rank in ranks} if work.logs else {}
        self._log_sizes = {rank: log.stat().st_size for rank, log in self._logs.items() if log.exists()}
        #: How much of each log has been reported.
        self._reported = {rank: self._log_sizes.get(rank, 0) for rank in self._logs}
        self._looked_at = 0.0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._telling = threading.Lock()
        self._memory_kills = _memory_kills()

    def start(self, store: StoreAddress, interface: str | None) -> None:
        """`interface` is the network interface on which the other ranks can reach these."""
        assignment = Assignment(
            work=pickle.dumps(self._work.function),
            placement=self._placement,
            first_rank=self.ranks[0],
            logs=self._work.logs,
            home=self._work.home,
            store=store,
            interface=interface,
        )
        self._started = self._starter.start(self._placement, self._work.runs_main)
        self._processes = dict(zip(self.ranks, self._started.processes, strict=True))
        self._connections = dict(zip(self.ranks, self._started.connections, strict=True))
        self.tell(assignment)
        for rank in self.ranks:
            # A thread for each rank, so that one which freezes in mid-message holds up nothing.
            self._readers[rank] = threading.Thread(target=self._read, args=(rank,), daemon=True)
            self._readers[rank].start()

    def prepare_spares(self) -> None:
        self._starter.prepare_spares(self._placement, self._work.runs_main)

    def is_alive(self, rank: int) -> bool:
        return self._processes[rank].exitcode is None

    def receive(self, seconds: float) -> list[tuple[int, Any]]:
        """What the ranks have sent, with a failure for each that died without a word. It waits for the first."""
        dead = [rank for rank in self._phases if self._processes[rank].exitcode is not None]
        for rank in dead:
            self._readers[rank].join(0.5)  # its last words may be on their way
        arrived = []
        with contextlib.suppress(queue.Empty):
            arrived.append(self._inbox.get(timeout=0 if dead else seconds))
            arrived += [self._inbox.get_nowait() for _ in range(self._inbox.qsize())]
        running = len(self._phases)
        messages = [(rank, self._note(rank, message)) for rank, message in arrived]
        messages += [(rank, self._note(rank, self._death(rank))) for rank in dead if rank in self._phases]
        if len(self._phases) < running or time.monotonic() > self._looked_at + _OUTPUT_SECONDS:
            return [*self._new_output(), *messages]
        return messages

    def tell(self, request: Assignment | Request | Answer, rank: int | None = None) -> None:
        """One rank if it is on this node, or all. Any thread may call this."""
        for number, connection in self._connections.items():
            if rank in (None, number):
                with self._telling, contextlib.suppress(OSError):  # a dead rank is noticed by its exit code
                    connection.send(request)

    def inspect(self, gently: bool = False) -> dict[int, str]:
        """Have every process write its stacks to its log. Returns, by rank, which process is suspended.

        `gently` is for ranks that will go on. It leaves their children alone, which the request may end.
        """
        assert self._started
        suspended = {}
        for rank in self.ranks:
            family = self._started.family(rank - self.ranks[0])
            for number, process in enumerate(family[:1] if gently else family):
                with contextlib.suppress(OSError, psutil.Error):
                    if process.status() == psutil.STATUS_STOPPED:
                        suspended[rank] = f"{'its worker' if number else 'its'} process {process.pid}"
                    if log := self._logs.get(rank):
                        self._dump_stacks(process, "worker" if number else "rank", log)
                        self._reported[rank] = log.stat().st_size
        return suspended

    def wait(self, seconds: float) -> None:
        assert self._started
        self._started.wait(seconds)

    def end(self) -> None:
        self._starter.end(self._started)

    def _read(self, rank: int) -> None:
        with contextlib.suppress(EOFError, OSError):
            for message in Pipe(self._connections[rank]).messages():
                self._inbox.put((rank, message))
                del message  # which may be a whole checkpoint

    def _new_output(self) -> Iterator[tuple[int, Output]]:
        self._looked_at = time.monotonic()
        for rank, log in self._logs.items():
            with contextlib.suppress(OSError):
                size = log.stat().st_size
                if size <= self._reported[rank]:
                    continue
                text = ""
                if rank == 0:
                    with log.open("rb") as file:
                        file.seek(self._reported[rank])
                        text = self._decoder.decode(file.read(size - self._reported[rank]))
                self._reported[rank] = size
                yield rank, Output(text)

    def _note(self, rank: int, message: Any) -> Any:
        if isinstance(message, Phase) and rank in self._phases:
            self._phases[rank] = message
        elif isinstance(message, Result | Failure):
            self._phases.pop(rank, None)
        if isinstance(message, Failure) and message.cause is Cause.KILLED and _memory_kills() > self._memory_kills:
            return replace(message, cause=Cause.HOST_MEMORY)
        return message

    def _death(self, rank: int) -> Failure:
        code, log = self._processes[rank].exitcode, self._logs.get(rank)
        text = f"{processes.describe_exit(code)} while {self._phases[rank].doing}."
        if processes.was_killed(code):
            return Failure(Cause.KILLED, text, is_death=True)
        if log:
            with contextlib.suppress(OSError), log.open("rb") as file:
                file.seek(max(self._log_sizes.get(rank, 0), log.stat().st_size - _LAST_WORDS_BYTES))
                if last_words := file.read().decode(errors="replace").strip():
                    text += f" The end of {log}:\n{last_words}"
        return Failure(Cause.CRASH, text, is_death=True)

    def _dump_stacks(self, process: psutil.Process, who: str, log: Path) -> None:
        with files.open_log(log) as file:
            file.write(f"\n{time.strftime('%F %T')} Python stack of {who} process {process.pid}:\n".encode())
        size, deadline = log.stat().st_size, time.monotonic() + 0.5
        if sys.platform == "win32":
            self.tell(Request.DUMP_STACKS)
        else:
            process.send_signal(signal.SIGUSR2)
            process.resume()
        while log.stat().st_size == size and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.03)  # the rest follows the first line at once


def _memory_kills() -> int:
    """How many processes Linux has killed for memory since it booted."""
    with contextlib.suppress(OSError):
        if match := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(encoding="ascii"), re.M):
            return int(match[1])
    return 0


class _MainNotingPickler(pickle.Pickler):
    saw_main = False

    def reducer_override(self, value: Any) -> Any:
        self.saw_main |= getattr(value, "__module__", None) == "__main__"
        return NotImplemented
