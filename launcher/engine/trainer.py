"""A task's model and optimizer, and one step of them."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.optimizer.lr import LRScheduler, ReduceOnPlateau

from psenet.configs.schema.training import TrainConfig
from psenet.datasets.loading.seeding import seed_all
from psenet.errors import ConfigError, NonFiniteError
from psenet.launcher.engine.batches import Part
from psenet.launcher.engine.evaluation import check_means
from psenet.launcher.engine.gradients import Exchange, clear_gradients
from psenet.launcher.engine.optimizer import LossScaler, MovingAverage, Muon, Optimizer, build_optimizer
from psenet.launcher.engine.shards import Shards
from psenet.launcher.engine.slots import assign, parameters_of
from psenet.launcher.engine.task import Task
from psenet.launcher.runs.checkpoint import Arrays
from psenet.launcher.runtime.process_group import ProcessGroup
from psenet.models.ops.batch_norm import freeze_batch_norm, synchronise_batch_norm
from psenet.models.weights.files import read_weights

_log = logging.getLogger(__name__)


class Trainer:
    def __init__(
        self,
        task: Task,
        options: TrainConfig,
        group: ProcessGroup,
        noun: str = "samples",
        shards: int | None = None,
    ) -> None:
        self._task = task
        self._options = options
        self._group = group
        self._noun = noun
        self.model = build_model(task, options.seed)
        if options.freeze_bn:
            freeze_batch_norm(self.model)
        if options.sync_bn and group.size > 1:
            synchronise_batch_norm(self.model, group)
        group.accelerator.tune(self.model, options.fast_cpu)
        self._scheduler: LRScheduler | None = None
        #: Those that the task's own optimizer has, and its model lacks.
        self._extra: dict[str, paddle.Tensor] = {}
        self._optimizer = self._build_optimizer()
        parameters = [*self.model.parameters(), *self._extra.values()]
        self._parameters = parameters
        self._shards = Shards(shards, options.seed, task, self.model, parameters, group) if shards else None
        self._exchange = Exchange(parameters, group, may_overlap=True)
        self._scaler = LossScaler() if options.precision == "float16" else None
        self._average = None
        if options.ema:
            warmup = bool(options.ema_warmup)
            self._average = MovingAverage(self.model, options.ema, group.threads, options.fast_cpu, warmup)
        self._keys: list[str] | None = None

    def states(self) -> dict[str, Any]:
        states = {
            "model": self.model,
            "optimizer": self._optimizer,
            "scheduler": self._scheduler,
            "scaler": self._scaler,
            "ema": self._average,
            "task": self._task if hasattr(self._task, "state_dict") else None,
        }
        return {name: state for name, state in states.items() if state is not None} | self._extra

    def load(self, path: Path) -> None:
        """What the file lacks stays as it is."""
        load(self.model, read_weights(path))

    def step(self, parts: Sequence[Part], share: float, step: int, rate: float) -> dict[str, float]:
        """`share` is this rank's part of the batch. Returns the step's values, as their means over all ranks."""
        if self._average:
            self._average.begin()
        scale = self._scaler.scale if self._scaler else 1.0
        *totals, square = self._add_up(parts, share, step, scale)

        norm = math.sqrt(square) / scale
        values = dict(zip(self._keys or (), totals, strict=True))
        values = {"lr": self._scheduler() if self._scheduler else rate, **values}
        overflowed = not math.isfinite(norm)
        if not math.isfinite(values["loss"]) or (overflowed and scale <= 1):
            raise self._non_finite("gradient" if math.isfinite(values["loss"]) else "loss", parts, step)
        if not overflowed:
            clipping = min(1.0, (self._options.clip_grad or math.inf) / max(norm, 1e-12))
            self._optimizer.step(None if self._scheduler else rate, clipping / scale)
            values["grad_norm"] = norm
        clear_gradients(self._parameters)
        if self._scheduler and not isinstance(self._scheduler, ReduceOnPlateau):
            self._scheduler.step()
        if self._scaler:
            self._scaler.update(overflowed)
        if self._average:
            self._average.step(step)
        return values

    def note_validation(self, merit: float) -> None:
        """`merit` is the value that chooses the best weights, turned so that higher is better."""
        if isinstance(self._scheduler, ReduceOnPlateau) and math.isfinite(merit):
            self._scheduler.step(merit if self._scheduler.mode == "max" else -merit)

    def weights_for_inference(self) -> Arrays:
        """The moving average where there is one."""
        tensors = dict(self.model.state_dict()) | dict(self._average.state_dict() if self._average else {})
        return {key: tensor.numpy() for key, tensor in tensors.items()}

    @contextlib.contextmanager
    def evaluating(self, weights: Arrays) -> Iterator[None]:
        """The task may hold on to its model, so that very one is evaluated. It is then put back as it was."""
        own = {key: tensor.numpy() for key, tensor in self.model.state_dict().items()}
        modes = [(layer, layer.training) for layer in self.model.sublayers(include_self=True)]
        load(self.model, weights)
        self.model.eval()
        try:
            yield
        finally:
            self.model.train()
            for layer, training in modes:
                layer.training = training
            load(self.model, own)

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        return self.evaluating(self.weights_for_inference()) if self._average else contextlib.nullcontext()

    def validating_a_batch(self) -> contextlib.AbstractContextManager[None]:
        return self._shards.leaving_no_trace() if self._shards else contextlib.nullcontext()

    def _build_optimizer(self) -> Optimizer | Muon:
        parameters = dict(self.model.named_parameters())
        own = self._task.build_optimizer(self.model, self._options.lr)
        if own is None:
            return build_optimizer(parameters, self._options, self._group.threads, self._options.fast_cpu)
        if not isinstance(own, paddle.optimizer.Optimizer) or isinstance(own, paddle.optimizer.LBFGS):
            raise ConfigError(
                f"build_optimizer returned a {type(own).__name__} that cannot be used. Return one of "
                "paddle.optimizer other than LBFGS."
            )
        if isinstance(own._learning_rate, LRScheduler):
            self._scheduler = own._learning_rate
        known = set(map(id, parameters.values()))
        extra = [parameter for parameter in parameters_of(own) if id(parameter) not in known]
        self._extra = {f"parameter {number}": parameter for number, parameter in enumerate(extra)}
        return Optimizer(own, parameters | self._extra, self._group.threads, self._options.fast_cpu)

    def _add_up(self, parts: Sequence[Part], share: float, step: int, scale: float) -> list[float]:
        """Leaves the whole batch's gradients. Returns its means, and then the gradients' squared norm."""
        if self._shards:
            return self._shards.add_up(parts, step, lambda part: self._backward(part, part.share, scale))
        items = sum(len(part.names) for part in parts)
        means = []
        for part in parts:
            backward = partial(self._exchange.backward, last=part is parts[-1])
            means.append(self._backward(part, share * len(part.names) / items, scale, backward))
        return self._exchange.gradients.exchange(sum(means[1:], means[0]))

    def _backward(
        self, part: Part, share: float, scale: float, backward: Callable[[paddle.Tensor], None] = paddle.Tensor.backward
    ) -> paddle.Tensor:
        """Add a part's gradients. Returns its means, weighted so that those of all parts and ranks add up."""
        with self._group.accelerator.autocast(self._options.precision):
            returned = self._task.loss(self.model, part.batch)
        means = self._checked(returned if isinstance(returned, Mapping) else {"loss": returned})
        if means["loss"].stop_gradient:
            _log.warning(f"Warning: {type(self._task).__name__}.loss returned a loss that no parameter bears on.")
        backward(means["loss"] * (share * scale))
        return paddle.concat([mean.detach() for mean in means.values()]) * share

    def _checked(self, values: Mapping[str, Any]) -> dict[str, paddle.Tensor]:
        """Float32 tensors of shape (1,), in one order for the whole attempt."""
        place = f"{type(self._task).__name__}.loss"
        if not isinstance(values.get("loss"), paddle.Tensor):
            found = f"a {type(values['loss']).__name__}" if "loss" in values else f"the keys {list(values)}"
            raise ConfigError(f"{place} returned {found}. Return a tensor, or a dict that has one under 'loss'.")
        check_means(values, place)
        if self._keys is None:
            self._keys = self._group.gather(["loss", *(key for key in values if key != "loss")])[0]
        if values.keys() != set(self._keys):
            raise ConfigError(f"{place} returned the keys {list(values)} after {self._keys}. Always return the same.")
        tensors = {key: values[key] for key in self._keys}
        return {
            key: value.astype("float32").reshape([1])
            if isinstance(value, paddle.Tensor)
            else paddle.full([1], np.asarray(value, float).item())
            for key, value in tensors.items()
        }

    def _non_finite(self, what: str, parts: Sequence[Part], step: int) -> NonFiniteError:
        shares = self._group.gather([name for part in parts for name in part.names])
        return NonFiniteError(
            f"The {what} is not finite at step {step + 1}, whose {self._noun} are: "
            f"{', '.join(name for share in shares for name in share)}.\n"
            f"Nothing of that step was saved. Check those {self._noun} and any pretrained weights, lower "
            "train_cfg.lr, or set train_cfg.clip_grad or train_cfg.warmup_steps."
        )


def build_model(task: Task, seed: int) -> paddle.nn.Layer:
    seed_all(seed)
    model = task.build_model()
    if paddle.get_device() != "cpu" and any(parameter.place.is_cpu_place() for parameter in model.parameters()):
        model.to(paddle.get_device())  # the task's constructor has built it
    if not model.training:  # else those parts stay in eval mode that the task has put there
        model.train()
    return model


def load(model: paddle.nn.Layer, arrays: Arrays) -> None:
    for key, tensor in model.state_dict().items():
        if key in arrays and arrays[key].size == math.prod(tensor.shape):
            assign(tensor, arrays[key])
