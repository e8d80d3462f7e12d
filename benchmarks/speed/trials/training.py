"""The loss, a whole step, and a save."""

import contextlib
import io
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import paddle

import psenet
from benchmarks.baseline import network, samples, training
from benchmarks.speed.inputs import logits_like, unpacked
from benchmarks.speed.settings import BUILD, Measures, Settings, peak_memory
from psenet.configs.schema import Config, HeadConfig
from psenet.datasets.loading.order import Draw
from psenet.detection.samples import TrainingSamples, collate
from psenet.detection.task import TextDetection
from psenet.launcher.engine.batches import Part
from psenet.launcher.engine.gradients import clear_gradients
from psenet.launcher.engine.optimizer import MovingAverage, build_optimizer
from psenet.launcher.engine.trainer import Trainer, build_model
from psenet.launcher.runtime.link import Link
from psenet.launcher.runtime.placement import Placement
from psenet.launcher.runtime.process_group import ProcessGroup
from psenet.models import ops
from psenet.models.families import family_of
from psenet.models.preprocess import normalise
from psenet.models.pse.loss import pse_loss


def our_loss(settings: Settings) -> Iterator[Measures]:
    def loss(logits: paddle.Tensor, batch: dict[str, Any]) -> paddle.Tensor:
        losses = pse_loss(logits, batch["masks"], HeadConfig())
        return losses.text + losses.kernels

    return _loss_rounds(settings, loss, _our_tensors)


def baseline_loss(settings: Settings) -> Iterator[Measures]:
    return _loss_rounds(settings, lambda logits, batch: sum(training.losses(logits, batch)[:2]), _baseline_tensors)


def our_step(
    settings: Settings,
    batch_size: int,
    crop: int,
    network: str = "resnet50",
    precision: str = "float32",
    steps: int = 1,
) -> Iterator[Measures]:
    _, step = _our_trainer(settings, settings.config(batch_size, crop, network, precision))
    while True:
        seconds = sum(_seconds(settings, step) for _ in range(steps))
        yield {"seconds": seconds / steps, "memory": _peak_bytes(settings)}


