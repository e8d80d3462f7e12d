"""What a task's step updates besides weights. Each part is a state of the run."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import paddle

from psenet.configs.schema.training import TrainConfig
from psenet.launcher.engine import in_place, muon
from psenet.launcher.engine.quickening import quicken
from psenet.launcher.engine.slots import Slots, assign

Tensors = Mapping[str, paddle.Tensor]
Arrays = Mapping[str, np.ndarray]

_WEIGHT_DECAYS = {"Adam": 0.0, "AdamW": 0.01, "Muon": 0.0, "SGD": 5e-4}


def build_optimizer(
    parameters: Tensors, config: TrainConfig, threads: int = 1, fast_cpu: bool = True
) -> "Optimizer | Muon":
    if config.optimizer == "Muon":
        return Muon(config, parameters, threads, fast_cpu)
    return Optimizer(_paddle_optimizer(list(parameters.values()), config), parameters, threads, fast_cpu)


def _weight_decay(config: TrainConfig) -> float:
    return _WEIGHT_DECAYS[config.optimizer] if config.weight_decay is None else config.weight_decay


def _paddle_optimizer(parameters: list[paddle.Tensor], config: TrainConfig) -> paddle.optimizer.Optimizer:
    decay = _weight_decay(config)
    if config.optimizer == "AdamW":
        return paddle.optimizer.AdamW(config.lr, parameters=parameters, weight_decay=decay)
    common = {"parameters": parameters, "weight_decay": decay or None}
    if config.optimizer == "Adam":
        return paddle.optimizer.Adam(config.lr, **common)
    if config.momentum:
        return paddle.optimizer.Momentum(config.lr, config.momentum, **common)
    return paddle.optimizer.SGD(config.lr, **common)


class Optimizer:
    """Any of Paddle's. A parameter has slots from its first update on."""

    own_keys = ()

    def __init__(self, inner: paddle.optimizer.Optimizer, parameters: Tensors, threads: int, fast_cpu: bool) -> None:
        self._inner = inner
        self._parameters = parameters
        self._slots = Slots(inner, parameters)
        if fast_cpu:
            quicken(inner, threads)

    def step(self, learning_rate: float | None, scale: float) -> None:
        """Update the parameters that have a gradient, which counts `scale` times. None leaves the rate to Paddle."""
        if scale != 1:
            for parameter in self._parameters.values():
                if parameter.grad is not None:
                    parameter.grad.detach().scale_(scale)
        if learning_rate is not None:
            self._inner.set_lr(learning_rate)
        self._inner.step()

    def state_dict(self) -> Tensors:
        return self._slots.tensors()

    def set_state_dict(self, saved: Arrays) -> None:
        self._slots.restore(saved)


class Muon:
    """`muon` for the matrices and filters, and AdamW for the rest."""

    own_keys = ()

    def __init__(self, config: TrainConfig, parameters: Tensors, threads: int, fast_cpu: bool) -> None:
        matrices = {name: tensor for name, tensor in parameters.items() if muon.suits(tensor)}
        decay = _weight_decay(config)
        self._parts: list[Optimizer | Muon | muon.Matrices] = [muon.Matrices(matrices, decay, threads, fast_cpu)]
        if rest := {name: tensor for name, tensor in parameters.items() if name not in matrices}:
            adamw = replace(config, optimizer="AdamW", weight_decay=decay)
            self._parts.append(build_optimizer(rest, adamw, threads, fast_cpu))

    def step(self, learning_rate: float | None, scale: float) -> None:
        assert learning_rate is not None
        for part in self._parts:
            part.step(learning_rate, scale)

    def state_dict(self) -> Tensors:
        return {key: tensor for part in self._parts for key, tensor in part.state_dict().items()}

    def set_state_dict(self, saved: Arrays) -> None:
        for part in self._parts:
            part.set_state_dict(saved)


class LossScaler:
    """Keeps float16 gradients in range. It uses the step's one finiteness check, and so reads nothing back."""

    _GROWTH_INTERVAL = 2000

    def __init__(self) -> None:
        self.scale = 2.0**15
        #: Since the scale last changed.
        self.good_steps = 0

    def update(self, overflowed: bool) -> None:
        self.good_steps += 1
        if overflowed or self.good_steps == self._GROWTH_INTERVAL:
            self.scale *= 0.5 if overflowed else 2
            self.good_steps = 0

    def state_dict(self) -> dict[str, float]:
        return dict(vars(self))

    def set_state_dict(self, saved: dict[str, float]) -> None:
        vars(self).update(saved)


class MovingAverage:
    """Of all parameters, among which Paddle counts the BatchNorm statistics. It starts at the first update."""

    def __init__(
        self, model: paddle.nn.Layer, decay: float, threads: int = 1, fast_cpu: bool = True, warmup: bool = True
    ) -> None:
        parameters = {id(parameter) for parameter in model.parameters()}
        self._weights = {key: tensor for key, tensor in model.state_dict().items() if id(tensor) in parameters}
        self._averages: dict[str, paddle.Tensor] = {}
        self._decay = decay
        self._warmup = warmup
        self._threads = threads
        self._in_place = fast_cpu and all(map(in_place.suits, self._weights.values()))
        self.own_keys = {key for key in self._weights if key.endswith(("._mean", "._variance"))}

    def begin(self) -> None:
        if not self._averages:
            self._averages = {key: tensor.detach().clone() for key, tensor in self._weights.items()}

    @paddle.no_grad()
    def step(self, step: int) -> None:
        decay = min(self._decay, (1 + step) / (10 + step)) if self._warmup else self._decay
        if self._in_place:
            in_place.approach(list(self._averages.values()), list(self._weights.values()), 1 - decay, self._threads)
        else:
            for average, weights in zip(self._averages.values(), self._weights.values(), strict=True):
                average.add_((weights - average).scale_(1 - decay))

    def state_dict(self) -> Tensors:
        return self._averages

    def set_state_dict(self, saved: Arrays) -> None:
        self.begin()
        for key, average in self._averages.items():
            assign(average, saved[key] if key in saved else self._weights[key].numpy())
