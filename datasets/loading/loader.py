"""A `paddle.io.DataLoader` that sends workers a recipe for the data set, and never hangs on a fault."""

import collections
import contextlib
import functools
import gc
import multiprocessing.connection
import multiprocessing.util
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import cv2
import paddle

from psenet.datasets.loading import parcel
from psenet.datasets.loading.handles import close_inherited
from psenet.datasets.loading.parcel import Fault
from psenet.datasets.loading.plan import PREFETCH, LoaderPlan
from psenet.errors import LoaderError
from psenet.system import processes, shared_memory

#: The indices of a batch, or its samples as threads are loading them, or a failure of the sampler.
_Task = Sequence[Any] | Fault


class _Batches(paddle.io.Dataset):
    """Paddle's view of the data: an item is a whole batch. Each process builds the data set on first use."""

    def __init__(self, factory: Callable[[], Any], collate: Callable[[list[Any]], Any]) -> None:
        self._factory, self._collate = factory, collate
        self.forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Batches, (self._factory, self._collate)

    def forget(self) -> None:
        self._dataset: Any = None
        self._building = threading.Lock()

    def sample(self, index: Any) -> Any:
        try:
            with self._building:
                if self._dataset is None:
                    self._dataset = self._factory()
        except BaseException as error:
            return Fault.crash(error, "Building the data set")  # it was checked before, so this may pass
        try:
            return self._dataset[index]
        except BaseException as error:
            name = self._dataset.name(index) if hasattr(self._dataset, "name") else f"record {index}"
            return Fault.of(error, f"Loading {name}")

    def __getitem__(self, task: _Task) -> list[Any]:
        if isinstance(task, Fault):
            return parcel.pack(task)
        try:
            samples = [item.result() if isinstance(item, Future) else self.sample(item) for item in task]
            failure = next((sample for sample in samples if isinstance(sample, Fault)), None)
            return parcel.pack(failure or self._collate(samples))
        except BaseException as error:
            return parcel.pack(Fault.of(error, "Joining samples into a batch"))


class SafeLoader(paddle.io.DataLoader):
    """Loads `batches` of indices from the data set that `factory` builds, which threads must be able to share.

    `on_worker_death` is called from another thread, at once. The loop gets the same error at its next batch.
    """

    dataset: Any
    batch_sampler: Any

    def __init__(
        self,
        factory: Callable[[], Any],
        batches: Iterable[Sequence[Any]],
        collate: Callable[[list[Any]], Any],
        plan: LoaderPlan,
        on_worker_death: Callable[[LoaderError], None] | None = None,
    ) -> None:
        self.plan = plan
        self._batches, self._on_worker_death = batches, on_worker_death
        self._loading = _Batches(factory, collate)
        super().__init__(
            self._loading,
            batch_sampler=batches,
            collate_fn=_only,
            num_workers=plan.workers if plan.mode == "processes" else 0,
            use_shared_memory=plan.shared_memory,
            prefetch_factor=PREFETCH,
        )
        self.pin_memory = False  # Paddle then prefetches onto the GPU, and not just into pinned host memory
        # It outlives an epoch, so that its threads keep their instances of the data set.
        self._pool = ThreadPoolExecutor(plan.workers, "loader") if plan.mode == "threads" else None

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        batches = self._from_processes() if self.plan.mode == "processes" else self._from_this_process()
        next(batches)  # loading starts now, and ends whenever the iterator is dropped
        return batches

    __call__ = __iter__

    def _start(self) -> Any:
        """Paddle reads these two attributes only here. At other times they are what a program expects."""
        shown: tuple[Any, Any] = self.dataset, self.batch_sampler
        self.dataset, self.batch_sampler = self._loading, ([task] for task in self._tasks())
        try:
            return super().__iter__()
        finally:
            self.dataset, self.batch_sampler = shown

    def _tasks(self) -> Iterator[_Task]:
        ahead: collections.deque[_Task] = collections.deque()
        try:
            for indices in self._batches:
                if self._pool is None:
                    yield list(indices)
                    continue
                ahead.append([self._pool.submit(self._loading.sample, index) for index in indices])
                if (len(ahead) - 1) * len(indices) >= self.plan.workers:  # enough to keep all threads busy
                    yield ahead.popleft()
        except Exception as error:
            ahead.append(Fault.of(error, "The batch sampler"))
        yield from ahead

    def _from_this_process(self) -> Iterator[Any]:
        iterator = self._start()
        try:
            yield None
            yield from map(parcel.unpack, iterator)
        finally:
            _stop_reading(iterator)

    def _from_processes(self) -> Iterator[Any]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        self.worker_init_fn = functools.partial(_prepare_worker, in_main_thread)
        with processes.stop_signals_held(), _safe_to_fork():
            workers = _Workers(self._start(), self._on_worker_death)
        try:
            yield None
            yield from map(parcel.unpack, workers.iterator)
            workers.raise_if_one_died()
        except SystemError as error:  # Paddle's "Blocking queue is killed"
            workers.raise_if_one_died()
            raise LoaderError(f"Paddle could not fetch a batch from a loader worker: {error}") from error
        finally:
            workers.end()


