"""How many ranks and threads a node gets, and on which devices."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from psenet.errors import ConfigError
from psenet.launcher.runtime.accelerators import Accelerator, accelerator, count_devices
from psenet.launcher.runtime.cluster import ONE_MACHINE, Cluster
from psenet.launcher.runtime.environment import (
    import_paddle,
    requested_threads,
    use_threads,
)
from psenet.launcher.runtime.slurm_devices import own_devices
from psenet.system import opencv
from psenet.system.logs import counted
from psenet.system.machine import usable_cores

_ONE_RANK_ONLY = {
    "win32": "Paddle runs only one rank on Windows. Use --nprocs 1, which uses all cores or one GPU and loads "
    "with threads; for several ranks use WSL 2 or Linux.",
    "darwin": "Paddle runs only one rank on macOS. Use --nprocs 1, which uses all cores and loads with "
    "threads; for several ranks use Linux.",
}


@dataclass(frozen=True)
class Placement:
    device: str
    #: Over all nodes, and on this machine. Until an attempt starts, the other nodes are taken to be like this one.
    ranks: int
    local_ranks: int
    #: For each rank's computation.
    threads: int
    #: The number of the device of each rank that this node starts. CPU ranks have none.
    indices: tuple[int, ...] = ()
    #: How many there are in all, and on this machine, where a launcher may start one for each device.
    nodes: int = 1
    local_nodes: int = 1

    @property
    def own_ranks(self) -> int:
        """Those that this node starts."""
        return self.local_ranks // self.local_nodes

    @property
    def accelerator(self) -> Accelerator:
        return accelerator(self.device)

    def activate(self, local_rank: int = 0) -> None:
        """Make this process compute as one of the node's ranks."""
        import_paddle()
        self.accelerator.activate(self.indices[local_rank] if self.indices else 0)
        use_threads(self.threads)
        opencv.set_threads(0)  # loading has workers of its own

    def own_share(self) -> str:
        """For a message before the other nodes are known."""
        return f"{replace(self, ranks=self.own_ranks)} on this node" if self.nodes > 1 else str(self)

    def __str__(self) -> str:
        ranks = f"{self.ranks} {self.device.upper()} {'rank' if self.ranks == 1 else 'ranks'}"
        threads = f" with {self.threads} {'thread' if self.threads == 1 else 'threads'}" + " each" * (self.ranks > 1)
        return ranks + threads * self.accelerator.is_host


@dataclass(frozen=True)
class Resources:
    """What a run has trained on, as it is stored. Its bits depend on the first three."""

    #: It is `auto` for a run that did not store it, and of which only the ranks are known.
    device: str
    #: Over all nodes.
    ranks: int
    #: For each rank.
    threads: int
    #: How many of a machine's cores its ranks there kept busy.
    cores: int
    #: Its `data.shards`, with which its bits depend only on the device.
    shards: int | None = None
    #: The ranks of each node, if there were several.
    by_node: Sequence[int] = ()

    @staticmethod
    def of(placement: Placement, shards: int | None = None, by_node: Sequence[int] = ()) -> "Resources":
        cores = min(usable_cores(), placement.local_ranks * placement.threads)
        by_node = by_node if len(by_node) > 1 else ()
        return Resources(placement.device, sum(by_node) or placement.ranks, placement.threads, cores, shards, by_node)


def check_ranks(nprocs: int | None, platform: str = sys.platform) -> None:
    if nprocs is None:
        return
    if not isinstance(nprocs, int) or nprocs < 1:
        raise ConfigError(f"--nprocs is {nprocs!r}. Set it to 1 or more, or leave it out.")
    if nprocs > 1 and platform in _ONE_RANK_ONLY:
        raise ConfigError(f"--nprocs is {nprocs}, but {_ONE_RANK_ONLY[platform]}")


