"""What differs between kinds of device, and how many ranks and threads a run gets on them."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from psenet.errors import ConfigError, InputError
from psenet.launcher.runtime.cluster import ONE_MACHINE, Cluster
from psenet.launcher.runtime.environment import (
    GPU_WHEEL,
    import_paddle,
    keep_freed_memory,
    paddle_version,
    requested_threads,
    warnings_passed_on,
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


class Accelerator:
    """A kind of device. As it stands it serves those that a Paddle plug-in adds, such as `npu`."""

    #: Paddle's name for the library that carries collectives.
    backend = "xccl"
    #: Whether it computes on the host's own cores and memory, and so never works ahead of Python.
    is_host = False
    #: What Paddle needs to compute on it.
    software = "the Paddle build or plug-in that fits the device and its driver"

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def selection_variable(self) -> str:
        """Lists the devices that this process may use. Paddle reads a rank's own device from it."""
        return f"FLAGS_selected_{self.name}s"

    @property
    def visibility_variable(self) -> str:
        """The one by which users hide devices."""
        return self.selection_variable

    def count(self) -> int:
        import paddle

        return int(paddle.base.core.get_custom_device_count(self.name))

    def selected(self, count: int) -> list[int]:
        """The numbers of the devices to use, of `count` that are visible."""
        listed = os.environ.get(self.selection_variable, "").split(",")
        return [int(number) for number in listed if number.strip().isdecimal()] or list(range(count))

    def describe(self, index: int) -> str:
        return f"{self.name}:{index}"

    def precisions(self) -> tuple[str, ...]:
        """The values of `train_cfg.amp` that work here. With others Paddle would warn, and go on in float32."""
        return "float16", "bfloat16"

    def fastest_precision(self) -> str | None:
        """What `amp=auto` takes. None is float32, since Paddle cannot tell what a plug-in's device is good at."""
        return None

    def emulates(self, precision: str) -> bool:
        """Whether that one of `precisions` is slower than float32 here."""
        return False

    def autocast(self, precision: str | None) -> contextlib.AbstractContextManager[Any]:
        """Within it, a forward pass computes in one of `precisions`, or in float32 for None."""
        import paddle

        return paddle.amp.auto_cast(dtype=precision) if precision else contextlib.nullcontext()

    def activate(self, index: int) -> None:
        import paddle

        os.environ[self.selection_variable] = str(index)
        with warnings_passed_on():
            with self._refusing_errors():
                paddle.set_device(f"{self.name}:{index}")
            self.check()

    def check(self) -> None:
        """Refuse the present device if it cannot compute. A card that Paddle has no kernels for may just give zeros."""
        import paddle

        with self._refusing_errors():
            found = (paddle.full([3], 2.0, "float32") * paddle.to_tensor([1, 2, 3], "float32")).sum().item()
        if found != 12:
            raise self._refusal(f"2 * (1 + 2 + 3) gave {found:g}")

    @contextlib.contextmanager
    def _refusing_errors(self) -> Iterator[None]:
        """Paddle 3 raises this for such a card. The driver's own errors, which may pass, are of other types."""
        try:
            yield
        except RuntimeError as error:
            raise self._refusal(str(error).strip()) from error

    def _refusal(self, reason: str) -> InputError:
        return InputError(
            f"Paddle {paddle_version()} cannot compute on this {self.name.upper()}: {reason}\n"
            f"Use --device cpu, or install {self.software}"
        )

    @contextlib.contextmanager
    def raising_memory_errors(self) -> Iterator[None]:
        """A plug-in's failure to allocate reads like any other of its errors, but for a line number in Paddle."""
        import paddle

        try:
            yield
        except OSError as error:
            try:
                if "CustomDevice error" in str(error):
                    paddle.empty([2**46])
            except OSError as refusal:
                if str(refusal) == str(error):
                    raise MemoryError(str(error)).with_traceback(error.__traceback__) from None
            except MemoryError:
                pass
            raise

    def configure_inference(self, config: Any, index: int) -> None:
        """Have a `paddle.inference.Config` use a device."""
        config.enable_custom_device(self.name, index)

    def tune(self, model: Any) -> Any:
        """The fast form of a plain network, with the same parameters."""
        from psenet.models.ops import tune

        return tune(model, self.name)


class Cpu(Accelerator):
    backend, is_host = "gloo", True

    def precisions(self) -> tuple[str, ...]:
        from psenet.models.ops.cpu import onednn

        return ("bfloat16",) if onednn.version() else ()

    def fastest_precision(self) -> str | None:
        return next((precision for precision in self.precisions() if not self.emulates(precision)), None)

    def emulates(self, precision: str) -> bool:
        from psenet.models.ops import has_fast_bfloat16

        return not has_fast_bfloat16()

    def autocast(self, precision: str | None) -> contextlib.AbstractContextManager[Any]:
        from psenet.models.ops import autocast

        return autocast(precision)

    def activate(self, index: int) -> None:
        import paddle

        paddle.set_device("cpu")
        keep_freed_memory()

    def check(self) -> None:
        pass

    def configure_inference(self, config: Any, index: int) -> None:
        pass


class Gpu(Accelerator):
    backend, visibility_variable = "nccl", "CUDA_VISIBLE_DEVICES"
    software = GPU_WHEEL

    def count(self) -> int:
        import paddle

        # A GPU build imports without a GPU, so being compiled with CUDA says nothing.
        return paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0

    def describe(self, index: int) -> str:
        import paddle

        return str(paddle.device.cuda.get_device_name(index))

    def precisions(self) -> tuple[str, ...]:
        import paddle

        capability = paddle.device.cuda.get_device_capability()[0]
        return tuple(name for name, needed in (("float16", 7), ("bfloat16", 8)) if capability >= needed)

    def fastest_precision(self) -> str | None:
        """Where both are as fast, bfloat16 loses no step to an overflow."""
        return next(reversed(self.precisions()), None)

    def configure_inference(self, config: Any, index: int) -> None:
        config.enable_use_gpu(256, index)


class Xpu(Accelerator):
    backend, visibility_variable = "bkcl", "XPU_VISIBLE_DEVICES"
    software = "the paddlepaddle-xpu that fits the device and its driver"

    def count(self) -> int:
        import paddle

        return paddle.base.core.get_xpu_device_count() if paddle.is_compiled_with_xpu() else 0

    def configure_inference(self, config: Any, index: int) -> None:
        config.enable_xpu()
        config.set_xpu_device_id(index)


def accelerator(name: str) -> Accelerator:
    return {"cpu": Cpu, "gpu": Gpu, "xpu": Xpu}.get(name, Accelerator)(name)


def count_devices() -> dict[str, int]:
    """How many Paddle sees of each kind besides the CPU, in the order that `auto` prefers."""
    import_paddle()
    import paddle

    names = ["gpu", "xpu", *(paddle.device.get_all_custom_device_type() or ())]
    return {name: count for name in names if (count := accelerator(name).count())}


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
        import paddle

        self.accelerator.activate(self.indices[local_rank] if self.indices else 0)
        paddle.base.core.set_num_threads(self.threads)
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
