"""PSENet's loss: Dice on the text with hard negative mining, and Dice on each kernel within the text.

Dice counts areas, so it hardly minds a thin bridge between two words, which costs both of them. `gap_weight` adds
a cross-entropy on the pixels that lie between neighbouring kernels.

The loss has two forms, which tests hold to each other. `dense` is the definition, as tensor expressions that never
wait for the device. `sparse` is for CPUs, and visits only the pixels that count.
"""

from typing import NamedTuple

import paddle

from psenet.configs.schema import HeadConfig
from psenet.models.pse.loss import dense, sparse
from psenet.models.pse.loss.presence import presence_loss


class Losses(NamedTuple):
    """Float32 (N,) tensors. Minimise the mean of `text + kernels`: their weights are included."""

    text: paddle.Tensor
    kernels: paddle.Tensor
    iou_text: paddle.Tensor
    iou_kernel: paddle.Tensor


def pse_loss(logits: paddle.Tensor, masks: paddle.Tensor, config: HeadConfig) -> Losses:
    """Compare logits (N, maps, h, w) at any stride with full-size masks, packed as `unpack_masks` describes.

    A sample with a NaN among its logits gets a NaN loss.
    """
    form = sparse if sparse.applies(logits, masks) else dense
    logits = logits.astype("float32")
    dice, iou = form.dice_and_iou(logits, masks)
    text = dice[:, 0] * config.loss_text.loss_weight
    if config.loss_text.presence_weight:
        text = text + presence_loss(logits, masks) * config.loss_text.presence_weight
    kernels = dice[:, 1:].mean(axis=1) * config.loss_kernel.loss_weight
    if config.loss_kernel.gap_weight:
        kernels = kernels + form.gap_loss(logits, masks) * config.loss_kernel.gap_weight
    return Losses(text, kernels, iou_text=iou[:, 0], iou_kernel=iou[:, 1])
