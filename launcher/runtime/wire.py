"""The line between two nodes' parents: plain values and arrays over TCP, so that nothing which arrives can run code.

Before any message, both ends prove that they hold the job's key. Each message is then signed for its place on that
very line, so nobody in between can add, change or repeat one. It is not encrypted.
"""

import contextlib
import hmac
import queue
import secrets
import socket
import struct
import threading
import time
from typing import Any, BinaryIO

from psenet import errors
from psenet.launcher.runtime.cluster import Cluster
from psenet.launcher.runtime.link import REPORTS, Cause, Failure
from psenet.system import packing

#: A machine that loses power closes nothing. So both ends keep speaking, and silence for this long is a loss.
SILENCE_SECONDS = 30
#: Where the job can go on with other nodes, a wrong guess costs little, and waiting costs much.
_SHORT_SILENCE_SECONDS = 8
_HEARTBEAT_SECONDS = 1
_HANDSHAKE_SECONDS = 10
_PIECE_BYTES = 2**20
_LENGTH = struct.Struct("<Q")
_GREETING = b"psenet node\n"
#: Of a nonce, a proof and a signature.
_TOKEN_BYTES = 32

Message = dict[str, Any]


def silence_for(cluster: Cluster) -> float:
    return _SHORT_SILENCE_SECONDS if cluster.may_change else SILENCE_SECONDS


class WrongKey(Exception):
    """The other end speaks as a node does, but has not proved that it holds the job's key."""


class _Signer:
    """For one direction of a line."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._count = 0

    def sign(self, content: bytes) -> bytes:
        self._count += 1
        return hmac.digest(self._key, b"%d " % self._count + content, "sha256")


def _shake_hands(connection: socket.socket, key: bytes, leads: bool) -> tuple[_Signer, _Signer]:
    """Returns the signers of what is sent and of what arrives. The first signature of each is its proof.

    Node 0 proves itself last, so a stranger who calls gets nothing from which to guess the key.
    """
    nonce = secrets.token_bytes(_TOKEN_BYTES)
    connection.sendall(_GREETING + nonce)
    if _read_exactly(connection, len(_GREETING)) != _GREETING:
        raise ConnectionError("That is no node.")
    their_nonce = _read_exactly(connection, _TOKEN_BYTES)
    our_role, their_role = (b"leader", b"follower") if leads else (b"follower", b"leader")
    ours = _Signer(hmac.digest(key, our_role + nonce + their_nonce, "sha256"))
    theirs = _Signer(hmac.digest(key, their_role + their_nonce + nonce, "sha256"))

    if not leads:
        connection.sendall(ours.sign(b""))
    is_proved = hmac.compare_digest(_read_exactly(connection, _TOKEN_BYTES), theirs.sign(b""))
    if leads:
        connection.sendall(ours.sign(b"") if is_proved else bytes(_TOKEN_BYTES))
    if not is_proved:
        raise WrongKey
    return ours, theirs


def _read_exactly(connection: socket.socket, size: int) -> bytes:
    content = b""
    while len(content) < size:
        piece = connection.recv(size - len(content))
        if not piece:
            raise ConnectionError("The other end has closed the line.")
        content += piece
    return content


class Wire:
    """Each message has a `kind`. The last one that `receive` gives is of the kind `closed`."""

    def __init__(self, connection: socket.socket, key: bytes, leads: bool, silence: float = SILENCE_SECONDS) -> None:
        """Raises `WrongKey`, or `OSError` if the other end is no node. The connection is then closed."""
        try:
            self.own_address = connection.getsockname()[0]
            self.peer_address = connection.getpeername()[0]
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(min(silence, _HANDSHAKE_SECONDS))
            self._ours, self._theirs = _shake_hands(connection, key, leads)
        except BaseException:
            connection.close()
            raise
        connection.settimeout(silence)
        self.heard_at = time.monotonic()
        self.closed = threading.Event()
        self._connection = connection
        self._is_closing = False
        #: None ends it.
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        for target in (self._read, self._write):
            threading.Thread(target=target, name="wire", daemon=True).start()

    @property
    def is_open(self) -> bool:
        return not (self._is_closing or self.closed.is_set())

    def send(self, kind: str, **fields: Any) -> None:
        """It neither waits nor fails, so that no node can hold up another. A loss shows in `receive`."""
        if self.is_open:
            self._outbox.put(packing.dumps({"kind": kind, **fields}))

    def receive(self, seconds: float = 0) -> Message | None:
        try:
            return self._inbox.get(timeout=seconds)
        except queue.Empty:
            return {"kind": "closed"} if self.closed.is_set() and self._inbox.empty() else None

    def close(self) -> None:
        """What was sent still arrives. The other end then closes too, which ends this one's threads."""
        self._is_closing = True
        self._outbox.put(None)

    def _read(self) -> None:
        with contextlib.suppress(OSError), self._connection, self._connection.makefile("rb") as stream:
            while True:
                (length,) = _LENGTH.unpack(self._read_signed(stream, _LENGTH.size))
                message = packing.loads(self._read_signed(stream, length))
                self.heard_at = time.monotonic()
                if message["kind"] != "heartbeat":
                    self._inbox.put(message)
        self.closed.set()
        self._outbox.put(None)

    def _read_signed(self, stream: BinaryIO, size: int) -> bytes:
        signature = stream.read(_TOKEN_BYTES)
        content = stream.read(size)
        if not hmac.compare_digest(signature, self._theirs.sign(content)):
            raise ConnectionError("The line has ended, or was tampered with.")
        return content

    def _write(self) -> None:
        heartbeat = packing.dumps({"kind": "heartbeat"})
        with contextlib.suppress(OSError):
            while True:
                try:
                    content = self._outbox.get(timeout=_HEARTBEAT_SECONDS)
                except queue.Empty:
                    content = heartbeat
                if content is None:
                    break
                self._write_signed(content)
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)

    def _write_signed(self, content: bytes) -> None:
        length = _LENGTH.pack(len(content))
        frame = memoryview(self._ours.sign(length) + length + self._ours.sign(content) + content)
        for start in range(0, len(frame), _PIECE_BYTES):  # each within the timeout, however slow the line is
            self._connection.sendall(frame[start : start + _PIECE_BYTES])


def encode_report(report: Any) -> list[Any]:
    """A rank's report as plain values."""
    if isinstance(report, Failure):
        return ["Failure", vars(report) | {"cause": report.cause.name, "kind": report.kind.__name__}]
    return [type(report).__name__, vars(report)]


def decode_report(name: str, fields: dict[str, Any]) -> Any:
    if name == "Failure":
        return Failure(Cause[fields["cause"]], fields["text"], error_class(fields["kind"]), fields["is_death"])
    return REPORTS[name](**fields)


def error_class(name: str) -> type[errors.PSENetError]:
    found = getattr(errors, name, None)
    return found if isinstance(found, type) else errors.RunError
