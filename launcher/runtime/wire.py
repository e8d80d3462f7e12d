"""The line between two nodes' parents: JSON objects over TCP, so that nothing which arrives can run code."""

import contextlib
import json
import queue
import socket
import threading
import time
from dataclasses import asdict
from typing import Any

from psenet import errors
from psenet.launcher.runtime.link import Cause, Failure, Finishing, Log, Phase, Result

#: A machine that loses power closes nothing. So both ends keep speaking, and silence for this long is a loss.
SILENCE_SECONDS = 30
_HEARTBEAT_SECONDS = 1
_MAX_BYTES = 2**24
_REPORTS = {kind.__name__: kind for kind in (Phase, Log, Finishing, Result)}

Message = dict[str, Any]


class Wire:
    """Each message has a `kind`. The last one that `receive` gives is of the kind `closed`."""

    def __init__(self, connection: socket.socket) -> None:
        self.own_address, self.peer_address = connection.getsockname()[0], connection.getpeername()[0]
        self.heard_at, self.closed = time.monotonic(), threading.Event()
        self._connection, self._sending = connection, threading.Lock()
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        connection.settimeout(SILENCE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for target in (self._read, self._beat):
            threading.Thread(target=target, name="wire", daemon=True).start()

    def send(self, kind: str, **fields: Any) -> None:
        """It never fails. A loss shows in `receive`."""
        with self._sending, contextlib.suppress(OSError):
            self._connection.sendall(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def receive(self, seconds: float = 0) -> Message | None:
        try:
            return self._inbox.get(timeout=seconds)
        except queue.Empty:
            return {"kind": "closed"} if self.closed.is_set() and self._inbox.empty() else None

    def close(self) -> None:
        """What was sent still arrives. The other end then closes too, which ends this one's threads."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)

    def _read(self) -> None:
        with (
            contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError),
            self._connection,
            self._connection.makefile("rb") as lines,
        ):
            while True:
                message, self.heard_at = json.loads(lines.readline(_MAX_BYTES)), time.monotonic()
                if message["kind"] != "heartbeat":
                    self._inbox.put(message)
        self.closed.set()

    def _beat(self) -> None:
        while not self.closed.wait(_HEARTBEAT_SECONDS):
            self.send("heartbeat")


def encode_report(report: Any) -> list[Any]:
    """A rank's report as plain values. Only rank 0 has events of the job's own, and it is on node 0."""
    if isinstance(report, Failure):
        return ["Failure", {"cause": report.cause.name, "text": report.text, "kind": report.kind.__name__}]
    return [type(report).__name__, asdict(report)]


def decode_report(name: str, fields: dict[str, Any]) -> Any:
    if name == "Failure":
        return Failure(Cause[fields["cause"]], fields["text"], error_class(fields["kind"]))
    return _REPORTS[name](**fields)


def error_class(name: str) -> type[errors.PSENetError]:
    found = getattr(errors, name, None)
    return found if isinstance(found, type) else errors.RunError
