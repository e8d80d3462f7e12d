"""Collectives that also work with one rank, and that let a peer be as slow as it likes.

A gloo collective gives up after 30 s, and nothing changes that. So ranks first meet at a counter in the
TCP store, which has no deadline, and enter gloo only when all are there.
"""

import contextlib
import json
import os
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import paddle
import paddle.distributed as dist
import psutil

from psenet.launcher.runtime.link import Link
from psenet.launcher.runtime.messages import PeerLost, Phase
from psenet.launcher.runtime.placement import Placement


class Group:
    def __init__(self, link: Link, placement: Placement) -> None:
        self.rank, self.size, self.device = link.rank, placement.ranks, placement.device
        #: Seconds spent waiting for peers to arrive, in all.
        self.waited = 0.0
        self._link = link
        self._over_gloo = placement.device == "cpu"
        self._meetings = 0
        if self.size > 1:
            if self._over_gloo:
                os.environ["PADDLE_DISTRI_BACKEND"] = "gloo"  # a GPU build would choose NCCL
            link.enter(Phase("joining the other ranks", waiting_for_peers=True, starting=True))
            dist.parallel._print_modified_flags = lambda flags: None  # a banner from each rank, at each call
            dist.init_parallel_env()
            self._store = paddle.base.core.create_or_get_global_tcp_store()
            _send_without_delay()
            link.enter(Phase("starting", starting=True))

    def replicate(self, model: paddle.nn.Layer) -> paddle.nn.Layer:
        """Wrap a model for data parallelism, which gives every rank the weights of rank 0."""
        if self.size == 1:
            return model
        with self._together():
            return paddle.DataParallel(model)

    def sum(self, values: paddle.Tensor, gradients_of: Sequence[paddle.Tensor] = ()) -> paddle.Tensor:
        """Add up `values` over all ranks, and average the gradients of some parameters at the same meeting."""
        if self.size > 1:
            from paddle.distributed.fleet.utils.hybrid_parallel_util import fused_allreduce_gradients

            with self._together() if self._over_gloo else self._exchanging():
                if gradients_of:  # Paddle 2.6 fails on none
                    fused_allreduce_gradients(list(gradients_of), None)
                dist.all_reduce(values)
        return values

    def read(self, values: paddle.Tensor) -> list[float]:
        """Fetch the result of a collective. NCCL only queues its work, so this is where a GPU rank waits."""
        with self._exchanging() if self.size > 1 and not self._over_gloo else contextlib.nullcontext():
            return values.tolist()

    def broadcast(self, tensors: Iterable[paddle.Tensor]) -> None:
        """Overwrite each rank's tensors with those of rank 0."""
        if self.size > 1:
            with self._together(), paddle.no_grad():
                for tensor in tensors:
                    dist.broadcast(tensor, src=0)

    def gather(self, value: Any) -> list[Any]:
        """Each rank's value, which is small and fits JSON."""
        if self.size == 1:
            return [value]
        prefix = f"psenet/gather/{self._meetings}"
        with self._exchanging():
            self._store.set(f"{prefix}/{self.rank}", json.dumps(value))
        with self._together():
            return [json.loads(self._store.get(f"{prefix}/{rank}")) for rank in range(self.size)]

    def note_progress(self) -> None:
        """Tell the ranks that wait for this one that it is slow, not stuck."""
        if self.size > 1:
            with self._lost_peers_named():
                self._store.add("psenet/progress", 1)

    def leave(self) -> None:
        """Rank 0 hosts the store, so it must be the last to go."""
        if self.size > 1:
            with self._exchanging():
                if self.rank == 0:
                    self._meet()
                else:
                    self._store.add("psenet/arrivals", 1)

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        with self._exchanging():
            self._meet()
            yield

    @contextlib.contextmanager
    def _exchanging(self) -> Iterator[None]:
        before = self._link.phase
        self._link.enter(Phase("waiting for the other ranks", waiting_for_peers=True, starting=before.starting))
        with self._lost_peers_named():
            yield
        self._link.enter(before)

    @contextlib.contextmanager
    def _lost_peers_named(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, OSError, ValueError) as error:  # Paddle's errors from the store and from gloo
            raise PeerLost(f"It lost contact with another rank: {str(error).strip()}") from error

    def _meet(self) -> None:
        self._meetings += 1
        start, progress = time.perf_counter(), None
        arrivals = self._store.add("psenet/arrivals", 1)
        while arrivals < self._meetings * self.size:
            waited = time.perf_counter() - start
            time.sleep(min(0.05, 0.0002 + waited / 20))
            if waited > 0.5 and progress != (progress := self._store.add("psenet/progress", 0)):
                self._link.enter(self._link.phase)
            arrivals = self._store.add("psenet/arrivals", 0)
        self.waited += time.perf_counter() - start


def _send_without_delay() -> None:
    """The store sends a request in pieces with Nagle's algorithm on, which makes each call take 40 ms."""
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr and connection.fd >= 0:
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as duplicate:
                duplicate.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
