"""A cross-entropy on whether there is text at all, in which a small word counts as much as a large one.

Dice counts areas, so a lone digit is nothing beside a heading. It also has no slope in a crop without text, and little
at a mistake that the network is sure of. This term has all three, and leaves the edges of words to Dice.
"""

import paddle
from paddle.nn import functional as F

from psenet.models.pse.loss.dense import unpack_masks

#: In pixels. So much of a kernel's length counts as one find, and so does background of this area.
_FIND_LENGTH, _FIND_AREA = 24, 400
#: The background begins this many pixels from the text.
_MARGIN = 4
#: Added to a sample's finds, so that those of a nearly empty one do not outweigh the batch.
_SPARE_FINDS = 4


def presence_loss(logits: paddle.Tensor, masks: paddle.Tensor) -> paddle.Tensor:
    """The loss (N,) of logits (N, maps, h, w), for each find that the packed `masks` hold."""
    stride = masks.shape[2] // logits.shape[2]
    training, targets = unpack_masks(masks[:, :, stride // 2 :: stride, stride // 2 :: stride], logits.shape[1])
    text, kernel = targets[:, :1], targets[:, -1:]
    inside = training * kernel / _count_within(kernel, _FIND_LENGTH // 2 // stride).clip(min=1)
    outside = training * (_count_within(text, _MARGIN // stride) < 0.5).astype("float32") * (stride**2 / _FIND_AREA)
    errors = inside * F.softplus(-logits[:, :1]) + outside * F.softplus(logits[:, :1])
    return errors.sum([1, 2, 3]) / (inside.sum([1, 2, 3]) + _SPARE_FINDS)


def _count_within(mask: paddle.Tensor, reach: int) -> paddle.Tensor:
    side = 2 * reach + 1
    across = F.avg_pool2d(mask, (1, side), stride=1, padding=(0, reach), exclusive=False)
    return F.avg_pool2d(across, (side, 1), stride=1, padding=(reach, 0), exclusive=False) * side**2
