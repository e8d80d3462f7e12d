"""A config as dotted keys, with its values as `checkpoint.json` holds them, so that two can be compared."""

import json
from collections.abc import Iterator
from typing import Any

from psenet.configs.loader import to_plain
from psenet.configs.schema import Config


def flat_config(config: Config | dict[str, Any]) -> Iterator[tuple[str, Any]]:
    def walk(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in values.items():
            yield from (walk(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)])

    plain = to_plain(config) if isinstance(config, Config) else config
    return walk(json.loads(json.dumps(plain, default=str)), "")
