"""`psenet.Run`: what a training loop needs in order to be spread over ranks, saved, stopped and resumed.

The loop is the user's, so a resume cannot jump into it. The script runs from its top, and the run's loops give nothing
until they reach the saved position. There the states are restored once more, which undoes what the code on the way did
to them. So each line takes effect once, however often it ran.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from psenet.datasets.loading.seeding import generators_kept, mixed, seed_all
from psenet.errors import ConfigError, DataChangedError
from psenet.launcher.engine import hosts, scores
from psenet.launcher.engine.checkpointer import Checkpointer
from psenet.launcher.engine.feeds import Batch, Feeds, Pass, Workers
from psenet.launcher.engine.pace import Pace
from psenet.launcher.engine.restoring import Restorer, require_same_data, require_same_weights
from psenet.launcher.engine.states import NamedStates, to_device, to_host
from psenet.launcher.engine.updates import Updates
from psenet.launcher.runs import messages
from psenet.launcher.runs.best import Best
from psenet.launcher.runs.position import Position
from psenet.launcher.runs.snapshot import MODEL
from psenet.launcher.runtime.link import REGROUPING, Phase, Stopped
from psenet.system import packing
from psenet.system.user_code import users_line

#: Keep the seeds of a step, and of the code before and after a loop over batches, apart.
_STEP_STREAM, _BEFORE_STREAM, _AFTER_STREAM = range(1, 4)
_BETWEEN_STEPS = "between two steps"
#: To stop. Where ranks have several, the first counts.
_REASONS = ("signal", "--time-limit", "--stop-after", REGROUPING)


class Run:
    """Saves, restores and spreads a training loop of your own.

    `states` maps any names to layers, optimizers, schedulers, scalers, tensors, or objects with `state_dict` and
    `set_state_dict`. At a resume they are restored here. The state `model` is saved as `checkpoint.pdparams`.
    An optimizer among them averages its gradients over the ranks when it steps. On a CPU, the layers and the
    optimizers take faster kernels until the run is closed.

    `best` names the validation value that chooses `best.pdparams`, with a minus before one that should fall.
    `save_every` is in steps, and 0 leaves the pace to the run. `checkpoint`, `resume` and `overwrite` are the options
    of `psenet run`, which win over them.
    """

    def __init__(
        self,
        states: Mapping[str, Any],
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        resume: str | os.PathLike[str] | bool = False,
        seed: int = 0,
        best: str | None = None,
        save_every: int = 0,
        overwrite: bool = False,
    ) -> None:
        _require_count("seed", seed, 0)
        _require_count("save_every", save_every, 0)
        self._states = NamedStates(states)
        self._host = hosts.attach(self.close)
        self._group = self._host.group
        self._link = self._group.link
        self._seed = seed
        self._metric = best
        self._save_every = save_every
        question = messages.Open(
            Path(checkpoint) if checkpoint else None, resume if isinstance(resume, bool) else Path(resume), overwrite
        )
        with self._host.opening():
            self._restorer = Restorer(self._states, self._group, question)
        self._start = self._restorer.start

        #: This process's number, from 0.
        self.rank: int = self._group.rank
        #: How many processes train, on all nodes.
        self.ranks: int = self._group.size
        #: Where the run is saved, on node 0.
        self.folder: Path = self._start.folder
        #: The step at which all loops end, or None. `batches` sets it if it is given one.
        self.steps: int | None = None
        #: The finished steps, epochs, and batches of this epoch.
        self.position: Position = self._start.position

        self._feeds = Feeds(self._group, self._start)
        self._phases = self._restorer.phases
        self._checkpointer = Checkpointer(
            self._states, self._group, lambda: self._feeds.states() | self._phases.states()
        )
        self._host.wait_until_sent = self._checkpointer.wait_until_sent
        self._updates = Updates(states, self._states, self._group, self._checkpointer.before_update)
        self._tuned = self._host.tuning.apply_to_states(states.values(), self._group)
        self._pace = Pace(self._group, self._start.seconds_left)
        self._began = time.monotonic()
        self._fingerprint = self._restorer.fingerprint
        self._validated_on = ""
        self._epochs: int | None = None
        self._is_in_epochs = False
        self._has_steps_from_batches = False
        #: How many loops over batches have begun, in this epoch or outside any.
        self._loops = 0
        #: The same, with those that a resume skips. It is the same each time that the program gets there.
        self._calls = 0
        #: The batch that the loop's body has, what it has logged, and whether it has left the loop.
        self._batch: Batch | None = None
        self._values: dict[str, float] = {}
        self._has_left_loop = False
        #: That of a finished step, until the next commit.
        self._unreported: Batch | None = None
        self._wants_save = False
        self._stopped: Stopped | None = None
        self._is_closed = False

    @property
    def step(self) -> int:
        """The number of finished steps. Within a loop's body, the present one is not among them."""
        return self.position.step

    @property
    def share(self) -> float:
        """This rank's part of the present batch, by which its gradients count."""
        return self._updates.share

    @property
    def seconds(self) -> float:
        """How long the run has taken, without the pauses before its resumes."""
        return self._start.seconds + time.monotonic() - self._began

    def epochs(self, count: int | None = None) -> Iterator[int]:
        """Epoch numbers from 0 to `count`, or without end. A resume, or a second loop, goes on where the run stands."""
        self._finish_broken_step()
        self._leave_broken_epochs()
        if count is not None:
            _require_count("the number of epochs", count, 0)
            if self._epochs is not None and count <= min(self._epochs, self._loops):
                raise ConfigError(
                    f"{users_line()}run.epochs({count}) follows run.epochs({self._epochs}), and would give nothing. "
                    f"Epochs count from the start of the run: for {count} more, write {self._epochs + count}."
                )
        self._epochs = count
        if (following := self._phases.begin(count, users_line())) is not None:
            self._loops = following
            return
        self._has_steps_from_batches = False
        self._stopped = None
        self._is_in_epochs = True
        try:
            with self._host.looping():
                yield from self._each_epoch(count)
            self._phases.finish()
        finally:
            self._is_in_epochs = False
            self._calls = 0
            self._loops = self.position.epoch if count is None else min(count, self.position.epoch)

    def batches(
        self,
        data: Any,
        batch_size: int | None = None,
        *,
        shuffle: bool = True,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        batch_sampler: Any = None,
        num_workers: Workers = "auto",
        steps: int | None = None,
    ) -> Iterator[Any]:
        """This rank's share of each batch, from the step where the run stands. Each batch is one step.

        `data` is a data set, a class or function that builds one, or a stream: an iterable that gives the same items
        each time. `batch_size` is that of all ranks together. A `batch_sampler` gives whole batches of indices in
        place of `batch_size` and `shuffle`. `steps` ends the run's loops at that step. Outside `epochs`, the data is
        read as often as it takes to get there.
        """
        self._finish_broken_step()
        if not self._is_in_epochs:
            self._leave_broken_epochs()
        self._calls += 1
        if batch_sampler is None:
            _require_count("batch_size", batch_size, self.ranks, ", since it is the batch of all ranks together")
        if steps is not None:
            _require_count("steps", steps, 0)
            self.steps = steps
            self._has_steps_from_batches = True
        if self._was_passed(steps):
            self._seed_between_loops(_AFTER_STREAM)
            return
        feed = self._feeds.training(data, collate_fn, num_workers, batch_sampler is not None)

        def open_pass() -> Pass:
            return feed.training(
                self.position, self._seed, batch_size or 0, shuffle, batch_sampler, self._start.takes_digests
            )

        repeats = steps is not None and not self._is_in_epochs
        with self._host.looping():
            one_pass = self._enter_loop(open_pass, repeats)
            while one_pass:
                yield from self._each_batch(one_pass)
                goes_on = repeats and not self._is_out_of_steps
                one_pass = self._enter_loop(open_pass, repeats) if goes_on else None
        self._seed_between_loops(_AFTER_STREAM)

    def validation_batches(
        self, data: Any, batch_size: int, *, collate_fn: Callable[[list[Any]], Any] | None = None
    ) -> Iterator[Any]:
        """Each item once, on one of the ranks, in batches of `batch_size` on all ranks together.

        Meanwhile all ranks have rank 0's BatchNorm statistics, which are those that `best.pdparams` gets.
        """
        _require_count("batch_size", batch_size, 1)
        began = time.perf_counter()
        waited = self._group.waited
        self._group.gather(None, "starting a validation")
        feed = self._feeds.validation(data, collate_fn)
        with generators_kept(), self._restorer.statistics_of_first_rank():
            one_pass = feed.validation(max(1, batch_size // self.ranks), self._start.takes_digests)
            self._validated_on = one_pass.fingerprint
            with contextlib.closing(one_pass.batches(0)) as batches:
                self.progress("loading the validation data", starting=True)
                for number, batch in enumerate(batches):
                    self.progress("validating", number, one_pass.length)
                    seed_all(mixed(self._seed, number, self.rank, stream=_AFTER_STREAM))
                    yield batch.value
        self._pace.leave_out(time.perf_counter() - began, self._group.waited - waited)
        self._link.enter(Phase("running its program"))

    def gather(self, items: Iterable[Any]) -> list[Any]:
        """The items of all ranks, in their order. It waits as long as the others take."""
        try:
            shares = self._group.gather(to_host(list(items)), "calling run.gather")
        except packing.NotPlain as fault:
            raise ConfigError(
                f"{users_line()}run.gather cannot send its items: {fault}. "
                "Give numbers, text, arrays and tensors, or lists, tuples and dicts of those."
            ) from None
        except Stopped as stopped:
            self._stopped = stopped
            raise
        return [to_device(item) for share in shares for item in share]

    def log(self, split: str = "train", **values: Any) -> None:
        """Add values to `metrics.jsonl`, and so to the progress bar, the dashboards and the report.

        Within a step they join its row, as their mean over the ranks. Any others make a row of their own, from rank 0.
        Those of the split `val` choose the best weights.
        """
        if split == "train" and self._batch and not self._has_left_loop:
            self._values |= scores.as_numbers(values, takes_text=False)
            return
        values = scores.as_numbers(values, takes_text=True)
        if self.rank or self._restorer.is_behind:
            return
        chooses = split == "val" and "event" not in values and MODEL in self._states.adapters
        metric = scores.choose_metric(self._metric, values) if chooses else None
        position = self.position.next() if self._has_stepped else self.position
        scored = messages.Scored(
            split=split,
            step=position.step,
            epoch=position.epoch + (position.iter > 0),
            values=values,
            metric=metric,
            fingerprint=self._validated_on,
        )
        self._checkpointer.wait_until_sent()
        if self._link.ask(scored):
            self._link.send(messages.BestWeights(self._states.copy_weights(MODEL)))

    def progress(self, doing: str, done: int = 0, total: int = 0, *, title: str = "", starting: bool = False) -> None:
        """Tell the watchdog and the progress bar of long work between steps. A run that is saved may stop here."""
        self._link.enter(Phase(doing, starting=starting))
        if total and self.rank == 0:
            self._link.send(messages.Progress(title or doing.capitalize(), done, total))
        reason = self._reason_to_stop()
        if reason and self._checkpointer.is_saved and not self._restorer.is_behind:
            self._stopped = Stopped(reason)
            self._group.stop(self._stopped)
            raise self._stopped

    def save(self) -> None:
        """Have a checkpoint saved at the end of this step."""
        self._wants_save = True

    def save_file(self, name: str, content: bytes) -> None:
        """Have rank 0's content written to a file in the run's folder, whole and in the background."""
        if self.rank == 0:
            self._link.send(messages.File(name, content))

    def log_images(self, split: str, jpegs: Iterable[bytes]) -> None:
        """Have the dashboards show rank 0's pictures with the split's next row."""
        if self.rank == 0:
            self._link.send(messages.Images(split, self.step, list(jpegs)))

    def best(self, *, wait: bool = False) -> Best | None:
        """The step, the metric and the value of `best.pdparams`. All ranks must call this.

        With `wait`, it returns only once that file is written.
        """
        record = None
        if self.rank == 0:
            self._checkpointer.wait_until_sent()
            record = self._link.ask(messages.WhichIsBest(wait))
        (fields, *_) = self.gather([record and vars(record)])
        return fields and Best(**fields)

    def close(self, error: BaseException | None = None) -> None:
        """Finish saving, and end the loader's workers. The end of the script does that too."""
        if self._is_closed:
            return
        self._is_closed = True
        self._tuned.close()
        stopped = error if isinstance(error, Stopped) else self._stopped
        with self._host.closing(None if stopped else error):
            self._feeds.close()
            if error is None and not stopped:
                self._save_broken_loop()
                self._group.gather(None, "at the end of its program")
            if error is None or stopped:
                self._checkpointer.wait_until_sent()
                if self.rank == 0:
                    self._link.send(messages.Ended(stopped.reason if stopped else None))
            self._updates.unhook()

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, _: type | None, error: BaseException | None, __: object) -> None:
        self.close(error)

    @property
    def _is_out_of_steps(self) -> bool:
        return self.steps is not None and self.step >= self.steps

    @property
    def _is_at_stop_after(self) -> bool:
        return self._start.stop_after is not None and self.step >= self._start.stop_after

    @property
    def _has_stepped(self) -> bool:
        """Whether the loop's body has made a step of its batch."""
        return self._batch is not None and (self._checkpointer.has_updated or bool(self._values))

    def _each_epoch(self, count: int | None) -> Iterator[int]:
        def is_over() -> bool:
            is_last = count is not None and self.position.epoch >= count
            return is_last or (self._is_out_of_steps and not self.position.is_after_loop)

        if self.position.stage == "epoch" and (count is None or self.position.epoch <= count):
            self._catch_up()
        while not is_over():
            self._loops = 0
            self._calls = 0
            self._seed_between_loops(_BEFORE_STREAM)
            self._checkpointer.leave_rest()
            yield self.position.epoch
            self._catch_up()
            self._finish_broken_step()
            if self._checkpointer.has_updated and not (self.step or self._loops):
                raise ConfigError(
                    f"{users_line()}the optimizer has stepped, but no batch came from the run, so no step was counted. "
                    "Loop over run.batches(data_set, batch_size) in place of a DataLoader."
                )
            if self._is_out_of_steps and self._has_steps_from_batches:
                self._save_broken_loop()
                return  # A resume learns of those steps only inside the epoch, so the checkpoint stays there.
            is_cut_short = self._is_out_of_steps and self.position.stage != "after data"
            self.position = self.position._replace(stage="batch") if is_cut_short else self.position.next_epoch()
            self._commit()
            self._between_steps("at the end of an epoch", saves=is_over(), may_stop=not is_over())
        self._checkpointer.leave_rest()

    def _leave_broken_epochs(self) -> None:
        """The epoch that a program has broken out of ends when it begins another loop."""
        if self._stopped or not self._phases.is_moving_on(users_line()):
            return
        if self.position.stage != "epoch":
            self.position = self.position.next_epoch()
        self._loops = self.position.epoch
        self._phases.move_on(self.position.epoch)

    def _was_passed(self, steps: int | None) -> bool:
        """Whether a resume must skip this loop."""
        if steps is not None and steps <= self.step:
            has_just_ended = steps == self.step and self.position.is_after_loop
            if not has_just_ended:
                return True
        if steps is not None and not self._is_in_epochs:
            return False
        self._loops += 1
        passed = self.position.part if self._is_in_epochs else self.position.epoch
        return self._restorer.is_behind and self._loops <= passed

    def _enter_loop(self, open_pass: Callable[[], Pass], repeats: bool) -> Pass | None:
        """None if no batch is left of it."""
        is_resumed = self._restorer.is_behind
        self._catch_up()
        if self._is_out_of_steps or (is_resumed and self.position.stage == "after data" and not repeats):
            return None
        if self.position.stage == "after data":
            self._next_loop()
        self._link.enter(Phase("opening the data", starting=True))
        one_pass = open_pass()
        if self.position.iter and one_pass.fingerprint != self._fingerprint:
            if not is_resumed:
                self._next_loop()
                one_pass = open_pass()
            elif self._start.checks_data:
                raise DataChangedError(
                    f"{users_line()}the data or its order has changed since the checkpoint. If it is split or sampled "
                    "at random, seed that. To go on with it as it is now, resume with --reload-data."
                )
        self._fingerprint = one_pass.fingerprint
        self._feeds.begin_pass(is_from_start=not self.position.iter)
        self.position = self.position.rescaled(one_pass.length)._replace(stage="batch")
        require_same_data(self._group, one_pass.fingerprint, one_pass.length)
        self._commit()
        if self.step > self._start.position.step or self._is_at_stop_after:
            self._between_steps("starting its batches")
        self._pace.begin_step()
        return one_pass

    def _next_loop(self) -> None:
        if self._is_in_epochs:
            self.position = self.position._replace(iter=0, part=self.position.part + 1, stage="batch")
        else:
            self.position = self.position.next_epoch()

    def _each_batch(self, one_pass: Pass) -> Iterator[Any]:
        first = self.step
        with contextlib.closing(one_pass.batches(self.position.iter)) as batches:
            while not self.position.is_after_loop:
                self._link.enter(Phase(f"loading the batch of step {self.step + 1}", starting=self.step == first))
                began = time.perf_counter()
                batch = next(batches, None)
                self._pace.note_loading(time.perf_counter() - began)
                if batch is None:
                    self.position = self.position._replace(steps_per_epoch=self.position.iter, stage="after data")
                    self._commit()
                else:
                    yield from self._one_step(batch, one_pass.length)
                has_ended = self.position.is_after_loop
                is_counted = bool(self._save_every) and self.step % self._save_every == 0
                purpose = "at the end of its batches" if has_ended else _BETWEEN_STEPS
                self._between_steps(purpose, saves=has_ended or is_counted, may_stop=not has_ended)
        require_same_weights(self._group, self._states)
        self._checkpointer.leave_rest()

    def _one_step(self, batch: Batch, length: int) -> Iterator[Any]:
        self._checkpointer.leave_rest()
        self._batch = batch
        self._updates.begin_step(batch.share)
        self._link.enter(Phase(f"computing step {self.step + 1}"))
        seed_all(mixed(self._seed, self.step, self.rank, stream=_STEP_STREAM))
        self._has_left_loop = False
        try:
            yield batch.value
        except GeneratorExit:  # a break or an exception, which only what comes next tells apart
            self._has_left_loop = True
            raise
        self.position = self.position.next()
        if self.position.iter == length:
            self.position = self.position._replace(stage="after data")
        elif self._is_out_of_steps:
            self.position = self.position._replace(stage="after steps")
        self._unreported, self._batch = self._batch, None
        self._commit()

    def _finish_broken_step(self) -> None:
        """Its row goes with the next commit. The code since the break has run, so this is no point to resume from."""
        if self._batch is None:
            return
        if self._has_stepped:
            self.position = self.position.next()
            self._unreported = self._batch
        self._batch = None
        if not self._is_out_of_steps:
            self.position = self.position._replace(stage="after data")

    def _save_broken_loop(self) -> None:
        self._finish_broken_step()
        if self._unreported:
            self._commit()
        self._checkpointer.save(self.step)

    def _catch_up(self) -> None:
        if self._restorer.catch_up(self._feeds):
            self._commit()

    def _commit(self) -> None:
        batch, self._unreported = self._unreported, None
        values, self._values = self._values, {}
        if batch:
            rate = self._updates.rate
            values = values if rate is None else {"lr": rate, **values}
            self._updates.end_step()
        position = self.position
        steps = self.steps
        if self._is_in_epochs and self._epochs and position.steps_per_epoch and not position.part:
            by_epochs = position.step + self._epochs * position.steps_per_epoch - position.batch
            steps = by_epochs if steps is None else min(steps, by_epochs)
        epochs = self._epochs
        if epochs is None and steps is not None and position.steps_per_epoch:
            epochs = -(-(position.batch + steps - position.step) // position.steps_per_epoch)
        self._checkpointer.commit(
            position=tuple(position),
            steps=steps,
            epochs=epochs,
            fingerprint=self._fingerprint,
            items=batch and batch.items,
            values=values,
            seconds=self._pace.end_step(batch.share) if batch else {},
            digests=self._states.digests(batch.value) if batch and self._start.traces else None,
            save_every=self._save_every,
        )

    def _between_steps(self, purpose: str, saves: bool = False, may_stop: bool = True) -> None:
        """Straight after a commit, the ranks agree whether to save it, and whether to stop."""
        wish = self._wish(may_stop)
        if purpose != _BETWEEN_STEPS:  # the ranks compare their purposes only if one has something to say
            wish = wish or "nothing"
        wishes = set(self._group.between_steps(wish, purpose)) - {"nothing"}
        if saves or wishes:
            self._checkpointer.save(self.step, is_paced=not saves and wishes == {"paced"})
        reason = next((reason for reason in _REASONS if reason in wishes), None)
        if reason:
            self._stopped = Stopped(reason)
            raise self._stopped

    def _wish(self, may_stop: bool) -> str | None:
        wants_save, self._wants_save = self._wants_save, False
        reason = self._reason_to_stop()
        if reason is None and self._is_at_stop_after:
            reason = "--stop-after"
        if reason is None and self._link.is_regrouping:
            reason = REGROUPING
        if reason and may_stop:
            return reason
        if wants_save:
            return "save"
        return "paced" if self._checkpointer.is_due else None

    def _reason_to_stop(self) -> str | None:
        if self._link.stop_requested:
            return "signal"
        return "--time-limit" if self._pace.is_late else None

    def _seed_between_loops(self, stream: int) -> None:
        """Not by the step: a resume runs the top of an epoch again, from its middle."""
        epoch = self.position.epoch + 1 if self._is_in_epochs else 0
        seed_all(mixed(self._seed, epoch, self._calls, self.rank, stream=stream))


def _require_count(name: str, value: Any, least: int, reason: str = "") -> None:
    if not hasattr(value, "__index__") or value < least:
        raise ConfigError(f"{users_line()}{name} is {value!r}. Set it to a whole number of {least} or more{reason}.")
