"""From a photograph to the network's input. Only `normalise` imports Paddle, so exported models share the rest."""

from typing import TYPE_CHECKING

import cv2
import numpy as np

if TYPE_CHECKING:
    import paddle

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

#: ImageNet normalisation of 8-bit RGB as `value * SCALE + OFFSET`. Both are float32 (3, 1, 1).
SCALE = (1 / (255 * np.array(IMAGENET_STD))).astype(np.float32).reshape(3, 1, 1)
OFFSET = (-np.array(IMAGENET_MEAN) / IMAGENET_STD).astype(np.float32).reshape(3, 1, 1)

#: The stride of a backbone's coarsest map.
GRID = 32


def resize_for_test(image: np.ndarray, short_size: int) -> np.ndarray:
    """Scale a uint8 (H, W, 3) image's short side to `short_size`, and stretch both up to a multiple of 32."""
    scale = short_size / min(image.shape[:2])
    height, width = (int(side * scale + 0.5) for side in image.shape[:2])
    return cv2.resize(image, (width + -width % GRID, height + -height % GRID))


def to_input(image: np.ndarray) -> np.ndarray:
    """Turn a uint8 (H, W, 3) RGB image into a normalised float32 (1, 3, H, W) batch."""
    planes = image.transpose(2, 0, 1).astype(np.float32, order="C")
    planes *= SCALE
    planes += OFFSET
    return planes[np.newaxis]


def normalise(images: "paddle.Tensor") -> "paddle.Tensor":
    """Turn uint8 (N, H, W, 3) RGB into normalised float32 (N, 3, H, W). Batches travel to the device as bytes."""
    from psenet.system.tensors import constant, from_array

    if images.place.is_cpu_place():  # NumPy transposes and broadcasts several times as fast as Paddle here
        return from_array(np.concatenate([to_input(image) for image in images.numpy()]))
    planes = images.astype("float32").transpose([0, 3, 1, 2])
    return planes * constant(SCALE) + constant(OFFSET)
