"""Lets nodes in at the leader's port, and gives each its number. That goes on in threads, beside any attempt."""

import contextlib
import itertools
import logging
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import asdict

from psenet.errors import ConfigError
from psenet.launcher.runtime.cluster import Cluster
from psenet.launcher.runtime.job_key import how_to_share, job_key
from psenet.launcher.runtime.placement import Resources
from psenet.launcher.runtime.rendezvous.remote import RemoteNode
from psenet.launcher.runtime.rendezvous.terms import TICK_SECONDS, Ending, Identity
from psenet.launcher.runtime.wire import SILENCE_SECONDS, Wire, WrongKey, silence_for

_log = logging.getLogger(__name__)


class Door:
    def __init__(
        self, cluster: Cluster, identity: Identity, stored: Resources | None, refuse: Callable[[RemoteNode, str], None]
    ) -> None:
        #: Once it is set, nodes that are left over from another run are turned away.
        self.run_id: str | None = None
        self._cluster = cluster
        self._identity = identity
        self._stored = stored
        self._refuse = refuse
        self._strangers: set[str] = set()
        self._nodes: dict[int, RemoteNode] = {}
        self._numbering = threading.Lock()
        self._server: socket.socket | None = None

    def open(self, server: socket.socket) -> None:
        self._key = job_key()
        self._server = server
        threading.Thread(target=self._accept, args=(server,), name="rendezvous", daemon=True).start()

    def close(self) -> None:
        server, self._server = self._server, None
        if server:
            with contextlib.suppress(OSError), server:
                server.shutdown(socket.SHUT_RDWR)

    def nodes(self) -> list[RemoteNode]:
        """Those that are still there, by their numbers."""
        with self._numbering:
            return [node for _, node in sorted(self._nodes.items()) if node.is_there]

    def _accept(self, server: socket.socket) -> None:
        while server.fileno() >= 0:
            with contextlib.suppress(OSError):
                connection, (address, _) = server.accept()
                threading.Thread(target=self._admit, args=(connection, address), daemon=True).start()

    def _admit(self, connection: socket.socket, address: str) -> None:
        """A stranger is no refused node: it must not be able to end the wait for the real one."""
        try:
            wire = Wire(connection, self._key, leads=True, silence=silence_for(self._cluster))
        except WrongKey:
            if address not in self._strangers:
                self._strangers.add(address)
                _log.warning(f"Node 0 turned away {address}, which lacks the job's key. {how_to_share()}")
        except OSError:
            pass
        else:
            self._greet(wire)

    def _greet(self, wire: Wire) -> None:
        wire.send("welcome", stored=self._stored and asdict(self._stored), host=self._identity.host)
        try:
            hello = wire.receive(SILENCE_SECONDS) or {}
            node = RemoteNode(wire, Identity(**hello["identity"]), hello["run_id"])
            is_left_over = node.run_id and self.run_id and node.run_id != self.run_id
            if node.identity.job_id != self._identity.job_id or is_left_over:
                node.dismiss(Ending.of(ConfigError("Another job listens at that --master. Choose another port.")))
            elif objection := self._identity.objection_to(node.identity) or self._number(node):
                self._refuse(node, f"Node 0 refused {node}. {objection}")
        except (KeyError, TypeError, AttributeError):  # whoever that is, it is no node
            wire.close()
        if self._server is None:  # the leader has gone meanwhile
            wire.close()

    def _number(self, node: RemoteNode) -> str | None:
        """Returns why it can have none."""
        wanted = node.identity.node_rank
        if wanted is not None and wanted not in range(1, self._cluster.nodes):
            return f"Its --node-rank is {wanted}. Number the nodes from 0."
        arrived = time.monotonic()
        while True:
            with self._numbering:
                number = wanted or next(filter(self._is_free, itertools.count(1)))
                if self._is_free(number):
                    node.take_number(number)
                    self._nodes[number] = node
                    return None
                holder = self._nodes[number]
            if holder.wire.heard_at > arrived:  # else the holder may be this very node, from before a power cut
                return f"Another, on {holder.host}, has --node-rank {number} too. Give each node its own."
            time.sleep(TICK_SECONDS)

    def _is_free(self, number: int) -> bool:
        return number not in self._nodes or not self._nodes[number].is_there
