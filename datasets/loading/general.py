"""`make_loader`: the safe loader for any Paddle program."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

import lmdb
import paddle
from paddle.io.dataloader.collate import default_collate_fn

from psenet.datasets.loading.handles import InstancePerThread, find_obstacle
from psenet.datasets.loading.loader import SafeLoader
from psenet.datasets.loading.order import SampleOrder
from psenet.datasets.loading.plan import LoaderPlan, Machine, plan_loading
from psenet.errors import ConfigError, LoaderError

_ASSUMED_BATCH_BYTES = 128 * 2**20


def make_loader(
    factory: Callable[[], Any] | Any,
    *,
    batch_size: int = 1,
    shuffle: bool = False,
    drop_last: bool = False,
    seed: int = 0,
    batch_sampler: Iterable[Sequence[Any]] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    num_workers: int | Literal["auto"] = "auto",
) -> paddle.io.DataLoader:
    """A `paddle.io.DataLoader` that loads in parallel on every platform, whatever the data set holds open.

    `factory` takes no arguments and returns a data set with `__len__` and `__getitem__`: a class, say, or a
    `functools.partial` of one. Each worker calls it for itself. A ready-made data set is accepted too, but
    one that holds a handle is read by one thread, with a warning that names the handle.

    With `shuffle`, each pass has a new order that follows from `seed`. A `batch_sampler`, such as
    `paddle.io.DistributedBatchSampler`, replaces `batch_size`, `shuffle` and `drop_last`.
    An exception in the data set is raised in the loop as `psenet.errors.LoaderError`.
    """
    if num_workers != "auto" and not (isinstance(num_workers, int) and num_workers >= 0):
        raise ConfigError(f"make_loader: num_workers is {num_workers!r}. Set it to 'auto', or to 0 or more.")
    if not (isinstance(batch_size, int) and batch_size >= 1):
        raise ConfigError(f"make_loader: batch_size is {batch_size!r}. Set it to 1 or more.")
    ready_made = hasattr(type(factory), "__getitem__") and not isinstance(factory, type)
    if not ready_made and not callable(factory):
        raise ConfigError(f"make_loader: factory is {factory!r}. Give a function or class that builds a data set.")
    collate = collate_fn or default_collate_fn
    ranks = int(os.environ.get("PADDLE_LOCAL_SIZE") or os.environ.get("PADDLE_TRAINERS_NUM") or 1)
    on_gpu = paddle.get_device().startswith("gpu")
    plan = plan_loading(num_workers, Machine.here(), ranks=ranks, on_gpu=on_gpu, batch_bytes=_ASSUMED_BATCH_BYTES)
    plan = _fall_back(plan, factory, type(factory).__name__ if ready_made else "factory")
    if plan.mode == "processes":
        plan = _fall_back(plan, collate, "collate_fn")
    build = functools.partial(_same, factory) if ready_made else factory
    dataset = InstancePerThread(build)
    if batch_sampler is None:
        batch_sampler = _Passes(_length(dataset), batch_size, shuffle, drop_last, seed)
    loader = SafeLoader(functools.partial(InstancePerThread, build), batch_sampler, collate, plan)
    loader.dataset = factory if ready_made else dataset
    return loader


def _length(dataset: InstancePerThread) -> int:
    try:
        return len(dataset)
    except lmdb.Error as error:
        if "already open" not in str(error):
            raise
        raise LoaderError(
            f"make_loader: {error} lmdb allows one open in a process, and psenet can share only those that it "
            "sees. Build the other data set through make_loader too, or delete it first."
        ) from error


def _fall_back(plan: LoaderPlan, value: Any, name: str) -> LoaderPlan:
    obstacle = find_obstacle(value, name) if plan.mode != "serial" else None
    if obstacle is None or (obstacle.is_code and plan.mode == "threads"):
        return plan
    reason = f"{obstacle.path} ({type(obstacle.value).__name__}) cannot cross a process boundary"
    if obstacle.is_code:
        plan, remedy = LoaderPlan("threads", plan.workers, reason), "Define it at the top of a module"
    else:
        plan, remedy = (
            LoaderPlan("serial", 0, reason),
            "Pass a factory that opens it, such as the class itself,",
        )
    warnings.warn(f"{plan} {remedy} to load with workers.", stacklevel=3)
    return plan


def _same(dataset: Any) -> Any:
    return dataset


@dataclasses.dataclass
class _Passes:
    """Batches of indices, in a new order at each pass when shuffled."""

    length: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    seed: int
    passes: int = 0

    def __len__(self) -> int:
        return (self.length + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size

    def __iter__(self) -> Iterator[list[int]]:
        order = list(range(self.length))
        if self.shuffle:
            order = SampleOrder(self.length, self.batch_size, self.seed).epoch(self.passes).tolist()
        self.passes += 1
        for batch in range(len(self)):
            yield order[batch * self.batch_size : (batch + 1) * self.batch_size]
