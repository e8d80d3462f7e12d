"""The life of a rank, from its start to its result."""

import contextlib
import faulthandler
import gc
import importlib
import io
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from psenet.launcher.runtime.environment import import_paddle
from psenet.launcher.runtime.link import STARTING, Link, Log, Pipe, Request, Result
from psenet.launcher.runtime.placement import Placement
from psenet.launcher.runtime.store import StoreAddress
from psenet.system import opencv, processes, shared_memory
from psenet.system.logs import messages_to


@dataclass(frozen=True, kw_only=True)
class Assignment:
    #: A pickled function of a `ProcessGroup`. Unpickling it in the rank makes a failure to do so reportable.
    work: bytes
    placement: Placement
    #: That of the node's first.
    first_rank: int
    #: Where ranks write what they print. None leaves it on the terminal.
    logs: Path | None
    #: The working folder, if it is not the parent's.
    home: Path | None
    #: Where rank 0's store will listen.
    store: StoreAddress
    #: The network interface on which the other ranks can reach this one.
    interface: str | None


def run_rank(connections: Sequence[Connection], modules: Sequence[str]) -> None:
    """`dist.spawn` gives all ranks the same arguments, so each picks its own connection."""
    local_rank = int(os.environ["PADDLE_TRAINER_ID"]) if len(connections) > 1 else 0
    connection = connections[local_rank]
    for other in set(connections) - {connection}:
        other.close()
    if sys.platform == "win32":  # elsewhere the parent has held the signals back
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    processes.end_with_parent()
    processes.signal_on_parent_death("SIGKILL")
    shared_memory.claim()
    _import_ahead(modules)
    pipe = Pipe(connection)
    try:
        pipe.send(STARTING)  # by which a spare is known to be ready
        assignment: Assignment = connection.recv()
    except (EOFError, OSError):  # the parent is gone
        return
    link = Link(assignment.first_rank + local_rank, pipe.send, is_piped=True)
    listener = threading.Thread(target=_obey, args=(connection, link), name="link", daemon=True)
    listener.start()
    try:
        if assignment.logs:
            _write_output_to(rank_log(assignment.logs, link.rank))
        if assignment.home:
            os.chdir(assignment.home)
        if sys.platform == "linux":  # as in any program. It was this process's parent that chose to spawn
            multiprocessing.set_start_method("fork", force=True)
        import_paddle()
        link.stop_on_signals()
        with messages_to(partial(_say, link, os.getpid())):
            assignment.placement.activate(local_rank)
            _tell_paddle(link.rank, local_rank, assignment)
            from psenet.launcher.runtime.process_group import ProcessGroup

            with assignment.placement.accelerator.raising_memory_errors():
                work = pickle.loads(assignment.work)
                opencv.set_threads(0)  # loading has workers of its own
                gc.freeze()
                gc.enable()  # which `preload` has paused
                ProcessGroup.current = ProcessGroup(link, assignment.placement, assignment.store)
                result = Result(work(ProcessGroup.current))
        _flush()
        link.send(result)
    except BaseException as error:
        _flush()
        link.fail(error)
    # Leaving before the others would fail them too, and would set any children loose.
    listener.join()


def rank_log(logs: Path, rank: int) -> Path:
    return logs / f"rank{rank}.log"


def _import_ahead(modules: Sequence[str]) -> None:
    with contextlib.suppress(Exception):  # the work will meet it again, and report it
        for name in modules:
            import_paddle()
            importlib.import_module(name)


def _obey(connection: Connection, link: Link) -> None:
    with contextlib.suppress(EOFError, OSError):
        while (request := connection.recv()) is not Request.EXIT:
            if request is Request.DUMP_STACKS:
                faulthandler.dump_traceback(file=2, all_threads=True)
            else:
                link.obey(request)


def _say(link: Link, pid: int, text: str) -> None:
    if os.getpid() == pid:
        link.send(Log(text))
    else:  # a forked worker has no line of its own
        print(text, file=sys.stderr)


def _tell_paddle(rank: int, local_rank: int, assignment: Assignment) -> None:
    """This rank's place in the whole job, in the variables of Paddle's own launcher."""
    placement = assignment.placement
    # Paddle insists on endpoints, and does not connect to them. A script may count them.
    endpoints = [f"{assignment.store.host}:{number + 1}" for number in range(placement.ranks)]
    os.environ.update(
        PADDLE_TRAINER_ID=str(rank),
        PADDLE_GLOBAL_RANK=str(rank),
        PADDLE_TRAINERS_NUM=str(placement.ranks),
        PADDLE_GLOBAL_SIZE=str(placement.ranks),
        PADDLE_LOCAL_RANK=str(local_rank),
        PADDLE_RANK_IN_NODE=str(local_rank),
        PADDLE_LOCAL_SIZE=str(placement.local_ranks),
        PADDLE_NNODES=str(max(1, placement.nodes // placement.local_nodes)),
        PADDLE_CURRENT_ENDPOINT=endpoints[rank],
        PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
        PADDLE_DISTRI_BACKEND=placement.accelerator.backend,
    )
    if assignment.interface:  # gloo otherwise listens wherever the host name resolves to, if it does
        os.environ.setdefault("GLOO_SOCKET_IFNAME", assignment.interface)
    if assignment.store.private:  # NCCL otherwise prefers any other interface
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")


class _LossyFile(io.FileIO):
    """A `print` in the user's code must not fail with the disk."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def _write_output_to(path: Path) -> None:
    """Send all that this process and its children print, from C++ too, to the end of a file."""
    with contextlib.suppress(OSError), path.open("ab") as file:  # a full disk is reported by whoever saves
        for descriptor, name in enumerate(("stdout", "stderr"), 1):
            if getattr(sys, f"__{name}__") is None and not os.get_inheritable(descriptor):
                continue  # the process began without that stream, and the descriptor has found another use
            _flush()
            os.dup2(file.fileno(), descriptor)
            # A new object, since that of a Windows console cannot write to a file.
            stream = io.BufferedWriter(_LossyFile(descriptor, "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(stream, "utf-8", "backslashreplace", line_buffering=True))
    faulthandler.enable(file=2)
    processes.dump_stacks_on_request()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
