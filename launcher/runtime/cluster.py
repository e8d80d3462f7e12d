"""Which node of how many this process is, and how it finds the others."""

import re
from dataclasses import dataclass, replace

from psenet.errors import ConfigError

_ETCD = "etcd://"


@dataclass(frozen=True)
class Etcd:
    endpoints: tuple[tuple[str, int], ...]
    job: str

    def __str__(self) -> str:
        return ",".join(f"{host}:{port}" for host, port in self.endpoints)


@dataclass(frozen=True, kw_only=True)
class Cluster:
    #: Who said so, for messages.
    name: str = "--nnodes"
    #: The most, and the fewest if that is less.
    nodes: int = 1
    min_nodes: int | None = None
    #: None takes any number that is free.
    node_rank: int | None = 0
    #: Where node 0 listens, unless `etcd` says who that is.
    master: tuple[str, int] = ("127.0.0.1", 0)
    etcd: Etcd | None = None
    #: A launcher that starts a process for each device makes each a node of one rank. Several then share a machine.
    one_rank_each: bool = False
    on_this_machine: int = 1
    local_index: int = 0
    #: Whether those share out the machine's devices as tasks of `srun`, and may so get more than one.
    are_slurm_tasks: bool = False
    #: Nodes with another belong to another job.
    job_id: str = ""
    #: How a launcher names this start of the command, and its earlier starts, whose run this one must continue.
    launches: tuple[str, ...] = ()
    earlier_launches: tuple[str, ...] = ()

    @property
    def fewest(self) -> int:
        return self.min_nodes or self.nodes

    @property
    def size(self) -> str:
        return f"{self.fewest}:{self.nodes}" if self.is_elastic else str(self.nodes)

    @property
    def is_elastic(self) -> bool:
        return self.fewest < self.nodes

    @property
    def may_change(self) -> bool:
        """Whether a node that is lost need not be the one that comes back."""
        return self.is_elastic or self.etcd is not None

    @property
    def outlasts_any_node(self) -> bool:
        return self.is_elastic and self.etcd is not None

    def with_size(self, size: int | str, source: str = "--nnodes") -> "Cluster":
        match = re.fullmatch(r"(?:(\d+):)?(\d+)", str(size).strip())
        if not match or 0 in (int(match[2]), int(match[1] or 1)):
            raise ConfigError(f"{source} is {size!r}. Set it to 1 or more, or to a range such as 2:4, or leave it out.")
        nodes = int(match[2])
        fewest = int(match[1]) if match[1] else None
        if fewest and fewest > nodes:
            raise ConfigError(f"{source} is {size!r}, whose MIN is above its MAX. Write {nodes}:{fewest}.")
        return replace(self, nodes=nodes, min_nodes=fewest)

    def with_master(self, master: str, source: str = "--master") -> "Cluster":
        if "://" not in master:
            if address := _address(master):
                return replace(self, master=address, etcd=None)
            raise ConfigError(
                f"{source} is {master!r}. Give node 0's name or IPv4 address and a port, such as node0:7000."
            )
        hosts, _, job = master.removeprefix(_ETCD).partition("/")
        endpoints = [_address(host) for host in hosts.split(",")]
        if not (master.startswith(_ETCD) and all(endpoints) and job.strip("/")):
            shown = re.sub(r"(?<=//).*@", "…@", master)
            raise ConfigError(
                f"{source} is {shown!r}. Give etcd's address and a name for the job, such as etcd://etcd0:2379/my-job."
            )
        return replace(self, etcd=Etcd(tuple(filter(None, endpoints)), job.strip("/")))


ONE_MACHINE = Cluster()


def _address(text: str) -> tuple[str, int] | None:
    match = re.fullmatch(r"((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?):(\d{1,5})", text, re.ASCII)
    return (match[1], int(match[2])) if match and 0 < int(match[2]) < 2**16 else None
