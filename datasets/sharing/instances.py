"""Makes a data set that we know nothing about safe to read from several threads."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from psenet.datasets.sharing.lmdb_sharing import intercept_in, sharing_lmdb


class InstancePerThread:
    """A data set that builds an instance for each thread that reads it, so that no handle is shared.

    Where the factory returns one object again and again, the threads take turns with it.
    """

    def __init__(self, factory: Callable[[], Any]) -> None:
        self._factory = factory
        self._local = threading.local()
        self._turns: dict[int, threading.Lock] = {}
        self._building = threading.Lock()  # a constructor may write a cache file

    def __reduce__(self) -> tuple[Any, ...]:
        return InstancePerThread, (self._factory,)

    def __len__(self) -> int:
        return self._call(len)

    def __getitem__(self, index: Any) -> Any:
        return self._call(lambda instance: instance[index])

    def _call(self, function: Callable[[Any], Any]) -> Any:
        with sharing_lmdb():
            if not hasattr(self._local, "instance"):
                maker = self._factory.func if isinstance(self._factory, functools.partial) else self._factory
                for part in getattr(maker, "__mro__", [maker]):
                    intercept_in(getattr(part, "__module__", ""))
                with self._building:
                    self._local.instance = self._factory()
                    self._turns.setdefault(id(self._local.instance), threading.Lock())
            with self._turns[id(self._local.instance)]:
                return function(self._local.instance)
