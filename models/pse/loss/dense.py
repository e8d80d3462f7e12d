"""The loss as expressions over all pixels, maps and samples. No value is read back from the device."""

import numpy as np
import paddle
from paddle.nn import functional as F

from psenet.models.ops.layers import upsample_like
from psenet.system.tensors import constant

NEGATIVES_PER_POSITIVE = 3
DICE_SMOOTHING = 0.002
#: A gap is what a square of this side cannot reach between kernels. It is about the height of a word.
GAP_PIXELS = 25
_BISECTIONS = 32  # narrows the logits' range to less than float32 resolves at its ends


def dice_and_iou(logits: paddle.Tensor, masks: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Each map's Dice loss (N, maps), and the IoU of the text and of the smallest kernel (N, 2)."""
    maps = logits.shape[1]
    training, targets = (planes.flatten(2) for planes in unpack_masks(masks, maps))
    logits = upsample_like(logits, masks).flatten(2)
    scores, text = logits.detach(), targets[:, :1]

    text_mask = _mine(scores[:, :1], text, training)
    kernel_mask = text * training
    mask = paddle.concat([text_mask] + [kernel_mask] * (maps - 1), axis=1)
    predicted, wanted = F.sigmoid(logits) * mask, targets * mask
    total = predicted.square().sum(-1) + wanted.sum(-1) + DICE_SMOOTHING
    dice = 1 - 2 * (predicted * wanted).sum(-1) / total

    ious = [_iou(scores[:, :1], text, training), _iou(scores[:, -1:], targets[:, -1:], kernel_mask)]
    return dice, paddle.concat(ious, axis=1)


def gap_loss(logits: paddle.Tensor, masks: paddle.Tensor) -> paddle.Tensor:
    """The smallest kernel's cross-entropy in the gaps (N,), divided by the area of the text and of the gaps."""
    training, targets = unpack_masks(masks, logits.shape[1])
    text, kernel = targets[:, :1], targets[:, -1:]
    closed = 1 - _dilate(1 - _dilate(kernel, outside=0), outside=1)
    gaps = closed * (1 - kernel) * training
    area = (text * training + gaps).sum([1, 2, 3]).clip(min=1)
    return (F.softplus(upsample_like(logits[:, -1:], masks)) * gaps).sum([1, 2, 3]) / area


def unpack_masks(masks: paddle.Tensor, maps: int) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Unpack uint8 (N, ceil((maps + 1) / 8), H, W), in which bit b is `1 << b % 8` of plane `b // 8`.

    Returns zeros and ones as float32: the training mask (N, 1, H, W) from bit 0, and from the other bits
    the targets (N, maps, H, W), which are the text and then the kernels from largest to smallest.
    """
    batch, _, height, width = masks.shape
    bits = constant(1 << np.arange(8, dtype=np.uint8).reshape(8, 1, 1))
    planes = paddle.bitwise_and(masks.unsqueeze(2), bits).reshape([batch, -1, height, width])
    planes = planes[:, : maps + 1].astype("bool").astype("float32")
    return planes[:, :1], planes[:, 1:]


def _dilate(mask: paddle.Tensor, outside: float) -> paddle.Tensor:
    padded = F.pad(mask, [GAP_PIXELS // 2] * 4, value=outside)
    return F.max_pool2d(F.max_pool2d(padded, (1, GAP_PIXELS), stride=1), (GAP_PIXELS, 1), stride=1)


def _mine(scores: paddle.Tensor, text: paddle.Tensor, training: paddle.Tensor) -> paddle.Tensor:
    """The text and the highest-scoring background, within the training mask. All are (N, 1, pixels)."""
    background = 1 - text
    positives = (text * training).sum(-1, keepdim=True)
    wanted = paddle.minimum(NEGATIVES_PER_POSITIVE * positives, background.sum(-1, keepdim=True))

    # `topk` would need each sample's count on the host. Bisection finds the same threshold by counting.
    lowest = scores.min(-1, keepdim=True)
    low, high = lowest, scores.max(-1, keepdim=True) + 1
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        enough = ((scores >= middle).astype("float32") * background).sum(-1, keepdim=True) >= wanted
        low, high = paddle.where(enough, middle, low), paddle.where(enough, high, middle)

    threshold = paddle.where(wanted > 0, low, lowest)
    return paddle.maximum((scores >= threshold).astype("float32"), text) * training


def _iou(scores: paddle.Tensor, target: paddle.Tensor, mask: paddle.Tensor) -> paddle.Tensor:
    """The mean (N, 1) of the foreground's and the background's IoU. An absent class counts as 0."""
    predicted = (scores > 0).astype("float32")
    hits = (predicted * target * mask).sum(-1)
    errors = ((predicted - target).abs() * mask).sum(-1)
    rejections = mask.sum(-1) - hits - errors
    return (hits / (hits + errors).clip(min=1) + rejections / (rejections + errors).clip(min=1)) / 2
