"""Makes a computation with a backward pass of its own one step of Paddle's autograd.

A `PyLayer` cannot serve: Paddle crashes when `backward` comes to one a second time, as with `retain_graph`. So Paddle's
graph is made of reshapes that pass one-value tokens along, and hooks swap the real gradients in and out:

    input -> port -> token -> its square -> outlet -> result
"""

import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import paddle
from paddle import _C_ops

from psenet.system.tensors import sharing

Gradients = Sequence[paddle.Tensor | None]
#: Takes the gradients of the results, and whether the graph is retained. Gives those of the inputs.
Backward = Callable[[Gradients, bool], Gradients]


@cache
def _zero() -> paddle.Tensor:
    """A tensor that is made on import would start Paddle's default device, which may be a GPU."""
    return sharing(np.zeros(1, np.float32))


def attach(
    results: Sequence[paddle.Tensor], inputs: Sequence[paddle.Tensor], backward: Backward
) -> list[paddle.Tensor]:
    """The results, as functions of inputs that all want a gradient. None stands for a gradient that nothing gave.

    `backward` runs with gradients enabled exactly if its own are to have a graph.
    """
    witness = np.ones(1, np.float32)
    exchange = _Exchange(inputs, len(results), backward, weakref.ref(witness))
    ports = [_standing_for(one, _zero(), partial(exchange.give, number)) for number, one in enumerate(inputs)]
    token = _C_ops.add_n(ports)
    token.register_hook(exchange.go_back)
    square = token * token * sharing(witness)
    outlets = [_standing_for(square, one, partial(exchange.take, number)) for number, one in enumerate(results)]
    return [_C_ops.reshape(outlet, outlet.shape) for outlet in outlets]  # so the program's hooks come before ours


def _standing_for(parent: paddle.Tensor, values: paddle.Tensor, hook: Callable[..., paddle.Tensor]) -> paddle.Tensor:
    """A child of `parent` in the graph, with other values. The hook must turn its gradient into one for `parent`."""
    child = _C_ops.reshape(parent, parent.shape)
    child.get_tensor()._share_data_with(values.get_tensor())
    child._register_grad_hook(hook)
    return child


class _Exchange:
    """Only Paddle's graph holds the `witness`, so that is gone after a backward pass that does not retain the graph."""

    def __init__(self, inputs: Sequence[paddle.Tensor], results: int, backward: Backward, witness: weakref.ref) -> None:
        self._inputs = dict(enumerate(inputs))
        self._backward = backward
        self._witness = witness
        self._slopes: list[paddle.Tensor | None] = [None] * results
        self._gradients: dict[int, paddle.Tensor | None] = {}

    def take(self, number: int, slopes: paddle.Tensor) -> paddle.Tensor:
        self._slopes[number] = slopes
        return _zero().clone()

    def go_back(self, of_token: paddle.Tensor) -> None:
        """A square's gradient depends on what was squared, so it has a graph exactly under `create_graph`."""
        slopes = self._slopes
        self._slopes = [None] * len(slopes)
        backward = self._backward
        is_retained = self._witness() is not None
        if not is_retained:
            del self._backward
        with paddle.set_grad_enabled(not of_token.is_leaf):
            self._gradients = dict(enumerate(backward(slopes, is_retained)))

    def give(self, number: int, _: paddle.Tensor) -> paddle.Tensor:
        gradient = self._gradients.pop(number)
        tensor = self._inputs[number] if self._witness() is not None else self._inputs.pop(number)
        if gradient is not None:
            return gradient
        if tensor.is_leaf and tensor.grad is None:
            paddle.base.core.eager._add_backward_final_hook(partial(_forget_zeros, tensor))
        return paddle.zeros(tensor.shape, "float32")


def _forget_zeros(tensor: paddle.Tensor) -> None:
    """Only results that were not used depend on it, so an optimizer must leave it alone."""
    if tensor.grad is not None and not tensor.grad.numpy().any():
        tensor.clear_gradient(False)
