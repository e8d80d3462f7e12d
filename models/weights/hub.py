"""Fetch weights from the Hugging Face hub."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub.utils import LocalEntryNotFoundError

from psenet.errors import InputError

_WEIGHTS = "model.safetensors"


def fetch(repository: str) -> Path:
    """The path of a repository's weights. A cached copy is used without asking the hub."""
    try:
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, _WEIGHTS), str):
            return Path(cached)
        with _quiet():
            return Path(huggingface_hub.hf_hub_download(repository, _WEIGHTS))
    except Exception as error:  # the types depend on the hub client's version, and on its HTTP library
        raise InputError(
            f"model.backbone.pretrained: could not fetch {repository!r} from the Hugging Face hub "
            f"({_reason(error)}). Check the name and the connection, or copy its {_WEIGHTS} here and give "
            "that path, or start from fresh weights with -o model.backbone.pretrained=False."
        ) from error


def _reason(error: BaseException) -> str:
    """The cause in a few words. The client's own messages run to several paragraphs."""
    for link in (error, error.__cause__):
        if (response := getattr(link, "response", None)) is not None:
            return f"it answered with HTTP {response.status_code}"
    if isinstance(error, LocalEntryNotFoundError):
        return "the hub is out of reach, and there is no cached copy"
    return str(error).partition("\n")[0] or type(error).__name__


@contextmanager
def _quiet() -> Iterator[None]:
    """Drop the client's log, and its progress bar unless somebody is watching."""
    level = logging.root.manager.disable
    hide_bar = not os.isatty(2) and not huggingface_hub.utils.are_progress_bars_disabled()
    logging.disable(logging.WARNING)  # in all loggers: importing Paddle makes the HTTP library's speak too
    if hide_bar:
        huggingface_hub.utils.disable_progress_bars()
    try:
        yield
    finally:
        logging.disable(level)
        if hide_bar:
            huggingface_hub.utils.enable_progress_bars()
