"""A task's data in the form that `Run` takes, and its batches in the parts that `shards` and `accumulate` ask for."""

import copy
import errno
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from psenet.datasets.loading.order import Draw, rank_share
from psenet.datasets.loading.seeding import mixed, same_everywhere, seed_all, seed_host, seed_if_drawing
from psenet.datasets.loading.transport import pack, unpack_here
from psenet.errors import DataChangedError, DataError, PSENetError
from psenet.launcher.engine.feeds import Splitter, WholeBatches
from psenet.launcher.engine.job import Job
from psenet.launcher.engine.run import Run
from psenet.launcher.engine.schedule import Schedule
from psenet.launcher.engine.task import Task
from psenet.launcher.runs.position import Position
from psenet.system.outages import outage_error
from psenet.system.user_code import describe_exception

_COLLATING_STREAM, _VALIDATION_STREAM = 9, 10


class Part(NamedTuple):
    """What one forward pass takes of a batch."""

    batch: Any
    #: One for each item.
    names: list[str]
    #: Only with `data.shards`: whose it is, and which part of the batch of all ranks.
    shard: int = 0
    share: float = 0


class _Cut(NamedTuple):
    """A `Part`, as places in the batch of all ranks."""

    places: range
    shard: int
    share: float


class TaskData:
    def __init__(self, job: Job, task: Task, run: Run, schedule: Schedule) -> None:
        self._job = job
        self._run = run
        self._passes = job.passes(run.ranks)
        self._sampler: _Sampler | None = None
        self._train: Any = partial(_Items, job.make_task, "train", job.plan.length, job.options.seed)
        self._collate: Any
        cut_shards = partial(_cut_shards, job.shards or 1, self._passes, run.rank, run.ranks)
        if job.plan.length is None:
            self._train = partial(task.build_dataset, "train")
            whole = partial(_collate_stream, task, self._passes, True)
            self._collate = _StreamShards(task, cut_shards) if job.shards else whole
        elif job.shards:
            shards = cut_shards(job.order.batch_size)
            self._sampler = _Sampler(job, run, schedule, [cut.places for cut in shards])
            self._collate = partial(_collate_shards, job.options.seed, shards)
        else:
            cuts = [_cut(job, run, number, self._passes) for number in range(self._passes)]
            self._sampler = _Sampler(job, run, schedule, cuts)
            self._collate = partial(_collate, [len(cut) for cut in cuts])
        self._val: Any = partial(_Items, job.make_task, "val", job.plan.val_length, job.options.seed)
        self._val_collate: Any = partial(_collate, None)
        if job.plan.val_is_stream:
            self._val = partial(task.build_dataset, "val")
            self._val_collate = partial(_collate_stream, task, 1, False)
        if job.shards:
            self._val_collate = WholeBatches(self._val_collate, job.order.batch_size // job.shards // self._passes)

    def batches(self) -> Iterator[list[Part]]:
        batches = self._run.batches(
            self._train,
            self._job.order.batch_size,
            batch_sampler=self._sampler,
            collate_fn=self._collate,
            num_workers=self._job.loading,
        )
        return ([Part(*fields) for fields in parts] for parts in batches)

    def validation_batches(self) -> Generator[tuple[Any, list[str]], None, None]:
        size = self._job.order.batch_size // self._passes
        for number, (pair,) in enumerate(self._run.validation_batches(self._val, size, collate_fn=self._val_collate)):
            if self._job.shards:
                place = number * self._run.ranks + self._run.rank
                seed_all(mixed(self._job.options.seed, place, stream=_VALIDATION_STREAM))
            yield pair


def first_batch(job: Job) -> list[Part]:
    """That of one rank, loaded in this process and with no run."""
    size = job.order.batch_size
    passes = job.passes(1) * (job.shards or 1)
    if job.plan.length is None:
        task = job.new_task()
        pairs = _collate_stream(task, passes, True, list(itertools.islice(task.build_dataset("train"), size)))
    else:
        items = _Items(job.make_task, "train", job.plan.length, job.options.seed)
        (draws,) = job.order.batches(range(1))
        sizes = [len(rank_share(size, number, passes)) for number in range(passes)]
        pairs = _collate(sizes, [items[draw] for draw in draws])
    return [Part(*pair) for pair in unpack_here(pack(pairs))]


class _Sampler:
    """This rank's draws of each batch of an epoch, in the order of its passes."""

    def __init__(self, job: Job, run: Run, schedule: Schedule, cuts: list[range]) -> None:
        #: As Paddle's DistributedBatchSampler does, it says that its batches are a rank's share already.
        self.nranks = run.ranks
        self.cuts = cuts
        self.share = sum(map(len, self.cuts)) / job.order.batch_size
        self._order = job.order
        self._run = run
        self._schedule = schedule

    def set_epoch(self, epoch: int) -> None:
        self._start = self._run.position._replace(epoch=epoch)
        self._order = replace(self._order, is_always_listed=self._schedule.progress.lists_epochs)

    def __len__(self) -> int:
        return self._order.steps_per_epoch

    def __getitem__(self, number: int) -> list[Draw]:
        start = self._start
        at = Position(start.step + number - start.iter, start.epoch, number, len(self))
        (draws,) = self._order.batches(range(at.batch, at.batch + 1))
        is_final = self._schedule.is_final(at)
        return [draws[index]._replace(is_final=is_final) for cut in self.cuts for index in cut]


def _cut(job: Job, run: Run, number: int, passes: int) -> range:
    """This rank's part of a global batch in one pass. With `sync_bn`, a pass is the same for any number of ranks."""
    splits = [(run.rank, run.ranks), (number, passes)]
    part = range(job.order.batch_size)
    for index, count in reversed(splits) if job.options.sync_bn else splits:
        share = rank_share(len(part), index, count)
        part = part[share.start : share.stop]
    return part


def _cut_shards(shards: int, passes: int, rank: int, ranks: int, batch_size: int) -> list[_Cut]:
    """This rank's. A shard that a stream's last batch leaves out gets its first item, which counts for nothing."""
    cuts = []
    for shard in rank_share(shards, rank, ranks):
        places = rank_share(batch_size, shard, shards)
        if not places:
            cuts.append(_Cut(range(1), shard, 0))
        for share in filter(None, (rank_share(len(places), number, passes) for number in range(passes))):
            cuts.append(_Cut(places[share.start : share.stop], shard, len(share) / batch_size))
    return cuts


class _Item(NamedTuple):
    task: Task
    name: str
    value: Any
    #: Of a training item: its epoch, and its slot in that.
    place: tuple[int, ...] = ()


class _Items:
    """One of a task's data sets, with a task of its own, since either may hold open files.

    A training item is asked for by its `Draw`, and any other by its index.
    """

    def __init__(self, make_task: Callable[[], Task], split: str, length: int | None, seed: int) -> None:
        self._task = make_task()
        self._seed = seed
        with same_everywhere():  # anew, so that both splits get the same numbers
            self._dataset = self._task.build_dataset(split)
        if length and not len(self._dataset):  # it has listed a mount that is away
            raise outage_error(FileNotFoundError(errno.ENOENT, f'build_dataset("{split}") finds no items'))
        if length is not None and len(self._dataset) != length:
            raise DataChangedError(
                f'{type(self._task).__name__}.build_dataset("{split}") has changed: the run began with {length:,} '
                f"items, and there are now {len(self._dataset):,}. "
                "Put the earlier data back, or resume with --reload-data."
            )

    def __len__(self) -> int:
        return len(self._dataset)

    def item_name(self, key: Draw | int) -> str:
        index = key.record if isinstance(key, Draw) else key
        return self._dataset.item_name(index) if hasattr(self._dataset, "item_name") else f"item {index}"

    def __getitem__(self, key: Draw | int) -> _Item:
        if isinstance(key, Draw):
            value = self._task.sample(self._dataset, key, key.generator(self._seed))
            return _Item(self._task, self.item_name(key), value, (key.epoch, key.slot))
        return _Item(self._task, self.item_name(key), self._dataset[key])


class _StreamShards(Splitter):
    def __init__(self, task: Task, cut: Callable[[int], list[_Cut]]) -> None:
        self._task = task
        self._cut = cut

    def __call__(self, items: list[Any]) -> list[tuple[Any, ...]]:
        seed = np.random.randint(2**31)
        cuts = self._cut(len(items))
        # Before any transform, which may work in place.
        chosen = [items[cut.places.start : cut.places.stop] if cut.share else copy.deepcopy(items[:1]) for cut in cuts]
        parts = []
        for cut, values in zip(cuts, chosen, strict=True):
            seed_host(mixed(seed, cut.shard, cut.places.start))
            (pair,) = _collate_stream(self._task, 1, True, values)
            parts.append((*pair, cut.shard, cut.share))
        return parts

    def count_own(self, batch_size: int) -> int:
        return sum(len(cut.places) for cut in self._cut(batch_size) if cut.share)


def _collate_shards(seed: int, cuts: list[_Cut], items: list[_Item]) -> list[tuple[Any, ...]]:
    """A task's `collate` may draw numbers, as mixup does."""
    parts = []
    for cut in cuts:
        seed_if_drawing(seed, *items[0].place, stream=_COLLATING_STREAM)
        (pair,) = _collate(None, items[: len(cut.places)])
        parts.append((*pair, cut.shard, cut.share))
        items = items[len(cut.places) :]
    return parts


def _collate_stream(task: Task, passes: int, transforms: bool, values: list[Any]) -> list[tuple[Any, list[str]]]:
    """The run has seeded the global generators for this batch."""
    if transforms:
        rng = np.random.default_rng(np.random.randint(2**31))
        values = [task.transform(value, rng) for value in values]
    sizes = [len(rank_share(len(values), number, passes)) for number in range(passes)]
    items = [_Item(task, f"item {number} of the batch", value) for number, value in enumerate(values)]
    return _collate([size for size in sizes if size], items)


def _collate(sizes: list[int] | None, items: list[_Item]) -> list[tuple[Any, list[str]]]:
    """A batch for each pass, with the names of its items."""
    pairs = []
    for size in sizes or [len(items)]:
        pairs.append((_joined(items[:size]), [item.name for item in items[:size]]))
        items = items[size:]
    return pairs


def _joined(items: list[_Item]) -> Any:
    task = items[0].task
    try:
        return task.collate([item.value for item in items])
    except (PSENetError, MemoryError):
        raise
    except Exception as error:
        first = _outline(items[0].value)
        odd = next((item for item in items if _outline(item.value) != first), None)
        found = f"{items[0].name} is {first}" + (f", but {odd.name} is {_outline(odd.value)}" if odd else "")
        raise DataError(
            f"{type(task).__name__}: its items cannot be collated into a batch: {found} ({describe_exception(error)}). "
            "Return numbers, strings and arrays, of the same shapes in every item, or define `collate` in the task."
        ) from None


def _outline(value: Any) -> str:
    """The types and shapes in an item."""
    if hasattr(value, "shape"):
        return f"an array of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_outline(part)}" for key, part in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_outline, value))})" if len(value) < 8 else f"a list of {len(value)}"
    return "None" if value is None else type(value).__name__
