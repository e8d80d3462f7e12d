"""Train PSENet text detectors with PaddlePaddle. `__all__` and `psenet.errors` are the whole public API."""

import importlib
import os
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# A checkout links its four source folders into this one. Where git could not make links (Windows),
# they are small text files, and the folders are found beside this one instead.
if os.path.isfile(os.path.join(__path__[0], "launcher")):
    __path__.append(os.path.dirname(__path__[0]))

if TYPE_CHECKING:
    from psenet.configs.loader import load_config
    from psenet.configs.schema import Config

__all__ = ["Config", "load_config"]

# Imported on first use, so that `psenet --help` does not wait for NumPy or Paddle.
_HOMES = {
    "Config": "psenet.configs.schema",
    "load_config": "psenet.configs.loader",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'psenet' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
