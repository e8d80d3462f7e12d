"""What a step updates besides weights. Each part's `state` is its tensors, by their keys in `checkpoint.pdopt`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import paddle

from psenet.configs.schema.training import TrainConfig
from psenet.errors import ConfigError
from psenet.launcher.engine import in_place, muon

Tensors = Mapping[str, paddle.Tensor]

_WEIGHT_DECAYS = {"Adam": 0.0, "AdamW": 0.01, "Muon": 0.0, "SGD": 5e-4}


def build_optimizer(parameters: Tensors, config: TrainConfig, threads: int = 1) -> "Optimizer | Muon":
    if config.optimizer == "Muon":
        return Muon(config, parameters, threads)
    plain = all(
        in_place.suits(parameter)
        and parameter.regularizer is None
        and parameter.optimize_attr.get("learning_rate", 1) == 1
        for parameter in parameters.values()
    )
    if plain:
        return InPlaceOptimizer(config, parameters, threads)
    return Optimizer(paddle_optimizer(list(parameters.values()), config), parameters)


def _weight_decay(config: TrainConfig) -> float:
    return _WEIGHT_DECAYS[config.optimizer] if config.weight_decay is None else config.weight_decay


def paddle_optimizer(parameters: list[paddle.Tensor], config: TrainConfig) -> paddle.optimizer.Optimizer:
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
    """Any of Paddle's, with its state keyed `<parameter>/<slot>`.

    Paddle's own keys are numbered in the order in which layers were built, so under another order they
    silently swap the moments.
    """

    def __init__(self, inner: paddle.optimizer.Optimizer, parameters: Tensors) -> None:
        usable = isinstance(inner, paddle.optimizer.Optimizer) and not isinstance(inner, paddle.optimizer.LBFGS)
        if not usable or "LR_Scheduler" in inner.state_dict():
            raise ConfigError(
                f"build_optimizer returned a {type(inner).__name__} that cannot be used. Return one of "
                "paddle.optimizer other than LBFGS, with the plain number that it is given as its learning rate. "
                "train_cfg.schedule changes that."
            )
        self._inner, self._names = inner, {parameter.name: name for name, parameter in parameters.items()}
        self._parameters = parameters
        # Paddle would make the slots at a parameter's first update, and until then leave restored ones out of a save.
        inner.helper = paddle.base.layer_helper.LayerHelper(type(inner).__name__)  # Paddle 2.6 has none before a step
        block = paddle.static.default_main_program().global_block()
        for group in inner._param_groups if isinstance(inner._param_groups[0], dict) else [inner._param_groups]:
            inner._create_accumulators(
                block, group if isinstance(group, dict) else [p for p in group if not p.stop_gradient]
            )

    def step(self, learning_rate: float, scale: float) -> None:
        """Update the parameters that have a gradient, which counts `scale` times."""
        for parameter in self._parameters.values() if scale != 1 else ():
            if parameter.grad is not None:
                parameter.grad.detach().scale_(scale)
        self._inner.set_lr(learning_rate)
        self._inner.step()

    def state(self) -> Tensors:
        state = {}
        for key, tensor in self._inner.state_dict().items():  # such as conv2d_3.w_0_moment1_0
            owners = [key[: gap.start()] for gap in re.finditer("_", key) if key[: gap.start()] in self._names]
            if owners:
                state[f"{self._names[owners[-1]]}/{key[len(owners[-1]) + 1 :].rpartition('_')[0]}"] = tensor
        return state


class InPlaceOptimizer(Optimizer):
    """For float32 parameters on a CPU. Paddle's optimizer holds the state, and `in_place` computes."""

    def __init__(self, config: TrainConfig, parameters: Tensors, threads: int) -> None:
        super().__init__(paddle_optimizer(list(parameters.values()), config), parameters)
        self._decay, self._threads, state = _weight_decay(config), threads, self.state()
        self._rule: Callable[..., None] = in_place.sgd
        slots: tuple[str, ...] = ()
        if config.optimizer != "SGD":
            self._rule = partial(in_place.adam, decoupled=config.optimizer == "AdamW")
            slots = "moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc"
        elif config.momentum:
            self._rule, slots = partial(in_place.momentum, momentum=config.momentum), ("velocity",)
        self._slots = {name: [state[f"{name}/{slot}"] for slot in slots] for name in parameters}

    def step(self, learning_rate: float, scale: float) -> None:
        groups = (
            (parameter, in_place.dense_float32(gradient), *self._slots[name])
            for name, parameter in self._parameters.items()
            if (gradient := parameter.grad) is not None and not parameter.stop_gradient
        )
        in_place.apply(partial(self._rule, rate=learning_rate, scale=scale, decay=self._decay), groups, self._threads)


class Muon:
    """`muon` for the matrices and filters, and AdamW for the rest."""

    def __init__(self, config: TrainConfig, parameters: Tensors, threads: int) -> None:
        matrices = {name: tensor for name, tensor in parameters.items() if muon.suits(tensor)}
        decay = _weight_decay(config)
        self._parts: list[Optimizer | Muon | muon.Matrices] = [muon.Matrices(matrices, decay)]
        if rest := {name: tensor for name, tensor in parameters.items() if name not in matrices}:
            self._parts.append(build_optimizer(rest, replace(config, optimizer="AdamW", weight_decay=decay), threads))

    def step(self, learning_rate: float, scale: float) -> None:
        for part in self._parts:
            part.step(learning_rate, scale)

    def state(self) -> Tensors:
        return {key: tensor for part in self._parts for key, tensor in part.state().items()}


class LossScaler:
    """Keeps float16 gradients in range. It uses the step's one finiteness check, and so reads nothing back."""

    _GROWTH_INTERVAL = 2000

    def __init__(self) -> None:
        #: The scale, and the steps since it last changed.
        self._values = paddle.to_tensor([2.0**15, 0], "float64", paddle.CPUPlace())

    @property
    def scale(self) -> float:
        return float(self._values.numpy()[0])

    def update(self, overflowed: bool) -> None:
        scale, good_steps = self._values.numpy().tolist()
        good_steps += 1
        if overflowed or good_steps == self._GROWTH_INTERVAL:
            scale, good_steps = scale * (0.5 if overflowed else 2), 0
        self._values = paddle.to_tensor([scale, good_steps], "float64", paddle.CPUPlace())

    def state(self) -> Tensors:
        return {"amp/scaler": self._values}


class MovingAverage:
    """Of all parameters, among which Paddle counts the BatchNorm statistics."""

    def __init__(self, model: paddle.nn.Layer, decay: float, threads: int = 1) -> None:
        parameters = {id(parameter) for parameter in model.parameters()}
        self._weights = {key: tensor for key, tensor in model.state_dict().items() if id(tensor) in parameters}
        self._averages = {key: tensor.detach().clone() for key, tensor in self._weights.items()}
        self._decay, self._threads = decay, threads
        self._in_place = all(map(in_place.suits, self._weights.values()))

    @paddle.no_grad()
    def update(self, step: int) -> None:
        decay = min(self._decay, (1 + step) / (10 + step))  # forget the initial weights quickly
        pairs = zip(self._averages.values(), self._weights.values(), strict=True)
        if self._in_place:
            in_place.apply(partial(in_place.approach, share=1 - decay), pairs, self._threads)
        else:
            for average, weights in pairs:
                average.add_((weights - average).scale_(1 - decay))

    def state(self) -> Tensors:
        return {f"{key}/ema": average for key, average in self._averages.items()}
