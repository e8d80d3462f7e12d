"""Lets several instances of a user's data set open one LMDB, which lmdb refuses within a process.

Inside `sharing_lmdb()`, `lmdb.open` hands out the environment that is already open at that path. In other
threads, and outside the block, it behaves as it always does.
"""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import lmdb

_Environment = lmdb.Environment
_MIN_READERS = 1024  # data sets often ask for `max_readers=1`, which only holds for one instance
_lock = threading.Lock()
_thread = threading.local()
_environments: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class SharedEnvironment:
    """Stands in for an environment. Closing it leaves the environment open for as long as others use it."""

    def __init__(self, environment: Any) -> None:
        self._environment = environment

    def __getattr__(self, name: str) -> Any:
        if self.__dict__.get("_environment") is None:
            raise lmdb.Error("Attempt to operate on a closed environment.")
        return getattr(self._environment, name)

    def __enter__(self) -> "SharedEnvironment":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._environment = None


def open_shared(path: str | os.PathLike[str], *args: Any, **options: Any) -> SharedEnvironment:
    """`lmdb.open`, or the environment that an earlier call opened at `path` with its own options."""
    key = os.path.normcase(os.path.realpath(os.fsdecode(path)))
    if "max_readers" in options:
        options["max_readers"] = max(options["max_readers"], _MIN_READERS)
    with _lock:
        environment = _environments.get(key)
        if environment is None:
            environment = _environments[key] = _Environment(os.fsencode(path), *args, **options)
    return SharedEnvironment(environment)


class _Opener(type):
    """`lmdb.open` is the class `lmdb.Environment`, so its stand-in must answer `isinstance` too."""

    def __call__(cls, *args: Any, **options: Any) -> Any:
        return (open_shared if getattr(_thread, "sharing", False) else _Environment)(*args, **options)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, (_Environment, SharedEnvironment))


class Environment(metaclass=_Opener):
    pass


def intercept_in(module: str) -> None:
    """Replace lmdb's opener under whatever names a module has for it."""
    for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items()):
        if value is _Environment:
            setattr(sys.modules[module], name, Environment)


@contextlib.contextmanager
def sharing_lmdb() -> Iterator[None]:
    if lmdb.open is not Environment:
        intercept_in("lmdb")
    outer, _thread.sharing = getattr(_thread, "sharing", False), True
    try:
        yield
    finally:
        _thread.sharing = outer


def close_inherited() -> None:
    """An environment must not be used across a fork, and lmdb opens no second one until it is closed."""
    global _lock
    _lock = threading.Lock()
    for environment in list(_environments.values()):
        environment.close()
    _environments.clear()
