"""Optional parts of a step that carry state of their own: loss scaling, and the moving average."""

from collections.abc import Mapping

import numpy as np
import paddle

from psenet.launcher.runs.checkpoint import Arrays


class LossScaler:
    """Keeps float16 gradients in range. It uses the step's one finiteness check, and so reads nothing back."""

    _KEY = "amp/scaler"
    _GROWTH_INTERVAL = 2000

    def __init__(self) -> None:
        self.scale, self._good_steps = 2.0**15, 0

    def update(self, overflowed: bool) -> None:
        self._good_steps = 0 if overflowed else self._good_steps + 1
        if overflowed:
            self.scale /= 2
        elif self._good_steps == self._GROWTH_INTERVAL:
            self.scale, self._good_steps = self.scale * 2, 0

    def state(self) -> Arrays:
        return {self._KEY: np.array([self.scale, self._good_steps])}

    def restore(self, state: Arrays) -> None:
        if self._KEY in state:
            self.scale, self._good_steps = float(state[self._KEY][0]), int(state[self._KEY][1])


class MovingAverage:
    """Of all weights, with the BatchNorm statistics."""

    def __init__(self, weights: Mapping[str, paddle.Tensor], decay: float) -> None:
        self._weights, self._decay = weights, decay
        self._averages = {key: tensor.detach().clone() for key, tensor in weights.items()}

    @paddle.no_grad()
    def update(self, step: int) -> None:
        decay = min(self._decay, (1 + step) / (10 + step))  # forget the initial weights quickly
        for key, average in self._averages.items():
            average.add_((self._weights[key] - average).scale_(1 - decay))

    def state(self) -> Arrays:
        return {f"{key}/ema": average.numpy() for key, average in self._averages.items()}

    def restore(self, state: Arrays) -> None:
        for key, average in self._averages.items():
            if (saved := state.get(f"{key}/ema")) is not None:
                average.set_value(saved)
