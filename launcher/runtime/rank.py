"""The life of a rank that our supervisor has started."""

import contextlib
import faulthandler
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from psenet.launcher.runtime.environment import import_paddle
from psenet.launcher.runtime.link import Link, rank_log, write_output_to
from psenet.launcher.runtime.messages import Result
from psenet.launcher.runtime.placement import Placement, use_device
from psenet.system import processes, shared_memory
from psenet.system.logs import messages_to

STOP, DUMP_STACKS, EXIT = "stop", "dump stacks", "exit"


@dataclass(frozen=True)
class Briefing:
    #: A pickled function of a `Link` and a `Group`. Unpickling it here makes a failure to do so reportable.
    work: bytes
    placement: Placement
    #: Where ranks write what they print. None leaves it on the terminal.
    logs: Path | None
    #: Where rank 0's store will listen.
    port: int | None


def run_rank(briefing: Briefing, connections: Sequence[Connection]) -> None:
    """`dist.spawn` gives all ranks the same arguments, so each picks its own connection."""
    rank = int(os.environ["PADDLE_TRAINER_ID"]) if len(connections) > 1 else 0
    for other in (*connections[:rank], *connections[rank + 1 :]):
        other.close()
    if sys.platform == "win32":  # elsewhere the parent has held the signals back
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    processes.end_with_parent()
    processes.signal_on_parent_death("SIGKILL")
    shared_memory.claim()
    link = Link(rank, connections[rank].send)
    listener = threading.Thread(target=_obey, args=(connections[rank], link), name="link", daemon=True)
    listener.start()
    try:
        if briefing.logs:
            write_output_to(rank_log(briefing.logs, rank))
        import_paddle()
        link.stop_on_signals()
        use_device(briefing.placement)
        if briefing.port:
            _find_store(rank, briefing.port)
        from psenet.launcher.runtime.group import Group

        with messages_to(link.send):
            result = Result(pickle.loads(briefing.work)(link, Group(link, briefing.placement)))
        _flush()
        link.send(result)
    except BaseException as error:
        _flush()
        link.fail(error)
    # Leaving before the others would fail them too, and would set any children loose.
    listener.join()


def _obey(connection: Connection, link: Link) -> None:
    with contextlib.suppress(EOFError, OSError):
        while (request := connection.recv()) != EXIT:
            if request == STOP:
                link.request_stop()
            else:
                faulthandler.dump_traceback(file=2, all_threads=True)


def _find_store(rank: int, port: int) -> None:
    """Point Paddle at the reserved port, and wait for it to open: Paddle sleeps 3 s if it comes too early."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), PADDLE_MASTER=f"127.0.0.1:{port}")
    while rank:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.02)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
