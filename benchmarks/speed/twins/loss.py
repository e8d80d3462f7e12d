"""PSENet's loss. All that follows from the labels alone is worked out beforehand, and there are no IoUs to log."""

import torch
from torch import Tensor
from torch.nn import functional as F

from psenet.configs.schema import HeadConfig

_NEGATIVES_PER_POSITIVE = 3
_DICE_SMOOTHING = 0.002
_GAP_PIXELS = 25


class Loss:
    def __init__(self, planes: Tensor, config: HeadConfig) -> None:
        """`planes` are float32 (N, 1 + maps, H, W): the training mask, the text and the kernels."""
        self._config = config
        self._training = planes[:, :1]
        self._text = planes[:, 1:2]
        self._inside = self._text * self._training
        self._kernels = planes[:, 2:] * self._inside
        self._background = [(text.flatten() == 0).nonzero()[:, 0] for text in self._text]
        self._negatives = [_NEGATIVES_PER_POSITIVE * int(inside.sum()) for inside in self._inside]
        smallest = planes[:, -1:]
        closed = 1 - _dilate(1 - _dilate(smallest, outside=0), outside=1)
        gaps = closed * (1 - smallest) * self._training
        self._gap_shares = gaps / (self._inside + gaps).sum((1, 2, 3), keepdim=True).clamp(min=1)

    def __call__(self, logits: Tensor) -> Tensor:
        logits = F.interpolate(logits.float().contiguous(), self._text.shape[2:], mode="bilinear")
        text, kernels = logits.split([1, logits.shape[1] - 1], dim=1)
        loss = self._config.loss_text.loss_weight * _dice(text, self._inside, self._mine(text.detach()))
        loss = loss + self._config.loss_kernel.loss_weight * _dice(kernels, self._kernels, self._inside)
        if weight := self._config.loss_kernel.gap_weight:
            loss = loss + weight * (F.softplus(kernels[:, -1:]) * self._gap_shares).sum() / len(logits)
        return loss

    def _mine(self, scores: Tensor) -> Tensor:
        """The text and the highest-scoring background, within the training mask."""
        thresholds = torch.full((len(scores), 1, 1, 1), -torch.inf)
        for index, places in enumerate(self._background):
            if wanted := min(self._negatives[index], len(places)):
                thresholds[index] = scores[index].take(places).kthvalue(len(places) - wanted + 1).values
        return torch.maximum(scores >= thresholds, self._text) * self._training


def _dice(logits: Tensor, wanted: Tensor, mask: Tensor) -> Tensor:
    predicted = logits.sigmoid() * mask
    total = predicted.square().sum((2, 3)) + wanted.sum((2, 3)) + _DICE_SMOOTHING
    return 1 - 2 * ((predicted * wanted).sum((2, 3)) / total).mean()


def _dilate(mask: Tensor, outside: float) -> Tensor:
    padded = F.pad(mask, [_GAP_PIXELS // 2] * 4, value=outside)
    return F.max_pool2d(F.max_pool2d(padded, (1, _GAP_PIXELS), stride=1), (_GAP_PIXELS, 1), stride=1)
