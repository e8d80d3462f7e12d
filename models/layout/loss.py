"""The loss of the direction's maps. That of the lines is PSENet's own."""

import math

import paddle
from paddle.nn import functional as F

from psenet.models.layout import ANGLES

_WEIGHT = 0.35


def up_loss(up: paddle.Tensor, angles: paddle.Tensor) -> paddle.Tensor:
    """The squared error (N,) of vectors (N, 2, h, w) at the words of uint8 `angles` (N, 1, H, W).

    That makes a vector the mean of the directions that are likely, so the vectors of a page can be summed as votes.
    """
    steps = F.interpolate(angles.astype("float32"), size=up.shape[2:], mode="nearest")
    known = steps.clip(max=1)
    radians = (steps - 1) * (math.tau / ANGLES)
    errors = (up.astype("float32") - paddle.concat([radians.cos(), radians.sin()], axis=1)).square() * known
    return _WEIGHT * errors.sum([1, 2, 3]) / known.sum([1, 2, 3]).clip(min=1)
