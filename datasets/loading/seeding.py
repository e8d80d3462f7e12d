"""Python's, NumPy's and Paddle's global generators, which a user's code may draw from."""

import contextlib
import contextvars
import functools
import random
from collections.abc import Iterator

import numpy as np

_is_drawing = contextvars.ContextVar("is_drawing", default=False)


def seed_all(seed: int) -> None:
    import paddle

    paddle.seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def mixed(*numbers: int, stream: int | None = None) -> int:
    """One seed from several numbers. Each `stream` gives other seeds for the same ones."""
    key = () if stream is None else (stream,)
    return int(np.random.SeedSequence(numbers, spawn_key=key).generate_state(1)[0])


def seed_host(seed: int) -> None:
    """All but a device's generator."""
    import paddle

    paddle.base.core.default_cpu_generator().manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def on_host() -> contextlib.AbstractContextManager[None]:
    """A device draws other numbers than a loader worker, which has none."""
    from psenet.system.tensors import on_device

    return on_device("cpu")


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    import paddle

    host = paddle.base.core.default_cpu_generator()
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    host_state = host.get_state()
    device_state = paddle.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        paddle.set_rng_state(device_state)
        host.set_state(host_state)


@contextlib.contextmanager
def same_everywhere(seed: int = 0) -> Iterator[None]:
    """Runs code seeded and on the CPU. No other code notices.

    Every process builds a data set for itself. If one that is split at random got other numbers each time, a run would
    validate on what it trains on. The seed is not the run's, so a split also holds across the runs that are compared.
    """
    with on_host(), generators_kept():
        seed_host(seed)
        yield


@contextlib.contextmanager
def drawing() -> Iterator[None]:
    """Around loading that is known to use the generators, and that shares them with no other thread."""
    token = _is_drawing.set(True)
    try:
        yield
    finally:
        _is_drawing.reset(token)


def seed_if_drawing(*numbers: int, stream: int) -> None:
    """Elsewhere seeding would pass for a draw, or disturb the training step."""
    if _is_drawing.get():
        seed_host(mixed(*numbers, stream=stream))


def watch_for_draws() -> None:
    seed_host(0)


def has_drawn() -> bool:
    """Whether anything has used a generator since `watch_for_draws`."""
    return _next_numbers() != _first_numbers()


def _next_numbers() -> tuple[float, ...]:
    import paddle

    return paddle.base.core.default_cpu_generator().random(), np.random.random(), random.random()


@functools.cache
def _first_numbers() -> tuple[float, ...]:
    watch_for_draws()
    return _next_numbers()
