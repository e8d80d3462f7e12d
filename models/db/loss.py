"""DBNet's loss. With P the probability map and T the threshold map, it has three terms:

kernel      P against the kernels: Dice, or cross-entropy with the hardest of the background
threshold   the L1 distance of T from its target, in the words and a band around them
binary      Dice of sigmoid(k (P - T)) against the kernels

Each sample is a loss of its own, so that a batch can be shared between ranks in any way. There are two forms, which
tests hold to each other: tensor expressions that never wait for the device, and NumPy with a known gradient for CPUs.
"""

from collections.abc import Sequence

import numpy as np
import paddle
from paddle.nn import functional as F

from psenet.configs.schema import HeadConfig
from psenet.models.db.targets import BAND, KERNEL, TRAINING

#: The threshold's target far from any outline, and what each step of nearness adds, up to 0.7.
_LOWEST, _STEP = 0.3, 0.4 / 255
_NEGATIVES_PER_POSITIVE = 3
#: This share of the pixels is mined in any case, or a crop without words would teach nothing.
_LEAST_NEGATIVES = 0.01
_EPSILON = 1e-6


def db_loss(logits: Sequence[paddle.Tensor], targets: paddle.Tensor, config: HeadConfig) -> dict[str, paddle.Tensor]:
    """`logits` are those of P and T, each (N, 1, H, W) or a little larger, and `targets` is uint8 (N, 2, H, W)."""
    height, width = targets.shape[2:]
    maps = [one if one.shape[2:] == [height, width] else one[:, :, :height, :width] for one in logits]
    form = with_known_gradient if targets.place.is_cpu_place() else as_expressions
    total, terms = form([one.astype("float32") for one in maps], targets, config)
    return {
        "loss": total,
        **dict(zip(("loss_kernel", "loss_threshold", "loss_binary", "iou_kernel"), terms, strict=True)),
    }


def _weights(config: HeadConfig) -> tuple[float, float, float]:
    return config.loss_probability.loss_weight, config.loss_threshold.loss_weight, config.loss_binary.loss_weight


def as_expressions(
    logits: Sequence[paddle.Tensor], targets: paddle.Tensor, config: HeadConfig
) -> tuple[paddle.Tensor, list[paddle.Tensor]]:
    """The batch's mean loss; and the means of its three weighted terms and of the kernels' IoU."""
    scores, bits = logits[0].flatten(1), targets[:, 0].flatten(1)
    training, kernel, band = (
        paddle.bitwise_and(bits, paddle.full_like(bits, bit)).astype("bool").astype("float32")
        for bit in (TRAINING, KERNEL, BAND)
    )
    positive = kernel * training
    probability, threshold = F.sigmoid(scores), F.sigmoid(logits[1].flatten(1))

    def dice(predicted: paddle.Tensor) -> paddle.Tensor:
        return 1 - 2 * (predicted * positive).sum(1) / ((predicted * training).sum(1) + positive.sum(1) + _EPSILON)

    def cross_entropy() -> paddle.Tensor:
        negative, pixels = training - positive, scores.shape[1]
        wanted = (_NEGATIVES_PER_POSITIVE * positive.sum(1)).clip(min=int(_LEAST_NEGATIVES * pixels))
        wanted = paddle.minimum(wanted, negative.sum(1))
        ranked = paddle.sort(F.softplus(scores) * negative, axis=1, descending=True)
        hardest = (paddle.arange(pixels, dtype="float32") < wanted.unsqueeze(1)).astype("float32")
        return (F.softplus(-scores) * positive + ranked * hardest).sum(1) / (positive.sum(1) + wanted + _EPSILON)

    errors = threshold - (_LOWEST + _STEP * targets[:, 1].flatten(1).astype("float32"))
    plain = (
        dice(probability) if config.loss_probability.type == "DiceLoss" else cross_entropy(),
        (errors.abs() * band).sum(1) / (band.sum(1) + _EPSILON),
        dice(F.sigmoid(config.k * (probability - threshold))),
    )
    terms = [weight * term.mean() for weight, term in zip(_weights(config), plain, strict=True)]
    found = (scores.detach() > 0).astype("float32") * training
    iou = (found * positive).sum(1) / paddle.maximum(found, positive).sum(1).clip(min=1)
    return paddle.add_n(terms), [*terms, iou.mean()]


