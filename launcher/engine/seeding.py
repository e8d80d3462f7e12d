"""Python's, NumPy's and Paddle's global generators, which a task's code may draw from.

Every process and loader thread builds the task for itself. If one that splits its data at random got other numbers
each time, it would validate on what it trains on. So each is built from the same seed, while the other threads pause.
"""

import contextlib
import random
import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np

T = TypeVar("T")

_turn = threading.Condition()
#: The threads that may be drawing, or computing on the device.
_busy: set[int] = set()


def seed_all(seed: int) -> None:
    import paddle

    for seeder in (paddle.seed, np.random.seed, random.seed):
        seeder(seed)


def seed_step(seed: int, step: int, rank: int) -> None:
    """Dropout and the like then depend on where a run stands, and not on how it got there."""
    seed_all(int(np.random.SeedSequence((seed, step, rank), spawn_key=(1,)).generate_state(1)[0]))


@contextlib.contextmanager
def same_everywhere() -> Iterator[None]:
    """Runs code alone, seeded, and on the CPU, since a device draws other numbers. No other code notices.

    The seed is not `train_cfg.seed`, so a split also stays the same across the runs that a user compares.
    """
    import paddle

    with working(False), _turn:
        _turn.wait_for(lambda: not _busy)
        generator, device = paddle.base.core.default_cpu_generator(), paddle.get_device()
        states = random.getstate(), np.random.get_state(), generator.get_state()
        paddle.set_device("cpu")
        for seeder in (generator.manual_seed, np.random.seed, random.seed):
            seeder(0)
        try:
            yield
        finally:
            paddle.set_device(device)
            random.setstate(states[0])
            np.random.set_state(states[1])
            generator.set_state(states[2])


@contextlib.contextmanager
def working(busy: bool = True) -> Iterator[None]:
    """Says for a while whether `same_everywhere` in another thread must wait for this one."""

    def mark(busy: bool) -> None:
        with _turn:
            (_busy.add if busy else _busy.discard)(thread)
            _turn.notify_all()

    thread = threading.get_ident()
    before = thread in _busy
    mark(busy)
    try:
        yield
    finally:
        mark(before)


def idly(batches: Iterable[T]) -> Iterator[T]:
    """A loader thread builds its task while the rank waits for a batch."""
    iterator = None
    try:
        while True:
            with working(False):
                iterator = iterator or iter(batches)
                batch = next(iterator, None)
            if batch is None:
                return
            yield batch
    finally:
        with working(False):
            del iterator, batches  # which waits for the loader's threads
