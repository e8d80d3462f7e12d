"""Modules speak through `logging`. A command decides here where their messages go."""

import contextlib
import logging
from collections.abc import Callable, Iterator

_LOGGER = logging.getLogger("psenet")
_LOGGER.addHandler(logging.NullHandler())  # a program that uses psenet as a library sees only what it asks for


class _Forwarder(logging.Handler):
    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__()
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        self._show(record.getMessage())


@contextlib.contextmanager
def messages_to(show: Callable[[str], None]) -> Iterator[None]:
    """Hand the text of each of psenet's messages to `show`. Of nested blocks, the innermost gets them."""
    handlers, level, propagate = _LOGGER.handlers, _LOGGER.level, _LOGGER.propagate
    _LOGGER.handlers = [*(handler for handler in handlers if not isinstance(handler, _Forwarder)), _Forwarder(show)]
    _LOGGER.propagate = False  # importing Paddle gives the root logger a handler, which would print them again
    _LOGGER.setLevel(logging.INFO)
    try:
        yield
    finally:
        _LOGGER.handlers, _LOGGER.propagate = handlers, propagate
        _LOGGER.setLevel(level)
