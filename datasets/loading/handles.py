"""Finds the part of an object that cannot be sent to another process."""

import functools
import inspect
import pickle
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_DEEPEST = 8


class Obstacle(NamedTuple):
    #: How to reach it, such as `Words.reader.env`.
    path: str
    value: Any

    @property
    def is_code(self) -> bool:
        """A lambda or a local class cannot be pickled, but unlike a handle it is safe in threads."""
        return isinstance(self.value, type | types.FunctionType)


class _Sink:
    def write(self, data: bytes) -> None:
        pass


def find_obstacle(value: Any, path: str, seen: tuple[int, ...] = ()) -> Obstacle | None:
    """The innermost part of `value` that cannot be pickled. Handles come before code."""
    try:
        pickle.dump(value, _Sink(), protocol=pickle.HIGHEST_PROTOCOL)
        return None
    except Exception:
        pass
    code = None
    if len(seen) < _DEEPEST:
        for step, part in _parts(value):
            if id(part) in seen or isinstance(part, types.ModuleType):
                continue
            if found := find_obstacle(part, path + step, (*seen, id(value))):
                if not found.is_code:
                    return found
                code = code or found
    return code or Obstacle(path, value)


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, functools.partial):
        yield from ((".func", value.func), (".args", value.args), (".keywords", value.keywords))
    elif isinstance(value, types.MethodType):
        yield ".__self__", value.__self__
    elif isinstance(value, types.FunctionType):
        captured = inspect.getclosurevars(value)
        yield from ((f" -> {name}", part) for name, part in {**captured.globals, **captured.nonlocals}.items())
    elif isinstance(value, Mapping):
        yield from ((f"[{key!r}]", part) for key, part in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))
    elif not isinstance(value, type):
        names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
        yield from ((f".{name}", getattr(value, name)) for name in names if hasattr(value, name))
        yield "", type(value)
