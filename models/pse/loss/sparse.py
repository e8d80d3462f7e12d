"""The loss and its gradient in NumPy and OpenCV, for CPUs.

Kernels count only within the text, and the text map only there and at the hard negatives. So the arithmetic
runs on a list of those pixels, a map at a time, and autograd keeps no full-size tensor.
"""

from typing import Any

import cv2
import numpy as np
import paddle

from psenet.models.pse.loss.dense import DICE_SMOOTHING, GAP_PIXELS, NEGATIVES_PER_POSITIVE

_STRIDE = 4
#: What one logit contributes, along an axis, to the eight upsampled pixels around it.
_FOOTPRINT = np.array([1, 3, 5, 7, 7, 5, 3, 1], np.float32) / 8


def applies(logits: paddle.Tensor, masks: paddle.Tensor) -> bool:
    return logits.place.is_cpu_place() and list(masks.shape[2:]) == [_STRIDE * n for n in logits.shape[2:]]


def dice_and_iou(logits: paddle.Tensor, masks: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Each map's Dice loss (N, maps), and the IoU of the text and of the smallest kernel (N, 2)."""
    samples = map(_evaluate, logits.numpy(), masks.numpy())
    dice, gradient, iou = (np.array(values, np.float32) for values in zip(*samples, strict=True))
    return _KnownGradient.apply(logits, dice, gradient), paddle.to_tensor(iou, place=logits.place)


def gap_loss(logits: paddle.Tensor, masks: paddle.Tensor) -> paddle.Tensor:
    """The smallest kernel's cross-entropy in the gaps (N,), divided by the area of the text and of the gaps."""
    samples = map(_evaluate_gaps, logits.numpy(), masks.numpy())
    loss, gradient = (np.array(values, np.float32)[:, None] for values in zip(*samples, strict=True))
    return _KnownGradient.apply(logits[:, -1:], loss, gradient)[:, 0]


class _KnownGradient(paddle.autograd.PyLayer):
    """Enters `values` (N, maps) into the graph, each with its `gradient` (h, w) for its own map of logits."""

    @staticmethod
    def forward(ctx: Any, logits: paddle.Tensor, values: np.ndarray, gradient: np.ndarray) -> paddle.Tensor:
        ctx.gradient = gradient
        return paddle.to_tensor(values, place=logits.place)

    @staticmethod
    def backward(ctx: Any, upstream: paddle.Tensor) -> paddle.Tensor:
        return paddle.to_tensor(ctx.gradient * upstream.numpy()[:, :, None, None], place=upstream.place)


def _evaluate(logits: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[float]]:
    """One sample's Dice losses (maps,), their gradients (maps, h, w) and its two IoUs."""
    if not np.isfinite(logits).all():  # even in a pixel that is masked out, as in the dense form
        return np.full(len(logits), np.nan), np.full_like(logits, np.nan), [0.0, 0.0]

    planes = masks.reshape(len(masks), -1)
    training, text = _bit(planes, 0), _bit(planes, 1)
    dice, gradient = np.empty(len(logits)), np.empty_like(logits)

    text_scores = _upsample(logits[0])
    pixels = np.flatnonzero(_mine(text_scores, text, training))
    dice[0], slopes = _dice(text_scores[pixels], text[pixels])
    gradient[0] = _pull_back(slopes, pixels, masks.shape[1:])

    pixels = np.flatnonzero(text & training)
    planes = planes.take(pixels, axis=1)
    for index in range(1, len(logits)):
        scores, kernel = _upsample(logits[index])[pixels], _bit(planes, index + 1)
        dice[index], slopes = _dice(scores, kernel)
        gradient[index] = _pull_back(slopes, pixels, masks.shape[1:])

    return dice, gradient, [_iou((text_scores > 0)[training], text[training]), _iou(scores > 0, kernel)]


def _evaluate_gaps(logits: np.ndarray, masks: np.ndarray) -> tuple[float, np.ndarray]:
    """One sample's gap loss, and its gradient (h, w) for the smallest kernel."""
    training, text, kernel = (_bit(masks, bit) for bit in (0, 1, len(logits)))
    square = np.ones((GAP_PIXELS, GAP_PIXELS), np.uint8)
    closed = cv2.morphologyEx(kernel.view(np.uint8), cv2.MORPH_CLOSE, square, borderValue=0)
    pixels = np.flatnonzero((closed > kernel) & training)
    area = max(int(np.count_nonzero(text & training)) + len(pixels), 1)
    scores = _upsample(logits[-1])[pixels]
    return float(np.logaddexp(0, scores).sum()) / area, _pull_back(_sigmoid(scores) / area, pixels, masks.shape[1:])


def _sigmoid(scores: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-scores.clip(min=-30)))  # clipped against overflow and slow denormals


def _bit(planes: np.ndarray, bit: int) -> np.ndarray:
    return planes[bit // 8] & (1 << bit % 8) != 0


def _upsample(logits: np.ndarray) -> np.ndarray:
    """From (h, w) to the flattened pixels at full size."""
    return cv2.resize(logits, None, fx=_STRIDE, fy=_STRIDE).ravel()


def _pull_back(slopes: np.ndarray, pixels: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """The transpose of `_upsample(logits)[pixels]`: from slopes at those pixels to a gradient (h, w)."""
    full = np.zeros(size, np.float32)
    full.ravel()[pixels] = slopes
    # Upsampling repeats the outermost logits, and reflecting the border hands them that extra share.
    spread = cv2.sepFilter2D(full, -1, _FOOTPRINT, _FOOTPRINT, anchor=(2, 2), borderType=cv2.BORDER_REFLECT)
    return spread[::_STRIDE, ::_STRIDE]


def _mine(scores: np.ndarray, text: np.ndarray, training: np.ndarray) -> np.ndarray:
    """The text and the highest-scoring background, within the training mask."""
    background = scores[~text]
    wanted = min(NEGATIVES_PER_POSITIVE * int(np.count_nonzero(text & training)), len(background))
    if wanted == 0:
        return training
    background.partition(-wanted)
    return ((scores >= background[-wanted]) | text) & training


def _dice(scores: np.ndarray, target: np.ndarray) -> tuple[float, np.ndarray]:
    """The Dice loss of logits (n,) against a boolean target (n,), and its slope for each logit."""
    predicted, wanted = _sigmoid(scores), target.astype(np.float32)
    total = float(np.square(predicted).sum()) + int(np.count_nonzero(target)) + DICE_SMOOTHING
    agreement = 2 * float((predicted * wanted).sum()) / total
    return 1 - agreement, (agreement * predicted - wanted) * predicted * (1 - predicted) * (2 / total)


def _iou(predicted: np.ndarray, target: np.ndarray) -> float:
    """The mean of the foreground's and the background's IoU. An absent class counts as 0."""
    hits, errors = int(np.count_nonzero(predicted & target)), int(np.count_nonzero(predicted ^ target))
    rejections = len(target) - hits - errors
    return (hits / max(hits + errors, 1) + rejections / max(rejections + errors, 1)) / 2
