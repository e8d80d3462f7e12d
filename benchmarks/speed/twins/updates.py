"""What a step updates: the weights, by fused Adam or by Muon, and their moving average."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from psenet.configs.schema.training import TrainConfig

_MOMENTUM = 0.9
_RELATIVE_RATE = 7.0
_LEAST_SIDE = 32
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ROUNDS = 5


class Updates:
    def __init__(self, model: nn.Module, options: TrainConfig) -> None:
        self._model = model
        trained = [one for one in model.parameters() if one.requires_grad]
        matrices = {one for one in trained if options.optimizer == "Muon" and _is_matrix(one)}
        self._optimizers = [torch.optim.Adam([one for one in trained if one not in matrices], options.lr, fused=True)]
        if matrices:
            self._optimizers.append(Muon([one for one in trained if one in matrices], options.lr))
        self._decay = options.ema
        self._weights = [one for one in model.state_dict().values() if one.is_floating_point()]
        self._averages = [one.clone() for one in self._weights] if options.ema else []

    def step(self) -> None:
        for optimizer in self._optimizers:
            optimizer.step()
        self._model.zero_grad()
        if self._decay:
            torch._foreach_lerp_(self._averages, self._weights, 1 - self._decay)


class Muon:
    """psenet's rule. `torch.optim.Muon` takes no filters, and multiplies the large matrix in each round."""

    def __init__(self, matrices: Sequence[Tensor], rate: float) -> None:
        self._matrices = matrices
        self._velocities = [torch.zeros_like(_rows(one)) for one in matrices]
        self._sizes = [one.norm().item() * rate * _RELATIVE_RATE / math.sqrt(min(_rows(one).shape)) for one in matrices]

    @torch.no_grad()
    def step(self) -> None:
        for weights, velocity, size in zip(self._matrices, self._velocities, self._sizes, strict=True):
            gradient = _rows(weights.grad)
            torch.add(gradient, velocity, alpha=_MOMENTUM, out=velocity)
            ahead = gradient.add_(velocity, alpha=_MOMENTUM)
            if ahead.shape[0] <= ahead.shape[1]:
                _rows(weights).addmm_(_whitening(ahead @ ahead.T), ahead, alpha=-size)
            else:
                _rows(weights).addmm_(ahead, _whitening(ahead.T @ ahead), alpha=-size)


def _whitening(gram: Tensor) -> Tensor:
    """About the inverse square root of a Gram matrix, by Newton and Schulz's iteration."""
    trace = gram.trace().item() + 1e-30
    bound = gram.div_(trace).norm().item() + 1e-30
    gram.div_(bound)
    factor = torch.eye(len(gram)) / math.sqrt(trace * bound)
    first, third, fifth = _COEFFICIENTS
    for left in reversed(range(_ROUNDS)):
        turn = torch.addmm(gram, gram, gram, beta=third, alpha=fifth)
        turn.diagonal().add_(first)
        factor = turn @ factor
        if left:
            gram = turn @ gram @ turn
    return factor


def _is_matrix(weights: Tensor) -> bool:
    return weights.ndim == 4 and min(_rows(weights).shape) >= _LEAST_SIDE


def _rows(filters: Tensor) -> Tensor:
    """A view of channels-last filters, with a row for each output."""
    return filters.detach().permute(0, 2, 3, 1).view(len(filters), -1)
