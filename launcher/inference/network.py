"""The Paddle model as a function of arrays."""

import numpy as np
import paddle

from psenet.models.ops import tune
from psenet.models.ops.batch_norm import fold_batch_norm


class EagerNetwork:
    """Runs a folded and tuned copy of `model`, with the weights that it has now. `model` is left as it is."""

    def __init__(self, model: paddle.nn.Layer, device: str) -> None:
        self._model = tune(fold_batch_norm(model), device)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        with paddle.no_grad():
            return self._model(paddle.to_tensor(inputs)).numpy()