def place(
    device: str,
    nprocs: int | None,
    cluster: Cluster = ONE_MACHINE,
    visible: Mapping[str, int] | None = None,
    platform: str = sys.platform,
) -> Placement:
    """`visible` stands in for `count_devices`, for a runtime other than Paddle."""
    check_ranks(nprocs, platform)
    if cluster.nodes > 1 and platform in _ONE_RANK_ONLY:
        raise ConfigError(f"--nnodes is {cluster.size}, but {_ONE_RANK_ONLY[platform]}")
    if cluster.one_rank_each:
        if nprocs not in (None, 1, cluster.nodes, cluster.on_this_machine):
            started = counted(cluster.nodes, "rank")
            raise ConfigError(f"--nprocs is {nprocs}, but {cluster.name} started {started}. Leave it out.")
        nprocs = None if cluster.are_slurm_tasks and nprocs is None else 1
    visible = count_devices() if visible is None else visible
    kind = _choose(device, visible)
    indices: list[int] = []
    if not kind.is_host:
        indices = kind.selected(visible[kind.name])
        if cluster.are_slurm_tasks:
            indices = own_devices(indices, are_all=kind.visibility_variable not in os.environ)
        elif len(indices) >= cluster.on_this_machine:  # else the launcher has picked this node's device
            indices = indices[cluster.local_index :]
        nprocs = nprocs or (1 if platform in _ONE_RANK_ONLY else len(indices))
        if nprocs > len(indices):
            raise ConfigError(
                f"--nprocs is {nprocs}, but the number of visible {kind.name.upper()}s is {len(indices)}. Set it to "
                f"{len(indices)} or fewer, check {kind.visibility_variable}, or use --device cpu."
            )
    nprocs = nprocs or 1
    local_ranks = nprocs * cluster.on_this_machine
    threads = requested_threads() or (max(1, usable_cores() // local_ranks) if kind.is_host else 1)
    nodes = cluster.fewest
    return Placement(
        kind.name, nprocs * nodes, local_ranks, threads, tuple(indices[:nprocs]), nodes, cluster.on_this_machine
    )


def place_as_before(
    device: str,
    nprocs: int | None,
    cluster: Cluster,
    before: Resources | None,
    visible: Mapping[str, int] | None = None,
    platform: str = sys.platform,
) -> Placement:
    """What the command leaves open is as the run had it `before`, as far as this machine can give that."""
    visible = count_devices() if visible is None else visible
    if before is None or (before.device == "auto" and cluster.nodes > 1):
        return place(device, nprocs, cluster, visible, platform)
    if device == "auto" and (before.device == "cpu" or visible.get(before.device)):
        device = before.device
    placement = place(device, nprocs, cluster, visible, platform)
    is_same_device = before.device in ("auto", placement.device)
    has_the_cores = usable_cores() >= before.cores
    if cluster.may_change:  # a node gives what it has
        return placement
    earlier_share = before.ranks // cluster.nodes
    if len(before.by_node) == cluster.nodes and cluster.node_rank is not None:
        earlier_share = before.by_node[cluster.node_rank]
    if nprocs is None and is_same_device and not cluster.one_rank_each:
        most = len(placement.indices) or (before.ranks if has_the_cores else usable_cores())
        if platform not in _ONE_RANK_ONLY:
            nprocs = max(1, min(most, earlier_share))
        placement = place(device, nprocs, cluster, visible, platform)
    if len(before.by_node) == cluster.nodes and placement.own_ranks == earlier_share:
        placement = replace(placement, ranks=before.ranks)
    is_alike = is_same_device and placement.ranks == before.ranks
    if is_alike and before.threads and has_the_cores and not requested_threads():
        placement = replace(placement, threads=before.threads)
    return placement


def describe_change(before: Resources, placement: Placement) -> str | None:
    earlier = Placement(before.device, before.ranks, 1, before.threads)
    if before.device == "auto" or str(earlier) == str(placement):
        return None
    if before.shards and before.device == placement.device:
        return None
    return (
        f"This run trained on {earlier}, and goes on with {placement}. Its samples and learning rates stay the same, "
        "but its weights will differ from an unbroken run's."
    )


def _choose(device: str, visible: Mapping[str, int]) -> Accelerator:
    names = [*(name for name, count in visible.items() if count), "cpu"]
    if device == "auto" or device in names:
        return accelerator(names[0] if device == "auto" else device)
    if device in ("gpu", "xpu"):
        kind = accelerator(device)
        raise ConfigError(
            f"--device is {device}, but Paddle sees no {device.upper()}. `psenet doctor` shows what is installed. "
            f"Check {kind.visibility_variable}, use --device cpu, or install {kind.software}"
        )
    raise ConfigError(
        f"--device is {device!r}, and Paddle has no such device here. Set it to one of auto, {', '.join(names)}, "
        "or install that device's Paddle plug-in."
    )
