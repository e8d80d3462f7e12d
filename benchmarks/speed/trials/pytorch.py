"""psenet's networks in PyTorch, at its best: channels last, ReLU in place, fused Adam, and autocast for bfloat16.

A step has no loss, no finite check and no moving average, and its images are already normalised.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.speed.settings import Measures, Settings, peak_memory
from psenet.configs.schema import BackboneConfig, ModelConfig

#: As a share of the largest logit. The batch statistics of a fresh ResNet-50 magnify rounding.
_TOLERANCE = 0.01
_STATISTICS = {"_mean": "running_mean", "_variance": "running_var"}


def step(settings: Settings, network: str, precision: str, steps: int, folder: str) -> Iterator[Measures]:
    torch.set_num_threads(settings.cores)
    config = settings.config(network=network)
    model = PSENet(config.model).to(memory_format=torch.channels_last)
    for part in model.backbone.parts()[: config.train_cfg.freeze_stages]:
        part.eval().requires_grad_(False)
    images, logits = _become_ours(model, Path(folder))
    operations = _count_operations(model, images)
    optimizer = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], 1e-4, fused=True)
    gradient = (torch.randn_like(logits) / logits.numel()).to(getattr(torch, precision))

    def train(_: int) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            output = model(images)
        output.backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    while True:
        yield {"seconds": settings.seconds_each(train, range(steps)), "memory": peak_memory(), "operations": operations}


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


@torch.no_grad()
def _become_ours(model: nn.Module, folder: Path) -> tuple[Tensor, Tensor]:
    """Take psenet's weights, and stop unless the same ones train and give its logits. Returns images and logits."""
    tensors = {key: tensor for key, tensor in model.state_dict().items() if not key.endswith("num_batches_tracked")}
    with np.load(folder / "weights.npz") as weights:
        for key, array in weights.items():
            layer, _, name = key.rpartition(".")
            tensors.pop(f"{layer}.{_STATISTICS.get(name, name)}").copy_(torch.from_numpy(array))
    with np.load(folder / "check.npz") as check:
        trained, images, wanted = set(check["trained"].tolist()), check["images"], check["logits"]
    if differing := [*tensors, *trained ^ {key for key, one in model.named_parameters() if one.requires_grad}]:
        raise SystemExit(f"PyTorch's network and psenet's do not hold or train the same weights: {differing}.")
    inputs = torch.from_numpy(images).contiguous(memory_format=torch.channels_last)
    logits = model(inputs)
    if not (difference := np.abs(logits.numpy() - wanted).max() / np.abs(wanted).max()) <= _TOLERANCE:
        raise SystemExit(f"PyTorch's logits differ from psenet's by {difference:.1e} of the largest.")
    return inputs, logits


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


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


def _upsample(x: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(x, like.shape[2:], mode="bilinear")


class Chain(nn.Module):
    """Convolutions of these (outputs, kernel, stride), each with its BatchNorm, and a ReLU between them."""

    def __init__(self, inputs: int, shapes: Sequence[tuple[int, int, int]]) -> None:
        super().__init__()
        self.pairs = []
        for number, (outputs, kernel, stride) in enumerate(shapes, start=1):
            conv, norm = _conv(inputs, outputs, kernel, stride), nn.BatchNorm2d(outputs)
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", norm)
            self.pairs.append((conv, norm))
            inputs = outputs

    def forward(self, x: Tensor) -> Tensor:
        for index, (conv, norm) in enumerate(self.pairs):
            x = norm(conv(x.relu_() if index else x))
        return x


class Block(Chain):
    def __init__(self, inputs: int, outputs: int, stride: int, bottleneck: bool) -> None:
        narrow = [(outputs // 4, 1, 1), (outputs // 4, 3, stride), (outputs, 1, 1)]
        super().__init__(inputs, narrow if bottleneck else [(outputs, 3, stride), (outputs, 3, 1)])
        same = inputs == outputs and stride == 1
        self.downsample = nn.Sequential(*[] if same else [_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x).add_(self.downsample(x)).relu_()


class ResNet(Chain):
    def __init__(self, config: BackboneConfig) -> None:
        stem = [(64, 3, 2), (64, 3, 1), (128, 3, 1)] if config.stem == "deep" else [(64, 7, 2)]
        super().__init__(3, stem)
        bottleneck, depths = {"resnet18": (False, [2, 2, 2, 2]), "resnet50": (True, [3, 4, 6, 3])}[config.type]
        if config.last_stage == "thin":
            depths[-1] = 1
        self.stages, inputs = [], stem[-1][0]
        for number, (depth, outputs) in enumerate(zip(depths, config.channels, strict=True), start=1):
            first = Block(inputs, outputs, min(number, 2), bottleneck)
            self.stages.append(nn.Sequential(first, *(Block(outputs, outputs, 1, bottleneck) for _ in range(1, depth))))
            self.add_module(f"layer{number}", self.stages[-1])
            inputs = outputs

    def parts(self) -> list[nn.Module]:
        return [nn.ModuleList(layer for pair in self.pairs for layer in pair), *self.stages]

    def forward(self, images: Tensor) -> list[Tensor]:
        x = F.max_pool2d(super().forward(images).relu_(), 3, 2, 1)
        return [x := stage(x) for stage in self.stages]


class ConvBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__()
        self.conv, self.bn = _conv(inputs, outputs, kernel), nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv(x)).relu_()


class FPN(nn.Module):
    def __init__(self, channels: Sequence[int], width: int) -> None:
        super().__init__()
        self.toplayer_ = ConvBlock(channels[3], width, 1)
        self.smooth1_, self.smooth2_, self.smooth3_ = (ConvBlock(width, width, 3) for _ in range(3))
        self.latlayer1_, self.latlayer2_, self.latlayer3_ = (ConvBlock(inputs, width, 1) for inputs in channels[2::-1])

    def forward(self, stages: Sequence[Tensor]) -> Tensor:
        c2, c3, c4, c5 = stages
        p5 = self.toplayer_(c5)
        p4 = self.smooth1_(_upsample(p5, c4).add_(self.latlayer1_(c4)))
        p3 = self.smooth2_(_upsample(p4, c3).add_(self.latlayer2_(c3)))
        p2 = self.smooth3_(_upsample(p3, c2).add_(self.latlayer3_(c2)))
        return torch.cat([p2, *(_upsample(level, p2) for level in (p3, p4, p5))], dim=1)


class Head(nn.Module):
    def __init__(self, inputs: int, hidden: int, maps: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, hidden, 3, padding=1), nn.BatchNorm2d(hidden)
        self.conv2 = nn.Conv2d(hidden, maps, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.bn1(self.conv1(x)).relu_())


class PSENet(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        head = config.detection_head
        self.backbone, self.fpn = ResNet(config.backbone), FPN(config.backbone.channels, head.in_channels // 4)
        self.det_head = Head(head.in_channels, head.hidden_dim, head.num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.det_head(self.fpn(self.backbone(images)))
