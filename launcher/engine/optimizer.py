"""Optimizers whose state is keyed by structured parameter name.

Paddle's own keys are numbered in the order in which layers were built, so under another order they
silently swap the moments.
"""

from collections.abc import Mapping

import numpy as np
import paddle

from psenet.configs.schema import TrainConfig
from psenet.launcher.runs.checkpoint import Arrays

_BETAS = {"beta1_pow_acc": 0.9, "beta2_pow_acc": 0.999}


def optimizer_slots(config: TrainConfig) -> tuple[str, ...]:
    if config.optimizer == "Adam":
        return ("moment1", "moment2", *_BETAS)
    return ("velocity",) if config.momentum else ()


class Optimizer:
    def __init__(self, parameters: Mapping[str, paddle.Tensor], config: TrainConfig) -> None:
        self._parameters, self._slots = parameters, optimizer_slots(config)
        decay = config.weight_decay
        if decay is None:
            decay = 5e-4 if config.optimizer == "SGD" else 0.0
        common = {"parameters": list(parameters.values()), "weight_decay": decay or None}
        if config.optimizer == "Adam":
            self._inner = paddle.optimizer.Adam(config.lr, *_BETAS.values(), **common)
        elif config.momentum:
            self._inner = paddle.optimizer.Momentum(config.lr, config.momentum, **common)
        else:
            self._inner = paddle.optimizer.SGD(config.lr, **common)

    def step(self, rate: float) -> None:
        self._inner.set_lr(rate)
        self._inner.step()

    def clear_gradients(self) -> None:
        self._inner.clear_grad(set_to_zero=False)  # frees them for the forward pass, when memory is scarcest

    def state(self) -> Arrays:
        tensors = self._inner.state_dict()
        return {
            f"{name}/{slot}": tensors[key].numpy()
            for name, parameter in self._parameters.items()
            for slot in self._slots
            if (key := f"{parameter.name}_{slot}_0") in tensors
        }

    def restore(self, state: Arrays) -> None:
        """Slots that `state` lacks start fresh, as after a change of optimizer or of `freeze_bn`."""
        tensors = {}
        for name, parameter in self._parameters.items():
            for slot in self._slots:
                array = state.get(f"{name}/{slot}")
                if array is None:
                    array = np.array([_BETAS[slot]]) if slot in _BETAS else np.zeros(parameter.shape)
                tensors[f"{parameter.name}_{slot}_0"] = paddle.to_tensor(array.astype(np.float32, copy=False))
        self._inner.set_state_dict(tensors)
