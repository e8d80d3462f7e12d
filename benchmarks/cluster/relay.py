"""Passes TCP connections on. Run as a program, it gives a host the S3 server on its own loopback.

python relay.py LISTEN_HOST PORT TARGET_HOST
"""

import contextlib
import socket
import sys
import threading
from collections.abc import Callable

#: Takes the address of a new client. Returns what sees each piece of its requests, and each piece of the answers.
Tap = Callable[[str], tuple[Callable[[bytes], None], Callable[[bytes], None]]]


def serve(server: socket.socket, target: tuple[str, int], tap: Tap | None = None) -> None:
    while True:
        client, (address, _) = server.accept()
        threading.Thread(target=_join, args=(client, target, tap(address) if tap else (len, len)), daemon=True).start()


def _join(client: socket.socket, target: tuple[str, int], taps: tuple[Callable[[bytes], object], ...]) -> None:
    with contextlib.suppress(OSError), client, socket.create_connection(target) as upstream:
        threading.Thread(target=_copy, args=(client, upstream, taps[0]), daemon=True).start()
        _copy(upstream, client, taps[1])


def _copy(source: socket.socket, sink: socket.socket, see: Callable[[bytes], object]) -> None:
    with contextlib.suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while piece := source.recv(2**18):
            see(piece)
            sink.sendall(piece)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    listen_host, port, target_host = sys.argv[1:]
    serve(socket.create_server((listen_host, int(port))), (target_host, int(port)))
