"""Notes which of a model's operations are fast, and why the others are not."""

import collections
import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class Profile:
    #: How often each kind of operation ran in oneDNN, and the seconds of all, forward and backward.
    fast: collections.Counter[str] = field(default_factory=collections.Counter)
    seconds: float = 0
    #: How often each class of layer could not run as a whole, with the reason.
    obstacles: collections.Counter[tuple[str, str]] = field(default_factory=collections.Counter)


current: Profile | None = None


@contextlib.contextmanager
def recording() -> Iterator[Profile]:
    global current
    current = Profile()
    try:
        yield current
    finally:
        current = None


@contextlib.contextmanager
def timed() -> Iterator[None]:
    began = time.perf_counter()
    yield
    if current:
        current.seconds += time.perf_counter() - began
