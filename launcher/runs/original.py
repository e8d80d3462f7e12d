"""Checkpoints of the original PSENet, which have no checksums and number their optimizer's keys."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from psenet.errors import CheckpointError
from psenet.launcher.runs.checkpoint import OPTIMIZER, WEIGHTS, Damaged, State
from psenet.models.weights.files import read_pickle
from psenet.system import files

_NAME_MAP = "StructuredToParameterName@@"
_SLOT = re.compile(r"(?P<parameter>.+)_(?P<slot>moment[12]|beta[12]_pow_acc|velocity)_\d+")


@dataclass(frozen=True)
class OriginalCheckpoint:
    folder: Path
    epoch: int
    iter: int

    @staticmethod
    def parse(content: dict[str, Any], folder: Path) -> "OriginalCheckpoint | None":
        if content.keys() == {"epoch", "iter"} and all(type(n) is int and n >= 0 for n in content.values()):
            return OriginalCheckpoint(folder, content["epoch"], content["iter"])
        return None

    @property
    def run_id(self) -> str:
        return files.checksum(self.folder / WEIGHTS)[:32]

    def verify(self) -> None:
        try:
            self.read()
        except CheckpointError as error:
            raise Damaged(str(error).rstrip(".")) from error

    def read(self) -> State:
        return self._state

    @cached_property  # to verify it is to read it, and a resume then needs it twice more
    def _state(self) -> State:
        """The numbers in the keys follow the order in which layers were built, so only the map can place them."""
        weights, optimizer = read_pickle(self.folder / WEIGHTS), read_pickle(self.folder / OPTIMIZER)
        structured = {numbered: name for name, numbered in weights.pop(_NAME_MAP, {}).items()}
        slots = {}
        for key, value in optimizer.items():
            if (match := _SLOT.fullmatch(key)) and isinstance(value, np.ndarray):
                name = structured.get(match["parameter"])
                if name not in weights or (value.size > 1 and value.shape != weights[name].shape):
                    raise CheckpointError(
                        f"{self.folder / OPTIMIZER}: {key} belongs to no parameter of {WEIGHTS}. Use files that "
                        "were saved together, or start from the weights alone with train_cfg.pretrain."
                    )
                slots[f"{name}/{match['slot']}"] = value
        return State({key: value for key, value in weights.items() if isinstance(value, np.ndarray)}, slots)
