"""Muon (Jordan et al., 2024): a matrix moves along its momentum with all singular values made about equal.

Directions that the gradient hardly shows then learn as fast as the loudest, which saves many steps in a short run.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping

import numpy as np
import paddle

_MOMENTUM = 0.9
#: A step changes a matrix by this many times the learning rate, as a share of its first norm.
RELATIVE_RATE = 7.0
#: With fewer rows or columns it is likely to be a last layer, whose few outputs should not be made equally loud.
_LEAST_SIDE = 32
#: Of the odd quintic that takes a singular value towards 1, and how often it is applied.
_COEFFICIENTS, _ROUNDS = (3.4445, -4.775, 2.0315), 5


def suits(parameter: paddle.Tensor) -> bool:
    """Filters count as matrices with a row for each output. Zeros have no norm to measure a step by."""
    if parameter.ndim < 2 or parameter.dtype != paddle.float32:
        return False
    return min(parameter.shape[0], math.prod(parameter.shape[1:])) >= _LEAST_SIDE and bool((parameter != 0).any())


class Matrices:
    """Updates parameters that `suits` accepts."""

    def __init__(self, parameters: Mapping[str, paddle.Tensor], decay: float) -> None:
        self._parameters = parameters
        self._decay = decay
        #: From a parameter's first update on: its velocity, and the norm that it had then.
        self._slots: dict[str, paddle.Tensor] = {}

    @paddle.no_grad()
    def step(self, learning_rate: float, scale: float) -> None:
        for name, weights in self._parameters.items():
            if weights.grad is None or weights.stop_gradient:
                continue
            if f"{name}/muon_norm" not in self._slots:
                self._slots[f"{name}/muon_velocity"] = paddle.zeros_like(weights)
                self._slots[f"{name}/muon_norm"] = _norm(weights).reshape([1])
            velocity = self._slots[f"{name}/muon_velocity"]
            norm = self._slots[f"{name}/muon_norm"]
            gradient = weights.grad.astype("float32") * scale
            velocity.scale_(_MOMENTUM).add_(gradient)
            ahead = (velocity * _MOMENTUM).add_(gradient).reshape([len(weights), -1])  # Nesterov's
            size = norm * (learning_rate * RELATIVE_RATE / math.sqrt(min(ahead.shape)))
            if self._decay:
                weights.scale_(1 - learning_rate * self._decay)
            weights.subtract_(orthogonalised(ahead, size).reshape(weights.shape))

    def state_dict(self) -> dict[str, paddle.Tensor]:
        return self._slots

    def set_state_dict(self, saved: Mapping[str, np.ndarray]) -> None:
        """Version 1 saved a norm of zero for a parameter that had not been updated yet."""
        updated = [name for name in self._parameters if saved.get(f"{name}/muon_norm", np.zeros(1)).any()]
        keys = (f"{name}/{slot}" for name in updated for slot in ("muon_velocity", "muon_norm"))
        self._slots = {key: paddle.to_tensor(saved[key]) for key in keys}


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """Paddle 2.6 lets NVIDIA's cards multiply float32 with three digits, too few for a Gram matrix."""
    core = paddle.base.core
    if not hasattr(core, "set_cublas_switch"):  # Paddle 2's builds without CUDA
        yield
        return
    was_allowed = core.get_cublas_switch()
    core.set_cublas_switch(False)
    try:
        yield
    finally:
        core.set_cublas_switch(was_allowed)


@_without_tf32()
def orthogonalised(matrix: paddle.Tensor, size: paddle.Tensor) -> paddle.Tensor:
    """The matrix with each singular value brought to about `size`, unless it is under a hundredth of the largest.

    Newton and Schulz's iteration runs on the small Gram matrix, so the large one is multiplied only twice.
    """
    wide = matrix.shape[0] <= matrix.shape[1]
    gram = paddle.matmul(matrix, matrix, transpose_x=not wide, transpose_y=wide)
    trace = gram.diagonal().sum() + 1e-30  # keeps the squares of a faint gradient in range
    gram = gram / trace
    bound = _norm(gram) + 1e-30  # of the largest eigenvalue
    gram, identity = gram / bound, paddle.eye(len(gram))
    factor = identity * (size / (trace.sqrt() * bound.sqrt()))
    first, third, fifth = _COEFFICIENTS
    for left in reversed(range(_ROUNDS)):
        turn = paddle.addmm(gram, gram, gram, beta=third, alpha=fifth).add_(identity * first)
        factor = turn @ factor
        if left:
            gram = turn @ gram @ turn
    return factor @ matrix if wide else matrix @ factor


def _norm(tensor: paddle.Tensor) -> paddle.Tensor:
    return tensor.square().sum().sqrt()
