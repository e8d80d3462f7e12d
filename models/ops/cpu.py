"""The fast forms of `ops.layers` for a CPU. They fix sizes, so they serve eager mode and no exported graph."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F

from psenet.models import bilinear
from psenet.models.ops import winograd
from psenet.models.ops.layers import Conv, PyramidConv, ReLU, ResNetConv, Upsample


class WinogradConv(Conv):
    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return _convolve_3x3(x, self.weight, self.bias) if self.is_dense_3x3 else super().forward(x)


class WinogradResNetConv(ResNetConv):
    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        fast = self.is_dense_3x3 and not self.training
        return _convolve_3x3(x, self.weight, self.bias) if fast else super().forward(x)


class InPlaceReLU(ReLU):
    """Each freed temporary would leave a hole in the heap."""

    def forward(self, x: paddle.Tensor, plus: paddle.Tensor | None = None) -> paddle.Tensor:
        return F.relu_(x if plus is None else x.add_(plus))


class MatrixUpsample(Upsample):
    """Bilinear upsampling is linear and separable, so two matrix products do it."""

    def forward(self, x: paddle.Tensor, like: paddle.Tensor) -> paddle.Tensor:
        wide = _Resampling.apply(x, _matrix(x.shape[3], like.shape[3]), 3)
        return _Resampling.apply(wide, _matrix(x.shape[2], like.shape[2]), 2)


class ConvByLevel(PyramidConv):
    """Upsampling and convolving are both linear, so they can swap places.

    This mixes a coarse level's channels for each of the nine taps at its own resolution, then upsamples, shifts and
    adds. That takes the same weights and a fraction of the arithmetic, and the joined tensor is never built.
    """

    def forward(self, levels: Sequence[paddle.Tensor]) -> paddle.Tensor:
        finest, *coarser = levels
        finest_weight, *coarser_weights = paddle.split(self.weight, len(levels), axis=1)
        batch, _, height, width = finest.shape
        # The bias joins the last product as a row of its own, since Paddle broadcasts slowly on a CPU.
        bias = self.bias.reshape([1, -1, 1, 1]).expand([batch, -1, 1, width])
        shifts = (_shifted(level.shape[2], height) for level in coarser)
        rows = paddle.concat([paddle.ones([height, 1]), *shifts], axis=1)
        widened = (_widen(level, weight, width) for level, weight in zip(coarser, coarser_weights, strict=True))
        coarse = _Resampling.apply(paddle.concat([bias, *widened], axis=2), rows, 2)
        return _convolve_3x3(finest, finest_weight).add_(coarse)


FAST_FORMS: dict[type[nn.Layer], type[nn.Layer]] = {
    Conv: WinogradConv,
    ResNetConv: WinogradResNetConv,
    ReLU: InPlaceReLU,
    Upsample: MatrixUpsample,
    PyramidConv: ConvByLevel,
}


def _convolve_3x3(x: paddle.Tensor, weight: paddle.Tensor, bias: paddle.Tensor | None = None) -> paddle.Tensor:
    """A convolution that keeps the size, in whichever form is faster."""
    if not winograd.pays(x, weight):
        return F.conv2d(x, weight, bias, padding=1)
    y = winograd.convolve(x, weight)
    return y if bias is None else y + bias.reshape([-1, 1, 1])


def _widen(level: paddle.Tensor, weight: paddle.Tensor, width: int) -> paddle.Tensor:
    """Convolve and upsample (N, C, h, w) along the width. The rows of taps are stacked: (N, outputs, 3 h, width)."""
    batch, channels, h, w = level.shape
    columns = weight.transpose([3, 0, 2, 1]).reshape([3, -1, channels, 1, 1]).unbind()  # a 1x1 convolution each
    mixed = paddle.concat([F.conv2d(level, column).reshape([batch, -1, 3 * h, w]) for column in columns], axis=3)
    return _Resampling.apply(mixed, _shifted(w, width), 3)


@lru_cache(maxsize=64)
def _shifted(source: int, target: int) -> paddle.Tensor:
    """The (target, 3 source) matrix that upsamples three taps along an axis, and adds them at -1, 0 and 1."""
    padded = np.pad(bilinear.matrix(source, target), ((1, 1), (0, 0)))
    return paddle.to_tensor(np.hstack([padded[:-2], padded[1:-1], padded[2:]]), place=paddle.CPUPlace())


class _Resampling(paddle.autograd.PyLayer):
    """Applies a constant (target, source) `matrix` along the height (2) or the width (3) of `x`.

    A bare `matmul` would keep `x` until the backward pass, for the gradient of a matrix that has none.
    """

    @staticmethod
    def forward(ctx: Any, x: paddle.Tensor, matrix: paddle.Tensor, axis: int) -> paddle.Tensor:
        ctx.matrix, ctx.axis = matrix, axis
        return paddle.matmul(matrix, x) if axis == 2 else paddle.matmul(x, matrix, transpose_y=True)

    @staticmethod
    def backward(ctx: Any, upstream: paddle.Tensor) -> tuple[paddle.Tensor, None]:
        if ctx.axis == 2:
            return paddle.matmul(ctx.matrix, upstream, transpose_x=True), None
        return paddle.matmul(upstream, ctx.matrix), None


@lru_cache(maxsize=64)
def _matrix(source: int, target: int) -> paddle.Tensor:
    return paddle.to_tensor(bilinear.matrix(source, target), place=paddle.CPUPlace())
