"""A task as each node plans it, and as its ranks get it."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from psenet.configs.schema.training import LoaderConfig, TrainConfig
from psenet.datasets.loading.order import SampleOrder
from psenet.datasets.loading.plan import LoaderPlan, Machine, plan_loading
from psenet.datasets.loading.seeding import same_everywhere
from psenet.errors import ConfigError, DataError
from psenet.launcher.engine.schedule import Schedule
from psenet.launcher.engine.task import Plan, Task, asking
from psenet.launcher.runs.checkpoint import flat_config
from psenet.launcher.runtime.placement import Placement
from psenet.system.logs import counted
from psenet.system.outages import patiently
from psenet.system.user_code import check_main_guard

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Job:
    """It holds no open handle, so it can cross to any process."""

    make_task: Callable[[], Task]
    plan: Plan
    options: TrainConfig
    #: For a stream, only its batch size counts.
    order: SampleOrder
    shards: int | None
    loading: LoaderPlan
    #: Whether the config names something in the user's script.
    names_main: bool
    #: A file of weights that a new run starts from, if it is there. Only node 0 has one.
    initial_weights: Path | None = None
    #: As in an `Attempt`.
    spread: int = 0

    @property
    def metric(self) -> str:
        """The one that chooses the best weights."""
        return self.options.best or self.plan.best

    @property
    def val_fingerprint(self) -> str | None:
        """Best weights compare only with others of the same."""
        fingerprint = self.plan.val_fingerprint if self.options.evaluates else None
        return f"{fingerprint} {self.metric}" if fingerprint and self.metric != self.plan.best else fingerprint

    def passes(self, ranks: int) -> int:
        """Into how many forward passes each shard, or else each rank's share of a batch, is cut.

        It is the same on every rank, or the collectives of a synchronised BatchNorm would not pair up.
        """
        wanted = self.options.accumulate * max(1, -(-self.spread // ranks))
        return min(self.order.batch_size // (self.shards or ranks), wanted)

    def check_ranks(self, ranks: int) -> None:
        check_batch(self.order.batch_size, ranks)
        _check_shard_count(self.shards, ranks)

    def new_task(self) -> Task:
        with same_everywhere():
            return patiently(self.make_task)

    def new_schedule(self) -> Schedule:
        return Schedule(self.options, self.plan, self.val_fingerprint)


def check_batch(batch_size: int, ranks: int) -> None:
    if batch_size < ranks:
        raise ConfigError(
            f"data.batch_size is {batch_size}, which leaves some of the {ranks} ranks without a sample. It is "
            f"the batch of all ranks together: set it to {ranks} or more, or lower --nprocs."
        )


def plan_job(
    make_task: Callable[[], Task],
    config: dict[str, Any],
    data: LoaderConfig,
    options: TrainConfig,
    placement: Placement,
) -> tuple[Task, Job]:
    """Check a task's data and settings against this node. The task is the parent's own instance."""
    _check_devices(options, placement)
    fewest_ranks = placement.own_ranks + placement.nodes - 1
    check_batch(data.batch_size, fewest_ranks)
    _check_shard_count(data.shards, fewest_ranks)
    if data.shards:
        _check_shards(data.shards, data.batch_size, options)
    in_main = {name: key for key, name in _names(config) if name.startswith("__main__:")}
    for name, key in in_main.items():
        check_main_guard(name, key)
    with asking("Building the task and its data sets"):
        task = make_task()
        plan = task.prepare()
    order = SampleOrder(plan.length or 0, data.batch_size, options.seed, plan.weights)
    if plan.length is None:
        _check_stream(options)
    elif shortfall := order.shortfall(plan.noun):
        raise DataError(shortfall)
    if options.patience and not (plan.val_fingerprint and options.evaluates):
        raise ConfigError(
            f"train_cfg.patience is {options.patience}, but this run never validates. Give it validation data and "
            "a train_cfg.eval_every of 1 or more, or set train_cfg.patience=None."
        )
    loading = plan_loading(
        data.num_workers,
        Machine.here(),
        ranks=placement.local_ranks,
        on_gpu=not placement.accelerator.is_host,
        batch_bytes=-(-data.batch_size // placement.ranks) * plan.sample_bytes,
    )
    _log.info(_describe_shards(data.shards, placement) if data.shards else f"Using {placement.own_share()}.")
    if plan.length is not None:
        _log.info(str(loading))
    return task, Job(
        make_task=make_task,
        plan=plan,
        options=options,
        order=order,
        shards=data.shards,
        loading=loading,
        names_main=bool(in_main),
    )


def _names(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each text in the config that ranks may look up, with its key. Callbacks run in the parent."""

    def texts(value: Any) -> Iterator[str]:
        if isinstance(value, str):
            yield value
        elif isinstance(value, list | dict):
            yield from (text for item in (value.values() if isinstance(value, dict) else value) for text in texts(item))

    return ((key, text) for key, value in flat_config(config) if key != "train_cfg.callbacks" for text in texts(value))


def _check_shard_count(shards: int | None, ranks: int) -> None:
    if shards and ranks > shards:
        raise ConfigError(
            f"data.shards is {shards}, which leaves some of the {ranks} ranks without a shard. Lower --nprocs or "
            f"--nnodes, or set data.shards to {ranks} or more, which gives other bits than {shards} does."
        )


def _check_shards(shards: int, batch_size: int, options: TrainConfig) -> None:
    if shards > batch_size:
        raise ConfigError(
            f"data.shards is {shards}, and data.batch_size is {batch_size}, which leaves some shards without a "
            f"sample. Set data.shards to {batch_size} or less, or raise data.batch_size."
        )
    if options.sync_bn and not options.freeze_bn:
        raise ConfigError(
            f"data.shards is {shards}, and train_cfg.sync_bn is True. A rank computes its shards one after another, "
            "so they cannot share BatchNorm's statistics. Set train_cfg.sync_bn=False, or data.shards=None."
        )


def _describe_shards(shards: int, placement: Placement) -> str:
    text = f"Using {replace(placement, threads=1).own_share()}, for {counted(shards, 'shard')}."
    if placement.accelerator.is_host and placement.threads > 1:
        text += " More threads would change the bits: to use more cores, use more ranks."
    return text


def _check_stream(options: TrainConfig) -> None:
    if options.schedule in ("polylr", "cosine") and not (options.max_steps or options.budget):
        raise ConfigError(
            f"train_cfg.schedule is {options.schedule}, which must know how long the run is, and the training data "
            "is a stream. Set train_cfg.max_steps or train_cfg.budget, or train_cfg.schedule=constant."
        )


def _check_devices(options: TrainConfig, placement: Placement) -> None:
    accelerator = placement.accelerator
    if options.precision and accelerator.is_host and not options.fast_cpu:
        raise ConfigError(
            f"train_cfg.amp is {options.amp!r}, and train_cfg.fast_cpu is False. Without the fast kernels a CPU has "
            "only float32. Set -o train_cfg.amp=False, or for bfloat16 -o train_cfg.fast_cpu=True."
        )
    if options.precision and options.precision not in accelerator.precisions():
        raise ConfigError(
            f"train_cfg.amp is {options.amp!r}, which works only on GPUs and other devices that have that type, and "
            f"this {accelerator.name.upper()} does not. "
            f"Set -o train_cfg.amp={accelerator.fastest_precision() or False}."
        )
    if options.precision and accelerator.emulates(options.precision):
        _log.warning(
            f"Warning: this run computes in {options.precision}, which this {accelerator.name.upper()} only emulates, "
            "slowly. To use float32, set -o train_cfg.amp=False."
        )
