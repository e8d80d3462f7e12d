"""What a rank tells the supervisor, besides the events of the job that it runs."""

import re
import time
import traceback
from dataclasses import dataclass, field
from typing import Any

from psenet.errors import InputError, NonFiniteError, PSENetError, RunError, StorageError

_OUT_OF_MEMORY = re.compile(r"MemoryError|ResourceExhausted|[Oo]ut of memory|bad_alloc|Insufficient memory")


class PeerLost(RunError):
    """A collective failed. That is usually the echo of another rank's failure."""


@dataclass(frozen=True)
class Phase:
    """What a rank is doing now. Each one that it reports counts as progress."""

    #: Completes "Rank 0 is ...".
    doing: str
    waiting_for_peers: bool = False
    #: Imports and loader workers take their time, however short the stall timeout.
    starting: bool = False


@dataclass(frozen=True)
class Finishing:
    """Whether a rank has work under way, such as a save, that deserves a few seconds after a failure."""

    busy: bool


@dataclass(frozen=True)
class Result:
    value: Any


@dataclass(frozen=True)
class Failure:
    rank: int
    error: PSENetError
    at: float = field(default_factory=time.monotonic)

    @staticmethod
    def of(rank: int, phase: Phase, error: BaseException) -> "Failure":
        if isinstance(error, InputError | NonFiniteError | StorageError):
            return Failure(rank, type(error)(str(error)))
        details = str(error) if isinstance(error, RunError) else "".join(traceback.format_exception(error))
        kind = PeerLost if isinstance(error, PeerLost) else RunError
        return Failure(rank, kind(f"Rank {rank} failed while {phase.doing}:\n{details.rstrip()}"))

    @property
    def is_echo(self) -> bool:
        return isinstance(self.error, PeerLost)

    @property
    def ran_out_of_memory(self) -> bool:
        return bool(_OUT_OF_MEMORY.search(str(self.error)))
