"""Any family's network, with the input and the output of a PaddleOCR detector.

PaddleOCR 2 wants Paddle 2's kind of graph, into which Paddle 3.3 cannot put `floor`, `minimum`, `sigmoid` or `tanh`.
This file and each family's `db_map` do without them.
"""

from collections.abc import Callable

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F

from psenet.models.preprocess import GRID, OFFSET, SCALE

#: PaddleOCR normalises as we do, but its channels are BGR, so blue gets the mean and the deviation of red.
_GAIN = SCALE / SCALE[::-1]
_SHIFT = OFFSET - OFFSET[::-1] * _GAIN

#: A family's `db_map`, with its config.
ToMap = Callable[[paddle.Tensor, paddle.Tensor], paddle.Tensor]
#: From an image's height and width, as float32 (2,), to its scale (1,). oneDNN cannot divide tensors without axes.
Zoom = Callable[[paddle.Tensor], paddle.Tensor]


class PaddleOCRDetector(nn.Layer):
    """Maps PaddleOCR's input (N, 3, H, W), with sides that are multiples of 32, to a probability map (N, 1, h, w).

    Its callers can either enlarge or shrink images, but not both, so `zoom` sets the scale here. They scale their
    boxes by the size of the map, whatever it is.
    """

    def __init__(self, network: nn.Layer, to_map: ToMap, zoom: Zoom) -> None:
        super().__init__()
        self.network, self._to_map, self._zoom = network, to_map, zoom

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        sides = paddle.shape(x)[2:].astype("float32")
        size = (sides * self._zoom(sides) / GRID + 0.5).astype("int32") * GRID
        x = F.interpolate(x, size, mode="bilinear")
        rgb = paddle.concat([x[:, 2:], x[:, 1:2], x[:, :1]], axis=1)
        logits = self.network(rgb * paddle.assign(_GAIN[np.newaxis]) + paddle.assign(_SHIFT[np.newaxis]))
        return self._to_map(logits, size)


def shrink_to(sides: paddle.Tensor, short_size: int) -> paddle.Tensor:
    return (short_size / sides.min(keepdim=True)).clip(max=1.0)


def fit_area(sides: paddle.Tensor, pixels: int, most: float) -> paddle.Tensor:
    return ((pixels / (sides[:1] * sides[1:])) ** 0.5).clip(max=most)


def sigmoid(x: paddle.Tensor) -> paddle.Tensor:
    return F.sigmoid(x) if paddle.framework.in_dynamic_or_pir_mode() else paddle.stanh(x, 0.5, 0.5) + 0.5
