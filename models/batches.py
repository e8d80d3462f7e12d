"""Batches travel as bytes, and become floats only on the device that trains on them."""

import numpy as np
import paddle

from psenet.models.preprocess import OFFSET, SCALE, to_input


def normalise(images: paddle.Tensor) -> paddle.Tensor:
    """Turn uint8 (N, H, W, 3) RGB images into normalised float32 (N, 3, H, W)."""
    if images.place.is_cpu_place():  # NumPy transposes and broadcasts several times as fast as Paddle here
        return paddle.to_tensor(np.concatenate([to_input(image) for image in images.numpy()]))
    planes = images.astype("float32").transpose([0, 3, 1, 2])
    return planes * paddle.to_tensor(SCALE) + paddle.to_tensor(OFFSET)


def unpack_masks(masks: paddle.Tensor, maps: int) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Unpack uint8 (N, ceil((maps + 1) / 8), H, W), in which bit b is `1 << b % 8` of plane `b // 8`.

    Returns zeros and ones as float32: the training mask (N, 1, H, W) from bit 0, and from the other bits
    the targets (N, maps, H, W), which are the text and then the kernels from largest to smallest.
    """
    batch, _, height, width = masks.shape
    bits = paddle.to_tensor(1 << np.arange(8, dtype=np.uint8)).reshape([8, 1, 1])
    planes = paddle.bitwise_and(masks.unsqueeze(2), bits).reshape([batch, -1, height, width])
    planes = planes[:, : maps + 1].astype("bool").astype("float32")
    return planes[:, :1], planes[:, 1:]
