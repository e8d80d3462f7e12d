"""What a step updates besides weights. Each part's `state` is its tensors, by their keys in `checkpoint.pdopt`."""

import re
from collections.abc import Mapping

import paddle

from psenet.configs.schema.training import TrainConfig
from psenet.errors import ConfigError

Tensors = Mapping[str, paddle.Tensor]

_WEIGHT_DECAYS = {"Adam": 0.0, "AdamW": 0.01, "SGD": 5e-4}


def build_optimizer(parameters: list[paddle.Tensor], config: TrainConfig) -> paddle.optimizer.Optimizer:
    decay = _WEIGHT_DECAYS[config.optimizer] if config.weight_decay is None else config.weight_decay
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
        # Paddle would make the slots at a parameter's first update, and until then leave restored ones out of a save.
        block = paddle.static.default_main_program().global_block()
        for group in inner._param_groups if isinstance(inner._param_groups[0], dict) else [inner._param_groups]:
            inner._create_accumulators(
                block, group if isinstance(group, dict) else [p for p in group if not p.stop_gradient]
            )

    def step(self, learning_rate: float) -> None:
        self._inner.set_lr(learning_rate)
        self._inner.step()

    def state(self) -> Tensors:
        state = {}
        for key, tensor in self._inner.state_dict().items():  # such as conv2d_3.w_0_moment1_0
            owners = [key[: gap.start()] for gap in re.finditer("_", key) if key[: gap.start()] in self._names]
            if owners:
                state[f"{self._names[owners[-1]]}/{key[len(owners[-1]) + 1 :].rpartition('_')[0]}"] = tensor
        return state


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

    def __init__(self, model: paddle.nn.Layer, decay: float) -> None:
        parameters = {id(parameter) for parameter in model.parameters()}
        self._weights = {key: tensor for key, tensor in model.state_dict().items() if id(tensor) in parameters}
        self._averages = {key: tensor.detach().clone() for key, tensor in self._weights.items()}
        self._decay = decay

    @paddle.no_grad()
    def update(self, step: int) -> None:
        decay = min(self._decay, (1 + step) / (10 + step))  # forget the initial weights quickly
        for key, average in self._averages.items():
            average.add_((self._weights[key] - average).scale_(1 - decay))

    def state(self) -> Tensors:
        return {f"{key}/ema": average for key, average in self._averages.items()}
