"""A step in PyTorch at its best: channels last, ReLU in place, fused Adam, and autocast for bfloat16.

It has no finite check, and its images are already normalised.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.speed.settings import STOCK_RATE, Measures, Settings, peak_memory
from benchmarks.speed.twins import stock
from benchmarks.speed.twins.detector import PSENet
from benchmarks.speed.twins.loss import Loss
from benchmarks.speed.twins.updates import Updates
from psenet.configs.schema.training import TrainConfig

#: As a share of the largest logit. The batch statistics of a fresh ResNet-50 magnify rounding.
_TOLERANCE = 0.01
_LOSS_TOLERANCE = 1e-4
_STATISTICS = {"running_mean": "_mean", "running_var": "_variance"}


def step(settings: Settings, network: str, precision: str, steps: int, folder: str) -> Iterator[Measures]:
    """A detector's whole step, and its network's passes alone."""
    torch.set_num_threads(settings.cores)
    config = settings.config(network=network)
    model = PSENet(config.model).to(memory_format=torch.channels_last)
    for part in model.backbone.parts()[: config.train_cfg.freeze_stages]:
        part.eval().requires_grad_(False)
    loss = Loss(_read(folder, "targets"), config.model.detection_head)
    images = _become_ours(model, loss, folder)
    operations = _count_operations(model, images)
    forward = partial(_forward, model, images, precision)
    updates = Updates(model, config.train_cfg)
    logits = _read(folder, "logits")
    gradient = (torch.randn_like(logits) / logits.numel()).to(getattr(torch, precision))

    def train(_: int) -> None:
        loss(forward()).backward()
        updates.step()

    def differentiate(_: int) -> None:
        forward().backward(gradient)
        model.zero_grad()

    while True:
        yield {
            "seconds": settings.seconds_each(train, range(steps)),
            "network": settings.seconds_each(differentiate, range(steps)),
            "memory": peak_memory(),
            "operations": operations,
        }


def stock_step(settings: Settings, network: str, precision: str, steps: int, folder: str) -> Iterator[Measures]:
    torch.set_num_threads(settings.cores)
    model = stock.NETWORKS[network]().to(memory_format=torch.channels_last)
    loss = partial(F.cross_entropy, target=_read(folder, "targets"))
    for layer in model.modules():
        layer.training = isinstance(layer, nn.BatchNorm2d)
    inputs = _become_ours(model, loss, folder)
    model.train()
    updates = Updates(model, TrainConfig(lr=STOCK_RATE))

    def train(_: int) -> None:
        loss(_forward(model, inputs, precision).float()).backward()
        updates.step()

    while True:
        yield {"seconds": settings.seconds_each(train, range(steps)), "memory": peak_memory()}


def peak(settings: Settings, precisions: Sequence[str]) -> Iterator[Measures]:
    """One core's operations a second in each type, by the fastest library's fastest product of square matrices."""
    torch.set_num_threads(1)

    def rate(precision: str, side: int) -> float:
        matrix = torch.randn(side, side).to(getattr(torch, precision))
        products: list[Callable] = [partial(torch.mm, matrix, matrix), partial(F.linear, *[matrix.to_mkldnn()] * 2)]
        if precision == "float32":
            products.append(partial(np.matmul, matrix.numpy(), matrix.numpy().copy()))
        return 2 * side**3 / min(_seconds(product) for product in products for _ in range(1 + settings.repeats(3)))

    while True:
        yield {precision: max(rate(precision, side) for side in (512, 1024, 2048)) for precision in precisions}


def _seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def _forward(model: nn.Module, inputs: Tensor, precision: str) -> Tensor:
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
        return model(inputs)


def _read(folder: str, name: str) -> Tensor:
    with np.load(Path(folder, "check.npz")) as check:
        return torch.from_numpy(check[name])


@torch.no_grad()
def _become_ours(model: nn.Module, loss: Callable[[Tensor], Tensor], folder: str) -> Tensor:
    """Take psenet's weights, and stop unless they give its logits, and those its loss. Returns the inputs."""
    _load_weights(model, folder)
    inputs = _read(folder, "inputs")
    if inputs.ndim == 4:
        inputs = inputs.contiguous(memory_format=torch.channels_last)
    wanted = _read(folder, "logits")
    difference = (model(inputs) - wanted).abs().max() / wanted.abs().max()
    if not difference <= _TOLERANCE:
        raise SystemExit(f"PyTorch's logits differ from psenet's by {difference:.1e} of the largest.")
    theirs, ours = loss(wanted).item(), _read(folder, "loss").item()
    if not math.isclose(theirs, ours, rel_tol=_LOSS_TOLERANCE):
        raise SystemExit(f"PyTorch's loss is {theirs}, and psenet's is {ours}.")
    return inputs


def _load_weights(model: nn.Module, folder: str) -> None:
    """Stop unless both sides hold the same ones, and train the same ones."""
    used, trained = set(), set()
    with np.load(Path(folder, "weights.npz")) as weights:
        for key, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point():
                keys = _paddle_keys(key)
                tensor.copy_(torch.from_numpy(np.concatenate([weights[one] for one in keys])))
                used.update(keys)
                if tensor.requires_grad:
                    trained.update(keys)
        differing = (used ^ set(weights)) | (trained ^ set(Path(folder, "trained.txt").read_text().split()))
    if differing:
        raise SystemExit(f"PyTorch's network and psenet's do not hold or train the same weights: {sorted(differing)}.")


def _paddle_keys(key: str) -> list[str]:
    """Those of the arrays that make up one of PyTorch's tensors."""
    layer, _, name = key.rpartition(".")
    if name.startswith("in_proj_"):
        return [f"{layer}.{part}_proj.{name.removeprefix('in_proj_')}" for part in "qkv"]
    return [f"{layer}.{_STATISTICS.get(name, name)}"]


def _count_operations(model: nn.Module, images: Tensor) -> float:
    """The multiplications and additions of a step's convolutions: forward, and once more for each gradient."""
    counts = []

    def count(conv: nn.Conv2d, inputs: tuple[Tensor], output: Tensor) -> None:
        passes = 1 + conv.weight.requires_grad + inputs[0].requires_grad
        counts.append(2 * output.numel() * conv.weight[0].numel() * passes)

    hooks = [layer.register_forward_hook(count) for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    model(images[:, :, :32, :32])  # a whole pass in float32 could be the peak of memory
    for hook in hooks:
        hook.remove()
    return sum(counts) * images[0, 0].numel() / 32**2
