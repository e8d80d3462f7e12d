"""Bilinear upsampling. It is linear and separable, so on a CPU two matrix products do it fastest."""

from functools import lru_cache

import paddle
from paddle.nn import functional as F

from psenet.models import bilinear


def eager_on_cpu(x: paddle.Tensor) -> bool:
    """Whether the forms tuned for CPUs apply. They fix the sizes, which an exported graph leaves open."""
    return paddle.in_dynamic_mode() and x.place.is_cpu_place()


def upsample_like(x: paddle.Tensor, like: paddle.Tensor) -> paddle.Tensor:
    """Resize `x` (N, C, h, w) to the height and width of `like` (N, any, H, W)."""
    if eager_on_cpu(x):
        wide = paddle.matmul(x, _matrix(x.shape[3], like.shape[3]), transpose_y=True)
        return paddle.matmul(_matrix(x.shape[2], like.shape[2]), wide)
    # A shape held in a tensor would be read back from a GPU, so only a graph gets one.
    size = like.shape[2:] if paddle.in_dynamic_mode() else paddle.shape(like)[2:]
    return F.interpolate(x, size=size, mode="bilinear", align_corners=False)


@lru_cache(maxsize=64)
def _matrix(source: int, target: int) -> paddle.Tensor:
    return paddle.to_tensor(bilinear.matrix(source, target), place=paddle.CPUPlace())
