"""Times a job on its own ranks and loaders: some steps of each kind, a save, and the start of each evaluation.

All that it writes goes to a scratch folder, and the run then starts in new processes. So a run with a budget is the
same, bit for bit, as one that was given the fitted length.
"""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from psenet.datasets.loading.handles import sharing_lmdb
from psenet.datasets.loading.order import Draw, batches_in, final_batches_in
from psenet.launcher.engine.batches import training_batches
from psenet.launcher.engine.budget import Timing
from psenet.launcher.engine.evaluator import Evaluator
from psenet.launcher.engine.job import Job, Rehearsed
from psenet.launcher.engine.recorder import Recorder
from psenet.launcher.engine.schedule import Position
from psenet.launcher.engine.seeding import working
from psenet.launcher.engine.trainer import Trainer
from psenet.launcher.runs.checkpoint import State
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runtime.link import Phase
from psenet.launcher.runtime.process_group import ProcessGroup

#: Of the rehearsal's time. Where the final steps are like the others, those get their share too.
_STEPS_SHARE, _FINAL_SHARE, _EVALUATION_SHARE = 0.45, 0.3, 0.1
#: Of steps, and of an evaluation's pieces. The first is always slower.
_FEWEST = 3


@sharing_lmdb()
@working()
def rehearse(job: Job, group: ProcessGroup) -> Rehearsed | None:
    """Only rank 0's result counts. It is None after a signal."""
    return _Rehearsal(job, group).run()


class _Rehearsal:
    def __init__(self, job: Job, group: ProcessGroup) -> None:
        self._group, self._seconds = group, job.rehearsal_seconds
        #: How many batches the loader has asked for, and the number of them after which it gets final ones.
        self._drawn, self._final_after = 0, float("inf")
        self._position = Position(0, 0, job.order.steps_per_epoch)
        options = replace(job.options, dashboards=(), patience=None)
        self._job = replace(
            job, folder=RunFolder(job.folder.scratch), options=options, checkpoint=None, start=self._position
        )
        self._batches = training_batches(job, group, self._draws())
        self._task = job.new_task()
        self._trainer = Trainer(self._task, options, job.order.batch_size, group, job.plan.noun)
        self._trainer.restore(job.first_state() if group.rank == 0 else State({}, {}))
        self._recorder = Recorder(self._job, group)
        self._evaluator = Evaluator(self._job, group, self._recorder, self._trainer, self._has_seen_enough)
        #: The share of the present evaluation that was done at each time.
        self._marks: list[tuple[float, float]] = []
        self._cut_short = False

    def run(self) -> Rehearsed | None:
        plan, began = self._job.plan, time.perf_counter()
        differ = plan.final_work != 1
        steps = finals = self._steps_for(self._seconds * (_STEPS_SHARE + _FINAL_SHARE * (not differ)))
        if differ and not self._was_stopped():
            self._final_after = last = max(self._group.gather(self._drawn))
            if self._position.step < last:  # these are on their way already
                steps += self._steps_until(lambda _: self._position.step + 1 >= last)
            finals = self._steps_for(self._seconds * _FINAL_SHARE)
        if self._was_stopped():
            return None
        save, saving = self._time_save()
        measure = functools.cache(self._time_evaluation)
        names = dict.fromkeys((*plan.evaluations, *plan.final_evaluations)) if self._job.options.eval_every else {}
        timing = Timing(
            step=_settled(steps),
            final_step=_settled(finals),
            save=save,
            saving=saving,
            evaluations={name: self._task.evaluation_seconds(name, measure, self._group.size) for name in names},
        )
        self._recorder.close()
        warming = sum(max(0, times[0] - _settled(times)) for times in ((steps, finals) if differ else (steps,)))
        return None if self._was_stopped() else Rehearsed(timing, time.perf_counter() - began - warming)

    def _draws(self) -> Iterator[list[Draw]]:
        order, epochs = self._job.order, self._job.options.epoch
        end = batches_in(epochs, order.steps_per_epoch)
        first_final = end - final_batches_in(epochs, order.steps_per_epoch)
        for draws in itertools.takewhile(lambda _: self._drawn < self._final_after, order.batches(range(first_final))):
            self._drawn += 1
            yield draws
        yield from order.batches(range(first_final, end))

    def _steps_for(self, seconds: float) -> list[float]:
        return self._steps_until(lambda times: len(times) + 1 >= _FEWEST and sum(times[1:]) + times[-1] >= seconds)

    def _steps_until(self, is_last: Callable[[list[float]], bool]) -> list[float]:
        """Each step's seconds. Before each, `is_last` gets those so far."""
        link, stop = self._group.link, False
        times: list[float] = []
        while not stop:
            began = time.perf_counter()
            link.enter(Phase("loading a batch for the timing", starting=not times))
            batch = next(self._batches)
            link.enter(Phase("computing a step for the timing"))
            values, stop = self._trainer.step(batch, self._position, link.stop_requested or is_last(times))
            self._position = self._position.next()
            self._recorder.write("train", self._position, values)
            times.append(time.perf_counter() - began)
        return times

    def _time_save(self) -> tuple[float, float]:
        began = time.perf_counter()
        self._recorder.save(self._position, self._trainer.state)
        copied, computed = time.perf_counter(), time.process_time()
        self._recorder.finish_saving()
        now = time.perf_counter()
        # The thread that writes takes its cores from the steps, unless those run on a device.
        taken = min(now - copied, time.process_time() - computed) * self._group.accelerator.is_host
        return copied - began + taken, now - began

    def _time_evaluation(self, name: str) -> float:
        began, self._marks, self._cut_short = time.perf_counter(), [], False
        self._evaluator.run([name], self._position)
        if not self._cut_short:
            return time.perf_counter() - began
        (share_before, before), (share, now) = self._marks[1], self._marks[-1]
        return now - began + (1 - share) * (now - before) / (share - share_before)

    def _has_seen_enough(self, share: float) -> bool:
        self._marks.append((share, now := time.perf_counter()))
        if len(self._marks) >= _FEWEST and share > self._marks[1][0]:
            self._cut_short = now - self._marks[0][1] >= self._seconds * _EVALUATION_SHARE
        return self._cut_short or self._group.link.stop_requested

    def _was_stopped(self) -> bool:
        return any(self._group.gather(self._group.link.stop_requested))


def _settled(times: list[float]) -> float:
    """The mean of the steps that come after the kernels were chosen and the loader's head start was used up."""
    return statistics.mean(times[max(1, len(times) // 4) :] or times)
