"""What leaders and followers both deal in. Most of it is plain values that they tell each other."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import psenet
from psenet.errors import PSENetError
from psenet.launcher.runtime.cluster import Cluster
from psenet.launcher.runtime.environment import paddle_version
from psenet.launcher.runtime.placement import Placement
from psenet.launcher.runtime.wire import error_class

#: What a node sees, by name. All must see the same.
Facts = Mapping[str, str]

#: A wait is announced after this long, and again every so often.
FIRST_NOTICE_SECONDS = 3
NOTICE_SECONDS = 60
TICK_SECONDS = 0.02
GO_ON = "The last checkpoint is whole. To go on from it, start all nodes again with --resume."

_OPTIONS = {"version": "psenet", "paddle_version": "Paddle", "nodes": "--nnodes", "device": "--device"}


class Deposed(Exception):
    """This node leads no longer, and the job goes on."""


@dataclass(frozen=True, kw_only=True)
class Identity:
    """How a node introduces itself."""

    #: As `--nnodes` has it.
    nodes: str
    #: None asks the leader for a number.
    node_rank: int | None
    job_id: str
    device: str
    ranks: int
    #: What its command asks for, by dotted key, as far as that must be the same everywhere.
    settings: dict[str, Any]
    host: str = field(default_factory=socket.gethostname)
    version: str = psenet.__version__
    paddle_version: str = field(default_factory=paddle_version)

    @staticmethod
    def of(cluster: Cluster, placement: Placement, settings: dict[str, Any]) -> "Identity":
        return Identity(
            nodes=cluster.size,
            node_rank=cluster.node_rank,
            job_id=cluster.job_id,
            device=placement.device,
            ranks=placement.own_ranks,
            settings=settings,
        )

    def __str__(self) -> str:
        return f"a node on {self.host}" if self.node_rank is None else f"node {self.node_rank} on {self.host}"

    def objection_to(self, other: "Identity") -> str | None:
        for name, option in _OPTIONS.items():
            ours = getattr(self, name)
            theirs = getattr(other, name)
            if ours != theirs:
                return f"It has {option} {theirs}, and {self} has {ours}. Give all nodes the same."
        keys = [key for key in self.settings | other.settings if self.settings.get(key) != other.settings.get(key)]
        if keys and self.settings and other.settings:
            details = "".join(f"\n  {key}: {self.settings.get(key)!r}, {other.settings.get(key)!r}" for key in keys[:9])
            what = "data settings" if keys[0].startswith("data.") else "configs"
            return f"The nodes see different {what}. On {self}, and on {other}:{details}\nGive all the same options."
        return None


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One start of the ranks of all nodes that take part."""

    #: How many came before it.
    number: int = 0
    nodes: int = 1
    ranks: int = 1
    #: A pass must fit the memory that it would need if the batch were spread over this many ranks.
    spread: int = 0


FIRST_ATTEMPT = Attempt()


@dataclass(frozen=True)
class Ending:
    """How a job is over, for all of its nodes or for one."""

    #: The error's class and its text.
    error: list[str] | None = None
    outcome: Any = None

    @staticmethod
    def of(error: PSENetError | None, outcome: Any = None) -> "Ending":
        return Ending([type(error).__name__, str(error)] if error else None, outcome)

    def result(self) -> Any:
        if self.error:
            raise error_class(self.error[0])(self.error[1])
        return self.outcome


@dataclass
class Past:
    """What a node remembers from one leader to the next, of which it may be one."""

    #: The run that it has taken part in, which the next leader must continue.
    run_id: str | None = None
    attempt: Attempt | None = None
    #: What became of the last leader, unless that left in good order, and the time when it was last heard.
    loss: str | None = None
    lost_at: float | None = None


class Witness(Protocol):
    """Follows the node's first rank, so that its finished work can outlast the leader."""

    @property
    def is_briefed(self) -> bool:
        """Whether the leader has made this node a deputy, in the present attempt."""

    @property
    def holds_states(self) -> bool:
        """Whether this node could go on from the very step at which the leader was lost."""

    def begin(self, ranks: int) -> None: ...

    def brief(self, briefing: Any) -> None: ...

    def hear(self, report: Any) -> None: ...
