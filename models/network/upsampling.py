"""Bilinear upsampling. It is linear and separable, so on a CPU two matrix products do it fastest."""

from functools import lru_cache
from typing import Any

import paddle
from paddle.nn import functional as F

from psenet.models import bilinear


def eager_on_cpu(x: paddle.Tensor) -> bool:
    """Whether the forms tuned for CPUs apply. They fix the sizes, which an exported graph leaves open."""
    return paddle.in_dynamic_mode() and x.place.is_cpu_place()


def upsample_like(x: paddle.Tensor, like: paddle.Tensor) -> paddle.Tensor:
    """Resize `x` (N, C, h, w) to the height and width of `like` (N, any, H, W)."""
    if eager_on_cpu(x):
        wide = resample(x, _matrix(x.shape[3], like.shape[3]), axis=3)
        return resample(wide, _matrix(x.shape[2], like.shape[2]), axis=2)
    # A shape held in a tensor would be read back from a GPU, so only a graph gets one.
    size = like.shape[2:] if paddle.in_dynamic_mode() else paddle.shape(like)[2:]
    return F.interpolate(x, size=size, mode="bilinear", align_corners=False)


def resample(x: paddle.Tensor, matrix: paddle.Tensor, axis: int) -> paddle.Tensor:
    """Apply a constant (target, source) `matrix` along the height (2) or the width (3) of `x`."""
    return _Resampling.apply(x, matrix, axis)


class _Resampling(paddle.autograd.PyLayer):
    """A bare `matmul` would keep `x` until the backward pass, for the gradient of a matrix that has none."""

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
