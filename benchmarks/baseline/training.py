"""The loss, a sample and a map at a time with a full sort for the hard negatives, and one optimizer step."""

import paddle
from paddle import nn
from paddle.nn import functional as F

from benchmarks.baseline.network import upsample


def step(model: nn.Layer, optimizer: paddle.optimizer.Optimizer, batch: dict[str, paddle.Tensor]) -> list[float]:
    """Returns the five numbers of the log line."""
    meters = [values.mean() for values in losses(model(batch["image"]), batch)]
    loss = meters[0] + meters[1]
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return [meter.item() for meter in (loss, *meters)]


def losses(logits: paddle.Tensor, batch: dict[str, paddle.Tensor]) -> list[paddle.Tensor]:
    """Each sample's weighted text loss, weighted kernel loss, text IoU and kernel IoU."""
    text, kernels, training = batch["text"], batch["kernels"], batch["training"]
    maps = upsample(logits, text.shape[1:])
    text_logits, kernel_logits = maps[:, 0], maps[:, 1:]
    mined = paddle.stack([_mine(*sample) for sample in zip(text_logits.detach(), text, training, strict=True)])
    within_text = text * training
    kernel_losses = [_dice(kernel_logits[:, i], kernels[:, i], within_text) for i in range(kernels.shape[1])]
    return [
        0.7 * _dice(text_logits, text, mined),
        0.3 * paddle.stack(kernel_losses).mean(axis=0),
        _iou(text_logits, text, training),
        _iou(kernel_logits[:, -1], kernels[:, -1], within_text),
    ]


def _mine(scores: paddle.Tensor, text: paddle.Tensor, training: paddle.Tensor) -> paddle.Tensor:
    background = paddle.masked_select(scores, text < 0.5)
    wanted = min(3 * int((text * training).sum().item()), background.shape[0])
    if wanted == 0:
        return training
    threshold = paddle.sort(background, descending=True)[wanted - 1]
    return paddle.logical_or(scores >= threshold, text > 0.5).astype("float32") * training


def _dice(logits: paddle.Tensor, target: paddle.Tensor, mask: paddle.Tensor) -> paddle.Tensor:
    predicted, target = (F.sigmoid(logits) * mask).flatten(1), (target * mask).flatten(1)
    return 1 - 2 * (predicted * target).sum(1) / ((predicted * predicted).sum(1) + (target * target).sum(1) + 0.002)


def _iou(logits: paddle.Tensor, target: paddle.Tensor, mask: paddle.Tensor) -> paddle.Tensor:
    predicted = (logits > 0).astype("float32")
    total = 0
    for found, wanted in ((predicted, target), (1 - predicted, 1 - target)):
        both = (found * wanted * mask).sum([1, 2])
        total += both / (((found + wanted) * mask).sum([1, 2]) - both + 1e-6)
    return total / 2
