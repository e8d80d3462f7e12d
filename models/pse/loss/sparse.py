"""The loss and its gradient in NumPy and OpenCV, for CPUs.

Kernels count only within the text, and the text map only there and at the hard negatives. So the arithmetic
runs on the cells that hold such pixels, and autograd keeps no full-size tensor.
"""

import math
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
import paddle

from psenet.models import bilinear
from psenet.models.pse.loss.dense import DICE_SMOOTHING, GAP_PIXELS, NEGATIVES_PER_POSITIVE

#: For each stride, what a logit and its two neighbours along an axis contribute to the upsampled pixels that lie on it.
_SHARES = {stride: bilinear.matrix(3, 3 * stride)[stride : 2 * stride].T for stride in (2, 4)}
_UPSAMPLING = {stride: np.kron(shares, shares) for stride, shares in _SHARES.items()}


def applies(logits: paddle.Tensor, masks: paddle.Tensor) -> bool:
    sizes = [[stride * side for side in logits.shape[2:]] for stride in _UPSAMPLING]
    return logits.place.is_cpu_place() and list(masks.shape[2:]) in sizes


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


class _Cells:
    """The cells of pixels, one for each of the `logits`, in which a boolean mask (H, W) has any pixel.

    Their pixels are listed cell by cell, and `counted` says which of them are in the mask.
    """

    def __init__(self, mask: np.ndarray, logits: np.ndarray) -> None:
        self._size = height, width = logits.shape[-2:]
        self._stride = stride = len(mask) // height
        self._upsampling = _UPSAMPLING[stride]
        rows, columns = np.nonzero(self._rows(mask).reshape(height, stride, width).any(axis=1))
        self._places = (rows * stride * width + columns)[:, None] + np.arange(stride) * width
        self._around = _neighbourhoods(height, width).take(rows * width + columns, axis=0)
        self.counted = self.pick(mask)

    def pick(self, planes: np.ndarray) -> np.ndarray:
        """From bytes or booleans (..., H, W) to those of the cells (..., pixels)."""
        return self._rows(planes).take(self._places.ravel(), axis=-1).view(planes.dtype)

    def upsample(self, logits: np.ndarray) -> np.ndarray:
        """From (maps, h, w) to (maps, pixels)."""
        around = logits.reshape(len(logits), -1).take(self._around, axis=1)
        return (around @ self._upsampling).reshape(len(logits), -1)

    def pull_back(self, slopes: np.ndarray) -> np.ndarray:
        """The transpose of `upsample`."""
        shares = slopes.reshape(len(slopes), len(self._around), self._stride**2) @ self._upsampling.T
        sums = [np.bincount(self._around.ravel(), share.ravel(), math.prod(self._size)) for share in shares]
        return np.array(sums, np.float32).reshape(-1, *self._size)

    def _rows(self, planes: np.ndarray) -> np.ndarray:
        """Each row of a cell as one number."""
        return planes.reshape(*planes.shape[:-2], -1).view(f"u{self._stride}")


@lru_cache(maxsize=4)
def _neighbourhoods(height: int, width: int) -> np.ndarray:
    """The places (h * w, 9) of each logit and those around it. Upsampling repeats the outermost."""
    places = np.pad(np.arange(height * width).reshape(height, width), 1, mode="edge")
    return np.lib.stride_tricks.sliding_window_view(places, (3, 3)).reshape(-1, 9)


def _evaluate(logits: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[float]]:
    """One sample's Dice losses (maps,), their gradients (maps, h, w) and its two IoUs."""
    if not np.isfinite(logits).all():  # even in a pixel that is masked out, as in the dense form
        return np.full(len(logits), np.nan), np.full_like(logits, np.nan), [0.0, 0.0]

    training, text = _bit(masks, 0), _bit(masks, 1)
    text_scores = cv2.resize(logits[0], text.shape[::-1])
    mined = _Cells(_mine(text_scores, text, training), logits)
    text_dice, text_slopes = _dice(mined.upsample(logits[:1]), mined.pick(text)[None], mined.counted)

    inside = _Cells(text & training, logits)
    planes, scores = inside.pick(masks), inside.upsample(logits[1:])
    kernels = np.array([_bit(planes, bit) for bit in range(2, len(logits) + 1)])
    dice, slopes = _dice(scores, kernels, inside.counted)

    gradient = np.concatenate([mined.pull_back(text_slopes), inside.pull_back(slopes)])
    ious = [_iou(text_scores > 0, text, training), _iou(scores[-1] > 0, kernels[-1], inside.counted)]
    return np.concatenate([text_dice, dice]), gradient, ious


def _evaluate_gaps(logits: np.ndarray, masks: np.ndarray) -> tuple[float, np.ndarray]:
    """One sample's gap loss, and its gradient (h, w) for the smallest kernel."""
    training, text, kernel = (_bit(masks, bit) for bit in (0, 1, len(logits)))
    square = np.ones((GAP_PIXELS, GAP_PIXELS), np.uint8)
    closed = cv2.morphologyEx(kernel.view(np.uint8), cv2.MORPH_CLOSE, square, borderValue=0)
    gaps = _Cells((closed > kernel) & training, logits)
    area = max(int(np.count_nonzero(text & training) + np.count_nonzero(gaps.counted)), 1)
    scores = gaps.upsample(logits[-1:])
    loss = float(np.logaddexp(0, scores[0][gaps.counted]).sum())
    return loss / area, gaps.pull_back(_sigmoid(scores) * gaps.counted / area)[0]


def _sigmoid(scores: np.ndarray) -> np.ndarray:
    values = np.negative(scores)
    values[values > 30] = 30  # against overflow and slow denormals
    np.exp(values, out=values)
    values += 1
    return np.reciprocal(values, out=values)


def _bit(planes: np.ndarray, bit: int) -> np.ndarray:
    return planes[bit // 8] & (1 << bit % 8) != 0


def _mine(scores: np.ndarray, text: np.ndarray, training: np.ndarray) -> np.ndarray:
    """The text and the highest-scoring background, within the training mask."""
    background = scores[~text]
    wanted = min(NEGATIVES_PER_POSITIVE * int(np.count_nonzero(text & training)), len(background))
    if wanted == 0:
        return training
    background.partition(-wanted)
    return ((scores >= background[-wanted]) | text) & training


def _dice(scores: np.ndarray, target: np.ndarray, counted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The Dice losses (maps,) of logits against a boolean target, both (maps, n), and the slope for each logit."""
    dice, slopes, mask = np.empty(len(scores)), np.empty_like(scores), counted.astype(np.float32)
    for index, hits in enumerate(target & counted):  # a map at a time stays in the cache
        predicted, wanted = _sigmoid(scores[index]) * mask, hits.astype(np.float32)
        total = float(predicted @ predicted) + int(np.count_nonzero(hits)) + DICE_SMOOTHING
        agreement = 2 * float(predicted @ wanted) / total
        dice[index] = 1 - agreement
        np.multiply((agreement * predicted - wanted) * (2 / total), predicted * (1 - predicted), out=slopes[index])
    return dice, slopes


def _iou(predicted: np.ndarray, target: np.ndarray, counted: np.ndarray) -> float:
    """The mean of the foreground's and the background's IoU. An absent class counts as 0."""
    hits, errors = (int(np.count_nonzero(pixels & counted)) for pixels in (predicted & target, predicted ^ target))
    rejections = int(np.count_nonzero(counted)) - hits - errors
    return (hits / max(hits + errors, 1) + rejections / max(rejections + errors, 1)) / 2
