"""What `psenet doctor CONFIG` adds: which parts of that model's training step are fast on a CPU."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from psenet.commands.checkup import Finding
from psenet.datasets.loading.handles import sharing_lmdb
from psenet.launcher.engine.batches import first_batch
from psenet.launcher.engine.job import Job, plan_job
from psenet.launcher.engine.trainer import Trainer
from psenet.launcher.runtime.in_process import group_here
from psenet.launcher.runtime.placement import Placement, place
from psenet.launcher.runtime.supervisor import Listener
from psenet.launcher.setup import Command, lead
from psenet.models.ops.cpu import library, profile
from psenet.system.user_code import blaming

#: It times this many steps, or fewer if they take this long.
_STEPS = 3
_ENOUGH_SECONDS = 10
_OBSTACLES_TO_SHOW = 10
#: For the operations whose class's name, in lower case, is not what users call them.
_WORDS = {
    "Product": "matrix product",
    "BatchNorm": "BatchNorm",
    "LayerNorm": "LayerNorm",
    "PixelShuffle": "pixel shuffle",
}


class _Measured(NamedTuple):
    """Each figure is a sum over the steps."""

    steps: int
    seconds: float
    pass_seconds: float
    profile: profile.Profile


class _TimedTrainer(Trainer):
    #: Of the forward and backward passes, with the loss.
    pass_seconds = 0.0

    def _backward(self, *arguments: Any, **options: Any) -> Any:
        began = time.perf_counter()
        means = super()._backward(*arguments, **options)
        self.pass_seconds += time.perf_counter() - began
        return means


def examine_steps(command: Command) -> Iterator[Finding]:
    placement = place("cpu", 1)
    setup = lead(command, None, None, placement)
    options = setup.options
    if options.precision == "float16":  # a config for a GPU
        options = replace(options, amp=False)
    _, job = plan_job(setup.make_task, setup.values, setup.data, options, placement)
    with blaming("Taking a training step"), sharing_lmdb():
        measured = _measure(job, placement)

    milliseconds = 1000 * measured.seconds / measured.steps
    work = f"a batch of {job.order.batch_size} in {options.precision or 'float32'}"
    yield Finding("ok", "Step", f"{milliseconds:,.0f} ms for {work}, on {placement}")
    if not options.fast_cpu:
        yield Finding("note", "Fast", "nothing, since train_cfg.fast_cpu is False")
    elif not library.version():
        yield Finding("note", "Fast", "no operation, since this Paddle has no oneDNN 3 that psenet can call")
    else:
        yield from _describe(measured)


def _measure(job: Job, placement: Placement) -> _Measured:
    """The weights are the model's own first ones, and a learning rate of 0 keeps them from diverging."""
    placement.activate()
    trainer = _TimedTrainer(job.new_task(), job.options, group_here(placement, Listener()), job.plan.noun)
    parts = first_batch(job)
    trainer.step(parts, share=1, step=0, rate=0.0)  # compiles the kernels
    trainer.pass_seconds = 0
    began = time.perf_counter()
    with profile.recording() as recorded:
        for step in range(1, _STEPS + 1):
            trainer.step(parts, share=1, step=step, rate=0.0)
            seconds = time.perf_counter() - began
            if seconds > _ENOUGH_SECONDS:
                break
    return _Measured(step, seconds, trainer.pass_seconds, recorded)


def _describe(measured: _Measured) -> Iterator[Finding]:
    recorded = measured.profile
    counts = [
        f"{_WORDS.get(kind, kind.lower())} ({count / measured.steps:,.0f})"
        for kind, count in recorded.fast.most_common()
    ]
    if counts:
        yield Finding("ok", "Fast", ", ".join(counts))
    else:
        yield Finding("note", "Fast", "no operation: those that have a fast kernel are too small to gain")
    for (layer, reason), _ in recorded.obstacles.most_common(_OBSTACLES_TO_SHOW):
        yield Finding("note", "Not as a whole", f"{layer}, because of {reason}")
    if len(recorded.obstacles) > _OBSTACLES_TO_SHOW:
        yield Finding("note", "Not as a whole", f"and {len(recorded.obstacles) - _OBSTACLES_TO_SHOW} more")
    others = measured.pass_seconds - recorded.seconds
    yield Finding(
        "ok",
        "In Paddle",
        f"the other operations and the loss take {others / measured.pass_seconds:.0%} of the forward and backward "
        f"pass, and {others / measured.seconds:.0%} of the step",
    )
    yield Finding("ok", "Update", f"the optimizer takes {1 - measured.pass_seconds / measured.seconds:.0%} of the step")
