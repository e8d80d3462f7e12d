"""A step of a stock network: as a user's `Task`, and in plain Paddle."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.nn import functional as F

import psenet
from benchmarks.speed.settings import STOCK_RATE, Measures, Settings, peak_memory
from benchmarks.speed.stock import CLASSES, NETWORKS
from benchmarks.speed.trials.training import one_rank, write_weights
from psenet.configs.schema.training import TrainConfig
from psenet.launcher.engine.batches import Part
from psenet.launcher.engine.trainer import Trainer, build_model
from psenet.models import ops


class Classification(psenet.Task):
    def __init__(self, network: str) -> None:
        self.network = network

    def build_model(self) -> nn.Layer:
        build, _ = NETWORKS[self.network]
        return build()

    def build_dataset(self, split: str) -> None:
        """The trials bring their own batch."""

    def loss(self, model: nn.Layer, batch: list[paddle.Tensor]) -> paddle.Tensor:
        inputs, labels = batch
        return F.cross_entropy(model(inputs), labels, axis=1)


def our_step(settings: Settings, network: str, precision: str, steps: int) -> Iterator[Measures]:
    options = TrainConfig(lr=STOCK_RATE, optimizer="Adam", amp=precision != "float32" and precision)
    trainer = Trainer(Classification(network), options, one_rank(settings))
    batch = _batch(network)
    parts = [Part(batch, [str(item) for item in range(len(batch[0]))])]
    while True:
        seconds = settings.seconds_each(lambda _: trainer.step(parts, 1, 0, STOCK_RATE), range(steps))
        yield {"seconds": seconds, "memory": peak_memory()}


def plain_step(settings: Settings, network: str) -> Iterator[Measures]:
    paddle.base.core.set_num_threads(settings.cores)
    task = Classification(network)
    model = build_model(task, seed=0)
    optimizer = paddle.optimizer.Adam(STOCK_RATE, parameters=model.parameters())

    def train(batch: list[paddle.Tensor]) -> None:
        task.loss(model, batch).backward()
        optimizer.step()
        optimizer.clear_grad()

    batches = [_batch(network)]
    while True:
        yield {"seconds": settings.seconds_each(train, batches), "memory": peak_memory()}


def write_network(settings: Settings, network: str, folder: str) -> Iterator[Measures]:
    """What PyTorch's twin is held to. The logits are those of training, but for dropout."""
    model = build_model(Classification(network), seed=0)
    write_weights(model, Path(folder))
    for layer in model.sublayers():
        layer.training = isinstance(layer, nn.BatchNorm2D)
    inputs, labels = _batch(network)
    with paddle.no_grad():
        logits = ops.tune(model, "cpu")(inputs)
        loss = F.cross_entropy(logits, labels, axis=1)
    arrays = {"inputs": inputs.numpy(), "targets": labels.squeeze(1).numpy(), "logits": logits.numpy()}
    np.savez(Path(folder, "check.npz"), loss=loss.item(), **arrays)
    yield {"has_bfloat16": ops.has_fast_bfloat16()}


def _batch(network: str) -> list[paddle.Tensor]:
    """Noise, and a random class for each item or, for the U-Net, each pixel."""
    _, shape = NETWORKS[network]
    rng = np.random.default_rng(0)
    pixels = shape[2:] if network == "unet" else ()
    inputs = rng.standard_normal(shape, np.float32)
    labels = rng.integers(CLASSES, size=(shape[0], 1, *pixels))
    return [paddle.to_tensor(inputs), paddle.to_tensor(labels)]