def with_known_gradient(
    logits: Sequence[paddle.Tensor], targets: paddle.Tensor, config: HeadConfig
) -> tuple[paddle.Tensor, list[paddle.Tensor]]:
    """The same, a sample at a time, which stays in the cache."""
    count = len(targets)
    first, second = (one.numpy().reshape(count, -1) for one in logits)
    planes, slopes = targets.numpy().reshape(count, 2, -1), np.empty((2, *first.shape), np.float32)
    values = [_evaluate(first[n], second[n], planes[n], config, slopes[:, n]) for n in range(count)]
    terms = paddle.to_tensor(np.mean(values, axis=0, dtype=np.float32), place=targets.place).unbind()
    slopes /= count
    total = paddle.add_n(terms[:3])
    for one, gradient in zip(logits, slopes, strict=True):
        total = total + _Slopes.apply(one, gradient)
    return total, terms


class _Slopes(paddle.autograd.PyLayer):
    """Zero, with a given gradient."""

    @staticmethod
    def forward(ctx: paddle.autograd.PyLayerContext, logits: paddle.Tensor, gradient: np.ndarray) -> paddle.Tensor:
        ctx.gradient = gradient.reshape(logits.shape)
        return paddle.to_tensor(0.0, "float32", logits.place)

    @staticmethod
    def backward(ctx: paddle.autograd.PyLayerContext, upstream: paddle.Tensor) -> paddle.Tensor:
        return paddle.to_tensor(ctx.gradient * upstream.item(), place=upstream.place)


def _evaluate(
    scores: np.ndarray, threshold_scores: np.ndarray, planes: np.ndarray, config: HeadConfig, slopes: np.ndarray
) -> list[float]:
    """One sample's terms and IoU, from flat maps. The gradients for both maps are written to `slopes`."""
    (bits, nearness), weights = planes, _weights(config)
    training, positive = bits & TRAINING != 0, bits & (TRAINING | KERNEL) == TRAINING | KERNEL
    probability, threshold = _sigmoid(scores), _sigmoid(threshold_scores)
    of_probability, of_threshold = slopes

    cut = _sigmoid(config.k * (probability - threshold))
    binary, of_cut = _dice(cut, positive, training)
    np.multiply(of_cut, cut * (1 - cut) * (config.k * weights[2]), out=of_probability)
    np.negative(of_probability, out=of_threshold)

    band = np.flatnonzero(bits & BAND != 0)
    errors = threshold[band] - (_LOWEST + _STEP * nearness[band].astype(np.float32))
    of_threshold[band] += np.sign(errors) * (weights[1] / (len(band) + _EPSILON))
    of_threshold *= threshold * (1 - threshold)

    if config.loss_probability.type == "DiceLoss":
        kernel, of_kernel = _dice(probability, positive, training)
        of_probability += weights[0] * of_kernel
        of_probability *= probability * (1 - probability)
    else:
        mined = _mine(scores, positive, training)
        wanted, share = positive[mined], 1 / (len(mined) + _EPSILON)
        kernel = share * float(np.logaddexp(0, np.where(wanted, -scores[mined], scores[mined])).sum())
        of_probability *= probability * (1 - probability)
        of_probability[mined] += (probability[mined] - wanted) * (weights[0] * share)

    found = (scores > 0) & training
    iou = np.count_nonzero(found & positive) / max(int(np.count_nonzero(found | positive)), 1)
    distance = float(np.abs(errors).sum()) / (len(band) + _EPSILON)
    return [weights[0] * kernel, weights[1] * distance, weights[2] * binary, float(iou)]


def _sigmoid(x: np.ndarray) -> np.ndarray:
    """This form ends in exact zeros, where the usual one would send slow denormals back through the network."""
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _dice(predicted: np.ndarray, positive: np.ndarray, training: np.ndarray) -> tuple[float, np.ndarray]:
    """The loss, and its slope for each predicted value."""
    wanted, counted = positive.astype(np.float32), training.astype(np.float32)
    total = float(predicted @ counted) + int(np.count_nonzero(positive)) + _EPSILON
    agreement = 2 * float(predicted @ wanted) / total
    return 1 - agreement, counted * (agreement / total) - wanted * (2 / total)


def _mine(scores: np.ndarray, positive: np.ndarray, training: np.ndarray) -> np.ndarray:
    """The indices of the kernels' pixels, and of the highest-scoring others."""
    positives, negatives = np.flatnonzero(positive), np.flatnonzero(training & ~positive)
    wanted = max(_NEGATIVES_PER_POSITIVE * len(positives), int(_LEAST_NEGATIVES * len(scores)))
    if wanted < len(negatives):
        negatives = negatives[np.argpartition(-scores[negatives], wanted)[:wanted]]
    return np.concatenate([positives, negatives])
