"""The Paddle model as a function of arrays."""

from collections.abc import Mapping

import numpy as np
import paddle

from psenet.configs.schema import ModelConfig
from psenet.models.network import PSENet
from psenet.models.network.folding import fold_batch_norm


class EagerNetwork:
    """Holds the weights under a checkpoint's keys, and runs a copy that has BatchNorm folded in."""

    def __init__(self, config: ModelConfig) -> None:
        self._model = PSENet(config)
        self._model.eval()
        self._folded: paddle.nn.Layer | None = None

    def tensors(self) -> dict[str, paddle.Tensor]:
        """The weights themselves. What is written to them before the next call takes effect."""
        self._folded = None
        return dict(self._model.state_dict())

    def load(self, weights: Mapping[str, np.ndarray]) -> None:
        tensors = self.tensors()
        for key, array in weights.items():
            tensors[key].set_value(array)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        if self._folded is None:
            self._folded = fold_batch_norm(self._model)
        with paddle.no_grad():
            return self._folded(paddle.to_tensor(inputs)).numpy()
