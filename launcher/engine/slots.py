"""The state of one of Paddle's optimizers, keyed `<parameter>/<slot>`.

Paddle's own keys are numbered in the order in which layers were built, so under another order they silently swap the
moments. And it makes a slot only at a parameter's first update, until which it leaves a restored one out of a save.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import paddle


class Slots:
    def __init__(self, optimizer: paddle.optimizer.Optimizer, parameters: Mapping[str, paddle.Tensor]) -> None:
        self._optimizer = optimizer
        self._names = {parameter.name: name for name, parameter in parameters.items()}

    def tensors(self) -> dict[str, paddle.Tensor]:
        """A parameter of 16 bits may have a master copy of 32, to which its other slots then belong."""
        masters = getattr(self._optimizer, "_master_weights", {})
        names = self._names | {master.name: self._names[owner] for owner, master in masters.items()}
        tensors = {f"{self._names[owner]}/master_weight": master for owner, master in masters.items()}
        for slot, by_owner in self._optimizer._accumulators.items():
            tensors |= {f"{names[owner]}/{slot}": tensor for owner, tensor in by_owner.items()}
        return tensors

    def make(self, keys: Iterable[str]) -> dict[str, paddle.Tensor]:
        """Make all slots of the parameters that these keys name, as their first update would. Returns `tensors`."""
        optimizer = self._optimizer
        wanted = {key.rpartition("/")[0] for key in keys}
        for group in _groups(optimizer):
            members = [parameter for parameter in group["params"] if self._names[parameter.name] in wanted]
            make_slots(optimizer, group | {"params": members} if _has_groups(optimizer) else members)
        return self.tensors()

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        for key, tensor in self.make(saved).items():
            if key in saved:
                assign(tensor, saved[key])


def make_slots(optimizer: paddle.optimizer.Optimizer, parameters: list[paddle.Tensor] | dict) -> None:
    """Those that these parameters, or this group's, still lack."""
    optimizer.helper = paddle.base.layer_helper.LayerHelper(type(optimizer).__name__)  # Paddle 2.6 has none yet
    optimizer._create_accumulators(paddle.static.default_main_program().global_block(), parameters)


def parameters_of(optimizer: paddle.optimizer.Optimizer) -> list[paddle.Tensor]:
    return [parameter for group in _groups(optimizer) for parameter in group["params"]]


def assign(tensor: paddle.Tensor, array: np.ndarray) -> None:
    """It takes the tensor's type, and its shape if that has as many values."""
    array = array.reshape(tensor.shape)
    if paddle.base.framework.convert_np_dtype_to_dtype_(array.dtype) != tensor.dtype:
        array = paddle.to_tensor(array, place=paddle.CPUPlace()).astype(tensor.dtype).numpy()
    tensor.set_value(array)


def _has_groups(optimizer: paddle.optimizer.Optimizer) -> bool:
    return isinstance(optimizer._param_groups[0], dict)


def _groups(optimizer: paddle.optimizer.Optimizer) -> list[dict]:
    return optimizer._param_groups if _has_groups(optimizer) else [{"params": optimizer._param_groups}]
