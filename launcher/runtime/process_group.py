"""Collectives that also work with one rank, that let a peer be as slow as it likes, and that never pair up wrongly.

A gloo collective gives up after 30 s, and nothing changes that. So CPU ranks first meet at a counter in the
TCP store, which has no deadline, and enter gloo only when all are there. A device only queues its collectives, and
waits where their result is read. At a meeting the ranks also see whether they all came for the same thing.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import paddle
import paddle.distributed as dist

from psenet.errors import ConfigError
from psenet.launcher.runtime.link import STARTING, Link, PeerLost, Phase, Stopped
from psenet.launcher.runtime.placement import Placement
from psenet.launcher.runtime.store import StoreAddress, open_store, send_without_delay
from psenet.system import packing
from psenet.system.user_code import users_line

#: What a rank adds to the counter tells why it came: for a collective, between two steps, or with something to say.
_COLLECTIVE, _STEP, _GATHER = (2 ** (14 * field) for field in range(3))
_STOPPING = "stopping"
#: Smaller arrays travel through the store, all at once.
_BROADCAST_BYTES = 2**16
_TOO_SLOW = "All ranks were there, but their tensors took too long. Unless a rank froze meanwhile, the link is too slow"


class ProcessGroup:
    #: That of this process, if it is a rank.
    current: "ProcessGroup | None" = None

    def __init__(self, link: Link, placement: Placement, store: StoreAddress | None = None) -> None:
        self.link = link
        self.placement = placement
        self.rank = link.rank
        self.size = placement.ranks
        self.accelerator = placement.accelerator
        self.threads = placement.threads
        #: Seconds spent waiting for peers to arrive, in all.
        self.waited = 0.0
        #: Seconds spent in gloo, once all had arrived.
        self.transferred = 0.0
        #: Set by one who starts collectives of its own meanwhile, and must keep them in one order with these.
        self.before_all_reduce: Callable[[], None] | None = None
        self._meetings = 0
        self._gatherings = 0
        #: The store cannot delete. No rank gets two meetings ahead of another, so two counters will do.
        self._counters = [0, 0]
        if self.size > 1:
            assert store
            link.enter(Phase("joining the other ranks", waiting_for_peers=True, starting=True))
            dist.parallel._print_modified_flags = lambda flags: None  # a banner from each rank, at each call
            self._store = open_store(self.rank, store)
            self._prefix = store.secret
            dist.init_parallel_env()
            send_without_delay()
            link.enter(STARTING)

    def all_reduce(self, *tensors: paddle.Tensor) -> None:
        """Replace each with its sum over all ranks."""
        if self.before_all_reduce:
            self.before_all_reduce()
        if self.size > 1:
            with self._collective():
                for tensor in tensors:
                    dist.all_reduce(tensor)

    def broadcast(self, tensor: paddle.Tensor, source: int) -> None:
        """Overwrite it with that of the rank `source`."""
        with self._collective():
            dist.broadcast(tensor, src=source)

    def start_all_reduce(self, tensor: paddle.Tensor) -> Any:
        """For devices: let the sum run beside their computing. Call the result's `wait` before using the tensor."""
        return dist.all_reduce(tensor, sync_op=False)

    def read(self, values: paddle.Tensor) -> list[float]:
        """Fetch the result of a collective. This is where a device's rank waits, and meets its device's errors."""
        with self._waiting() if self.size > 1 else contextlib.nullcontext():
            return values.numpy().tolist()

    def gather(self, value: Any, purpose: str = "exchanging values") -> list[Any]:
        """Each rank's value, made of plain values and arrays. `purpose` completes "Rank 0 is ..."."""
        if self.size == 1:
            return [value]
        with self._waiting():
            return self._meet(_GATHER, purpose, value)

    def between_steps(self, news: Any, purpose: str) -> list[Any]:
        """Like `gather`, for each step. It leaves out None, and costs far less if all ranks have that."""
        if self.size == 1:
            values = [news]
        else:
            with self._waiting():
                values = self._meet(_STEP if news is None else _GATHER, purpose, news)
        return [value for value in values if value is not None]

    def stop(self, stopped: Stopped) -> None:
        """Have the other ranks raise this too, at their next meeting."""
        self.gather(stopped.reason, _STOPPING)

    def share(self, value: Any) -> Any:
        """Rank 0's value, whose arrays may be large."""
        if self.size == 1:
            return value
        arrays: packing.Arrays = {}
        layout = packing.flatten(None if self.rank else value, "", arrays)
        large = {path: array for path, array in arrays.items() if array.nbytes > _BROADCAST_BYTES}
        small = {path: array for path, array in arrays.items() if path not in large}
        shapes = {path: (array.dtype.str, array.shape) for path, array in large.items()}
        layout, arrays, shapes = self.gather((layout, small, shapes), "sharing rank 0's state")[0]
        for path, (dtype, shape) in shapes.items():
            arrays[path] = self._broadcast(large[path] if path in large else np.empty(shape, dtype))
        return packing.unflatten(layout, arrays)

    def copy_from_first(self, tensors: Iterable[paddle.Tensor]) -> None:
        """Overwrite each rank's tensors with those of rank 0."""
        tensors = list(tensors)
        if self.size > 1:
            arrays = self.share(None if self.rank else [tensor.numpy() for tensor in tensors])
            for tensor, array in zip(tensors, arrays, strict=True):
                tensor.set_value(array)

    def _broadcast(self, array: np.ndarray) -> np.ndarray:
        """As 32-bit words, since not every back end has every type."""
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        words = np.pad(content, (0, -content.size % 4)).view(np.int32)
        carrier = paddle.to_tensor(words)
        self.broadcast(carrier, 0)
        if not self.rank:
            return array
        return carrier.numpy().view(np.uint8)[: content.size].view(array.dtype).reshape(array.shape)

    @contextlib.contextmanager
    def _collective(self) -> Iterator[None]:
        """An error from gloo means that a peer is gone. One from a device may well be that device's own."""
        if not self.accelerator.is_host:
            yield
            return
        with self._waiting():
            self._meet(_COLLECTIVE, "exchanging tensors", None)
            began = time.perf_counter()
            with self._lost_peers_named():
                yield
            self.transferred += time.perf_counter() - began

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        before = self.link.phase
        self.link.enter(Phase("waiting for the other ranks", waiting_for_peers=True, starting=before.starting))
        try:
            yield
        finally:
            self.link.enter(before)

    @contextlib.contextmanager
    def _lost_peers_named(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, OSError, ValueError) as error:  # Paddle's errors from the store and from gloo
            cause = _TOO_SLOW if "Timed out waiting" in str(error) else "It lost contact with another rank"
            self.link.peer_lost = PeerLost(f"{cause}: {str(error).strip()}")
            raise self.link.peer_lost from error

    def _meet(self, kind: int, purpose: str, value: Any) -> list[Any]:
        if kind != _GATHER:
            if self._arrive(kind):
                return []
            purposes, values = self._exchange(purpose, value, retry=False)
        else:
            purposes, values = self._exchange(purpose, value, retry=True)
        if _STOPPING in purposes and purpose != _STOPPING:
            raise Stopped(values[purposes.index(_STOPPING)])
        if len(set(purposes)) > 1 and _STOPPING not in purposes:
            raise _out_of_step(*self._exchange(purpose, users_line(), retry=False))
        return values

    def _exchange(self, purpose: str, value: Any, retry: bool) -> tuple[list[str], list[Any]]:
        """With `retry`, ranks that came with nothing to say get a second meeting in which to say so."""
        self._gatherings += 1
        prefix = f"{self._prefix}/gather/{self._gatherings % 2}"
        content = packing.dumps((purpose, value))
        with self._lost_peers_named():
            self._store.set(f"{prefix}/{self.rank}", content)
        if not self._arrive(_GATHER) and retry:
            self._arrive(_GATHER)
        with self._lost_peers_named():
            pairs = [packing.loads(self._store.get(f"{prefix}/{rank}")) for rank in range(self.size)]
        return [purpose for purpose, _ in pairs], [value for _, value in pairs]

    def _arrive(self, kind: int) -> bool:
        """Wait for all ranks. Returns whether all came with the same kind."""
        self._meetings += 1
        turn = self._meetings % 2
        key = f"{self._prefix}/arrivals/{turn}"
        began = time.perf_counter()
        with self._lost_peers_named():
            added = self._store.add(key, kind) - self._counters[turn]
            while added % _STEP + added % _GATHER // _STEP + added // _GATHER < self.size:
                time.sleep(min(0.05, (time.perf_counter() - began) / 20))
                added = self._store.add(key, 0) - self._counters[turn]
        self._counters[turn] += added
        self.waited += time.perf_counter() - began
        return bool(added == kind * self.size)


def _out_of_step(purposes: list[str], lines: list[str]) -> ConfigError:
    places = {pair: purposes.index(pair[0]) for pair in zip(purposes, lines, strict=True)}
    details = "".join(f"\n  {line}rank {rank} is {purpose}" for (purpose, line), rank in places.items())
    return ConfigError(
        f"The ranks' loops have parted ways:{details}\nAll ranks must take the same steps, and call the run and the "
        "optimizer alike. Decide on a break, a skip or a validation from values that are the same on all, "
        "such as run.step or what run.gather returns."
    )
