"""The Paddle model as a function of arrays."""

from collections.abc import Mapping

import numpy as np
import paddle

from psenet.configs.schema import ModelConfig
from psenet.models.network import PSENet


class EagerNetwork:
    def __init__(self, config: ModelConfig) -> None:
        self._model = PSENet(config)
        self._model.eval()

    def tensors(self) -> dict[str, paddle.Tensor]:
        return dict(self._model.state_dict())

    def load(self, weights: Mapping[str, np.ndarray]) -> None:
        tensors = self.tensors()
        for key, array in weights.items():
            tensors[key].set_value(array)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        with paddle.no_grad():
            return self._model(paddle.to_tensor(inputs)).numpy()