def our_step_and_network(
    settings: Settings, batch_size: int, crop: int, network: str, precision: str, steps: int
) -> Iterator[Measures]:
    """A whole step, and the network's forward and backward passes alone."""
    config = settings.config(batch_size, crop, network, precision)
    trainer, step = _our_trainer(settings, config)
    images = normalise(paddle.to_tensor(_batch(config)["images"]))
    head = config.model.detection_head
    gradient = paddle.randn([batch_size, head.num_classes, crop // head.stride, crop // head.stride])
    gradient /= gradient.size

    def differentiate(_: int) -> None:
        with ops.autocast(config.train_cfg.precision):
            logits = trainer.model(images)
        logits.backward(gradient)
        clear_gradients(trainer.model.parameters())

    while True:
        yield {
            "seconds": settings.seconds_each(lambda _: step(), range(steps)),
            "network": settings.seconds_each(differentiate, range(steps)),
            "memory": peak_memory(),
        }


def plain_step(settings: Settings, batch_size: int, crop: int, network: str) -> Iterator[Measures]:
    """The network on Paddle's own kernels. Paddle has no such loss and no Muon, so the rest of the step is psenet's."""
    paddle.base.core.set_num_threads(settings.cores)
    config = settings.config(batch_size, crop, network)
    options = config.train_cfg
    task = TextDetection(config)
    model = build_model(task, options.seed)
    optimizer = build_optimizer(dict(model.named_parameters()), options)
    average = MovingAverage(model, options.ema)
    average.begin()

    def train(batch: dict[str, Any]) -> None:
        task.loss(model, batch)["loss"].backward()
        optimizer.step(options.lr, 1)
        model.clear_gradients()
        average.step(0)

    batches = [_our_tensors(_batch(config))]
    while True:
        yield {"seconds": settings.seconds_each(train, batches), "memory": peak_memory()}


def processor(settings: Settings) -> Iterator[Measures]:
    yield {"has_bfloat16": ops.has_fast_bfloat16()}


def write_network(settings: Settings, batch_size: int, crop: int, network: str, folder: str) -> Iterator[Measures]:
    """What PyTorch's twin is held to: the weights, and a batch's logits and loss in training."""
    config = settings.config(batch_size, crop, network)
    model = build_model(TextDetection(config), config.train_cfg.seed)
    write_weights(model, Path(folder))
    batch = _our_tensors(_batch(config))
    images = normalise(batch["images"])
    with paddle.no_grad():
        logits = ops.tune(model, "cpu")(images)
        loss = family_of(config.model).loss(logits, batch["masks"], config.model)["loss"]
    targets = unpacked(batch["masks"].numpy())[:, : 1 + logits.shape[1]]
    np.savez(Path(folder, "check.npz"), inputs=images.numpy(), targets=targets, logits=logits.numpy(), loss=loss.item())
    yield from processor(settings)


def write_weights(model: paddle.nn.Layer, folder: Path) -> None:
    """In PyTorch's shapes, with the names of those that train."""
    arrays = {key: tensor.numpy() for key, tensor in model.state_dict().items()}
    for name, layer in model.named_sublayers():
        if isinstance(layer, paddle.nn.Linear):
            arrays[f"{name}.weight"] = arrays[f"{name}.weight"].T
    np.savez(folder / "weights.npz", **arrays)
    trained = [name for name, tensor in model.named_parameters() if not tensor.stop_gradient]
    (folder / "trained.txt").write_text("\n".join(trained))


def baseline_step(settings: Settings, batch_size: int, crop: int) -> Iterator[Measures]:
    *_, step = _baseline_trainer(settings.config(batch_size, crop))
    while True:
        yield {"seconds": _seconds(settings, step), "memory": _peak_bytes(settings)}


def our_save(settings: Settings, batch_size: int, crop: int) -> Iterator[Measures]:
    """What a save adds to the time between two steps of a run."""
    trainer, step = _our_trainer(settings, settings.config(batch_size, crop))
    with (
        tempfile.TemporaryDirectory(dir=BUILD) as folder,
        contextlib.redirect_stdout(io.StringIO()),
        psenet.Run(trainer.states(), checkpoint=folder, save_every=10**9) as run,
    ):
        batches = run.batches(range(10**6), 1, shuffle=False, num_workers=0)
        next(batches)
        while True:
            alone = _seconds(settings, step)
            run.save()
            still = _seconds(settings, lambda: next(batches))
            overlapped = _seconds(settings, step)
            run.best()  # which waits for the disk
            next(batches)
            yield {"seconds": still, "step_alone": alone, "step_overlapped": overlapped}


def baseline_save(settings: Settings) -> Iterator[Measures]:
    model, optimizer, step = _baseline_trainer(settings.config(batch_size=2, crop=64))
    step()  # which gives Adam its moments
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:

        def save() -> None:
            paddle.save(model.state_dict(), f"{folder}/checkpoint.pdparams")
            paddle.save(optimizer.state_dict(), f"{folder}/checkpoint.pdopt")

        while True:
            seconds = _seconds(settings, save)
            for file in Path(folder).iterdir():  # else the system writes them out during psenet's turn
                file.unlink()
            yield {"seconds": seconds}


def _loss_rounds(settings: Settings, loss: Callable, tensors: Callable) -> Iterator[Measures]:
    batches = [_batch(settings.config(), first) for first in range(settings.repeats(4))]
    cases = [(logits_like(batch["masks"][0])[None], tensors(batch)) for batch in batches]

    def differentiate() -> None:
        for logits, batch in cases:
            loss(paddle.to_tensor(logits, stop_gradient=False), batch).mean().backward()

    while True:
        yield {"seconds": _seconds(settings, differentiate) / len(cases)}


def _our_trainer(settings: Settings, config: Config) -> tuple[Trainer, Callable[[], object]]:
    trainer = Trainer(TextDetection(config), config.train_cfg, one_rank(settings))
    batch = _our_tensors(_batch(config))
    return trainer, lambda: trainer.step([Part(batch, batch["names"])], 1, 0, config.train_cfg.lr)


def one_rank(settings: Settings) -> ProcessGroup:
    threads = settings.cores if settings.device == "cpu" else 1
    return ProcessGroup(Link(0, lambda message: None), Placement(settings.device, 1, 1, threads))


def _baseline_trainer(config: Config) -> tuple[paddle.nn.Layer, paddle.optimizer.Adam, Callable[[], object]]:
    model, batch = network.build(), _baseline_tensors(_batch(config))
    optimizer = paddle.optimizer.Adam(config.train_cfg.lr, parameters=model.parameters())
    return model, optimizer, lambda: training.step(model, optimizer, batch)


def _batch(config: Config, first: int = 0) -> dict[str, Any]:
    """Real samples, each with a legible word so that there are hard negatives to find."""
    made = TrainingSamples(replace(config, data=replace(config.data, train=replace(config.data.train, word_crops=1.0))))
    return collate([made[Draw(record, 0, record)] for record in range(first, first + config.data.batch_size)])


def _our_tensors(batch: dict[str, Any]) -> dict[str, Any]:
    return batch | {key: paddle.to_tensor(batch[key]) for key in ("images", "masks")}


def _baseline_tensors(batch: dict[str, Any]) -> dict[str, paddle.Tensor]:
    maps, images = unpacked(batch["masks"]), np.stack([samples.normalise(image) for image in batch["images"]])
    arrays = {"image": images, "training": maps[:, 0], "text": maps[:, 1], "kernels": maps[:, 2:]}
    return {key: paddle.to_tensor(array) for key, array in arrays.items()}


def _seconds(settings: Settings, work: Callable[[], object]) -> float:
    def finish(work: Callable[[], object]) -> None:
        work()
        if settings.device == "gpu":
            paddle.device.synchronize()

    return settings.seconds_each(finish, [work])


def _peak_bytes(settings: Settings) -> int:
    return paddle.device.cuda.max_memory_allocated() if settings.device == "gpu" else peak_memory()
