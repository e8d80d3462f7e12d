"""Sums the ranks' gradients, in a few large buckets.

`paddle.DataParallel` would do this only if every parameter gets a gradient, or else with a copy to the host in each
step. And under gloo it aborts in the middle of `backward` whenever a peer is 30 s behind.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import paddle

from psenet.errors import ConfigError
from psenet.launcher.runtime.process_group import ProcessGroup

_BUCKET_VALUES = 2**22


class Gradients:
    def __init__(self, parameters: Sequence[paddle.Tensor], group: ProcessGroup, overlap: bool) -> None:
        """`overlap` sends each bucket during the last backward pass, as soon as it and those before it are whole."""
        self._parameters, self._group = parameters, group
        self._buckets = list(_buckets(parameters)) if group.size > 1 else []
        self._sent: list[paddle.Tensor] = []
        self._running: list[Any] = []
        #: During the last backward pass, the whole gradients so far by parameter number. Else None.
        self._whole: dict[int, paddle.Tensor] | None = None
        for number, parameter in enumerate(parameters) if overlap and self._buckets else ():
            parameter.register_hook(partial(self._arrive, number))

    def backward(self, loss: paddle.Tensor, last: bool) -> None:
        self._whole = {} if last else None
        loss.backward()
        self._whole = None

    def exchange(self, values: paddle.Tensor) -> list[float]:
        """Sum the gradients and `values` over all ranks. Returns the latter, and then the gradient's squared norm.

        That is the step's only transfer from the device. A parameter that got no gradient on any rank still has none.
        """
        gradients = [self._dense(parameter) for parameter in self._parameters]
        if not self._buckets:
            return self._group.read(paddle.concat([values, _squared_norm(gradients)]))
        values = paddle.concat([paddle.to_tensor([float(gradient is not None) for gradient in gradients]), values])
        rest = [self._flatten(bucket, gradients) for bucket in self._buckets[len(self._sent) :]]
        self._group.all_reduce(*rest, values)
        while self._running:
            self._running.pop().wait()
        sums, self._sent = [*self._sent, *rest], []
        totals = self._group.read(paddle.concat([values, _squared_norm(sums)]))
        for bucket, flat in zip(self._buckets, sums, strict=True):
            start = 0
            for number in bucket:
                parameter = self._parameters[number]
                if totals[number]:
                    parameter.grad = flat[start : start + _count(parameter)].reshape(parameter.shape)
                start += _count(parameter)
        return totals[len(gradients) :]

    def scale(self, factor: float) -> None:
        for parameter in self._parameters if factor != 1 else ():
            if parameter.grad is not None:
                parameter.grad.detach().scale_(factor)

    def clear(self) -> None:
        for parameter in self._parameters:
            parameter.clear_gradient(False)  # frees it for the forward pass, when memory is scarcest

    def _arrive(self, number: int, gradient: paddle.Tensor) -> None:
        if self._whole is None:
            return
        earlier = self._parameters[number].grad
        self._whole[number] = gradient if earlier is None else gradient + earlier
        for bucket in self._buckets[len(self._sent) :]:  # in one order on all ranks, whatever their graphs
            if not all(member in self._whole for member in bucket):
                return
            self._sent.append(self._flatten(bucket, self._whole))
            self._running.append(self._group.start_all_reduce(self._sent[-1]))

    def _flatten(
        self, bucket: list[int], gradients: Sequence[paddle.Tensor] | dict[int, paddle.Tensor]
    ) -> paddle.Tensor:
        with paddle.no_grad():
            pieces = [paddle.zeros_like(self._parameters[n]) if gradients[n] is None else gradients[n] for n in bucket]
            return paddle.concat([piece.reshape([-1]) for piece in pieces])

    @staticmethod
    def _dense(parameter: paddle.Tensor) -> paddle.Tensor | None:
        if (gradient := parameter.grad) is not None and gradient.is_selected_rows():
            raise ConfigError(f"{parameter.name} has a sparse gradient. Build its Embedding with sparse=False.")
        return None if gradient is None else gradient.detach()


def _buckets(parameters: Sequence[paddle.Tensor]) -> Iterator[list[int]]:
    """The parameters' numbers, last first, as the backward pass reaches them. A bucket has one type."""
    bucket: list[int] = []
    size = 0
    for number in reversed(range(len(parameters))):
        if bucket and (size >= _BUCKET_VALUES or parameters[number].dtype != parameters[bucket[0]].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(number)
        size += _count(parameters[number])
    yield bucket


def _count(tensor: paddle.Tensor) -> int:
    return math.prod(tensor.shape)


def _squared_norm(tensors: Sequence[paddle.Tensor | None]) -> paddle.Tensor:
    squares = [paddle._C_ops.squared_l2_norm(one).reshape([1]).astype("float32") for one in tensors if one is not None]
    return paddle.concat(squares).sum(keepdim=True) if squares else paddle.zeros([1])