class _Workers:
    """Watches the processes behind one of Paddle's iterators, and ends them for certain."""

    def __init__(self, iterator: Any, on_death: Callable[[LoaderError], None] | None) -> None:
        self.iterator = iterator
        self._processes = list(iterator._workers)
        self._on_death = on_death
        self._ending = False
        self._death: LoaderError | None = None
        # Else Paddle raises from a SIGCHLD handler, in whatever line of the program happens to be running.
        paddle.base.core._erase_process_pids(id(iterator))
        # They ignore the SIGTERM that multiprocessing sends at exit before it waits for them.
        self.end = multiprocessing.util.Finalize(None, self._end, exitpriority=100)
        self._watcher = threading.Thread(target=self._watch, name="worker-watch", daemon=True)
        self._watcher.start()

    def raise_if_one_died(self) -> None:
        if multiprocessing.connection.wait([process.sentinel for process in self._processes], 0):
            self._watcher.join()
        if self._death:
            raise self._death from None

    def _watch(self) -> None:
        ended = multiprocessing.connection.wait([process.sentinel for process in self._processes])
        if self._ending or self.iterator._workers_done_event.is_set():
            return
        number, process = next(pair for pair in enumerate(self._processes) if pair[1].sentinel in ended)
        process.join()
        self._death = LoaderError(
            f"Loader worker {number} (process {process.pid}) {processes.describe_exit(process.exitcode)}."
        )
        if self._on_death:
            self._on_death(self._death)
        self.iterator._exit_thread_unexpectedly()

    def _end(self) -> None:
        self._ending = True
        _stop_reading(self.iterator)
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        for queue in (*self.iterator._indices_queues, self.iterator._data_queue):
            queue.cancel_join_thread()
        # With no writer left, Paddle's reader thread wakes even from the middle of a message.
        self.iterator._data_queue._writer.close()
        self.iterator._thread.join(5)
        shared_memory.sweep()


@contextlib.contextmanager
def _safe_to_fork() -> Iterator[None]:
    """A forked worker has none of our threads, and waits for them for ever if it shuts down their owner.

    That is what collecting an earlier iterator's garbage would do, or turning off OpenCV's pool.
    """
    threads, frozen_by_others = cv2.getNumThreads(), gc.get_freeze_count()
    cv2.setNumThreads(0)
    gc.freeze()
    try:
        yield
    finally:
        if not frozen_by_others:
            gc.unfreeze()
        cv2.setNumThreads(threads)


def _stop_reading(iterator: Any) -> None:
    """Paddle's own shutdown sleeps for seconds, and drains a queue that a dead worker may have left torn."""
    iterator._shutdown = True
    iterator._exit_thread_expectedly()


def _prepare_worker(started_by_main_thread: bool, _number: int) -> None:
    for number in processes.STOP_SIGNALS:  # the rank decides when to stop, and needs batches until then
        signal.signal(number, signal.SIG_IGN)
    processes.end_with_parent()
    if started_by_main_thread:
        processes.signal_on_parent_death("SIGKILL")
    processes.dump_stacks_on_request()
    shared_memory.claim()
    cv2.setNumThreads(0)
    # A forked worker would share file offsets and LMDB readers with its parent.
    paddle.io.get_worker_info().dataset.forget()
    close_inherited()


def _only(items: list[Any]) -> Any:
    return items[0]
