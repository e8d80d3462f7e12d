"""Muon (Jordan et al., 2024): a matrix moves along its momentum with all singular values made about equal.

Directions that the gradient hardly shows then learn as fast as the loudest, which saves many steps in a short run.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import paddle

from psenet.launcher.engine import in_place

#: A tensor, or a NumPy array. NumPy's products are the faster on a CPU, where it computes half of a symmetric one.
Values = Any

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

    def __init__(self, parameters: Mapping[str, paddle.Tensor], decay: float, threads: int, fast_cpu: bool) -> None:
        self._parameters = parameters
        self._decay = decay
        self._threads = threads
        self._fast_cpu = fast_cpu
        #: From a parameter's first update on: its velocity, and the norm that it had then.
        self._slots: dict[str, paddle.Tensor] = {}

    @paddle.no_grad()
    def step(self, learning_rate: float, scale: float) -> None:
        updates = [
            (weights, weights.grad, *self._slots_of(name))
            for name, weights in self._parameters.items()
            if weights.grad is not None and not weights.stop_gradient
        ]
        if self._fast_cpu and all(in_place.suits(weights) for weights, *_ in updates):
            sizes = [math.prod(weights.shape) for weights, *_ in updates]
            in_place.share_out(partial(self._step_in_place, learning_rate, scale), updates, sizes, self._threads)
            return
        for weights, gradient, velocity, norm in updates:
            gradient = gradient.astype("float32") * scale
            velocity.scale_(_MOMENTUM).add_(gradient)
            if self._decay:
                weights.scale_(1 - learning_rate * self._decay)
            with _without_tf32():
                weights.subtract_(
                    _change(velocity, gradient, norm * learning_rate, len(weights)).reshape(weights.shape)
                )

    def _step_in_place(self, learning_rate: float, scale: float, updates: list[tuple[paddle.Tensor, ...]]) -> None:
        for update in updates:
            tensors = [in_place.dense_float32(tensor) for tensor in update]
            weights, gradient, velocity, norm = map(in_place.view, tensors)
            if scale != 1:
                gradient = gradient * scale
            velocity *= _MOMENTUM
            velocity += gradient
            if self._decay:
                weights *= 1 - learning_rate * self._decay
            weights -= _change(velocity, gradient, norm * learning_rate, len(tensors[0])).ravel()

    def _slots_of(self, name: str) -> tuple[paddle.Tensor, paddle.Tensor]:
        if f"{name}/muon_norm" not in self._slots:
            self._slots[f"{name}/muon_velocity"] = paddle.zeros_like(self._parameters[name])
            self._slots[f"{name}/muon_norm"] = _norm(self._parameters[name]).reshape([1])
        return self._slots[f"{name}/muon_velocity"], self._slots[f"{name}/muon_norm"]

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


def _change(velocity: Values, gradient: Values, size: Values, rows: int) -> Values:
    """A matrix. `size` is the weights' first norm times the learning rate."""
    ahead = velocity * _MOMENTUM  # Nesterov's
    ahead += gradient
    ahead = ahead.reshape([rows, -1])
    return orthogonalised(ahead, size * (RELATIVE_RATE / math.sqrt(min(ahead.shape))))


def orthogonalised(matrix: Values, size: Values) -> Values:
    """The matrix with each singular value brought to about `size`, unless it is under a hundredth of the largest.

    Newton and Schulz's iteration runs on the small Gram matrix, so the large one is multiplied only twice. Each round
    turns by a quadratic of the Gram matrix. With its square completed, that is a symmetric product too.
    """
    wide = matrix.shape[0] <= matrix.shape[1]
    gram = _gram(matrix if wide else matrix.T)
    trace = gram.diagonal().sum() + 1e-30  # keeps the squares of a faint gradient in range
    gram /= trace
    bound = _norm(gram) + 1e-30  # of the largest eigenvalue
    gram /= bound

    first, third, fifth = _COEFFICIENTS
    shift = third / (2 * fifth)
    identity = np.eye(len(gram), dtype=gram.dtype) if isinstance(gram, np.ndarray) else paddle.eye(len(gram))
    inner = identity * shift
    outer = identity * (first - fifth * shift**2)
    factor = None
    for left in reversed(range(_ROUNDS)):
        turn = _gram(gram + inner)
        turn *= fifth
        turn += outer
        factor = turn * (size / (trace**0.5 * bound**0.5)) if factor is None else turn @ factor
        if left:
            gram = turn @ gram @ turn
    return factor @ matrix if wide else matrix @ factor


def _gram(rows: Values) -> Values:
    return rows @ rows.T if isinstance(rows, np.ndarray) else paddle.matmul(rows, rows, transpose_y=True)


def _norm(values: Values) -> Values:
    return (values * values).sum() ** 0.5
