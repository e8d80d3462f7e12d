"""Sums the ranks' gradients, in a few large buckets, or through shared memory for the CPU ranks of one machine.

`paddle.DataParallel` would do this only if every parameter gets a gradient, or else with a copy to the host in each
step. And under gloo it aborts in the middle of `backward` whenever a peer is 30 s behind.
"""

import contextlib
import itertools
import math
import mmap
import os
import uuid
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle

from psenet.errors import ConfigError
from psenet.launcher.engine import in_place
from psenet.launcher.engine.in_place import dense_float32, suits, view
from psenet.launcher.runtime.process_group import ProcessGroup
from psenet.system.tensors import constant, sharing

_BUCKET_VALUES = 2**22
_CACHED_VALUES = 2**15
_PURPOSE = "exchanging gradients"


class Exchange:
    """Follows which parameters are trained, since a layer may be unfrozen in mid-run."""

    def __init__(self, parameters: Sequence[paddle.Tensor], group: ProcessGroup, may_overlap: bool = False) -> None:
        self._parameters = parameters
        self._group = group
        self._may_overlap = may_overlap
        self._frozen = list(parameters)
        self._gradients: Gradients | None = None

    @property
    def gradients(self) -> "Gradients":
        """Those of all parameters that have ever been trained. All ranks must unfreeze a layer in the same step."""
        if self._gradients is None or not all(parameter.stop_gradient for parameter in self._frozen):
            self._frozen = [parameter for parameter in self._frozen if parameter.stop_gradient]
            frozen = set(map(id, self._frozen))
            trained = [parameter for parameter in self._parameters if id(parameter) not in frozen]
            self._gradients = build_gradients(trained, self._group, self._may_overlap)
        return self._gradients

    def backward(self, loss: paddle.Tensor, last: bool) -> None:
        """The code that made `loss` may have unfrozen a layer."""
        self.gradients.backward(loss, last)

    def average(self, share: float) -> None:
        """`share` is this rank's part of the batch."""
        for parameter in self._parameters:
            if (gradient := dense_gradient(parameter)) is not None:
                gradient.scale_(share)
        self.gradients.exchange(paddle.zeros([1]))


def build_gradients(parameters: Sequence[paddle.Tensor], group: ProcessGroup, may_overlap: bool = True) -> "Gradients":
    if group.size > 1 and parameters and all(map(suits, parameters)):
        rows = shared_floats((group.size + 1, sum(map(_count, parameters))), group)
        if rows is not None:
            return SharedGradients(parameters, group, rows)
    return Gradients(parameters, group, overlap=may_overlap and not group.accelerator.is_host)


class Gradients:
    """With `overlap`, buckets leave during the last backward pass, as soon as they and those before them are whole.

    That pass may have all-reduces of its own, as with `sync_bn`. They cut it into turns, and all ranks must send a
    bucket in the same turn, though their graphs may differ. So each takes the turn in which rank 0 had it whole in the
    step before, and leaves at that turn's end at the latest. The first step has nothing to go by, and sends last.
    """

    def __init__(self, parameters: Sequence[paddle.Tensor], group: ProcessGroup, overlap: bool) -> None:
        self._parameters = parameters
        self._group = group
        self._buckets = list(buckets(parameters)) if group.size > 1 and parameters else []
        self._sent: list[paddle.Tensor] = []
        self._running: list[Any] = []
        #: During the last backward pass, the whole gradients so far by parameter number. Else None.
        self._whole: dict[int, paddle.Tensor] | None = None
        self._turn = 0
        #: For each bucket, the turn in which it leaves.
        self._agreed_turns = [math.inf] * len(self._buckets)
        #: For the first buckets, the turn in which this rank had them whole.
        self._own_turns: list[int] = []
        #: Whether a bucket may lack a gradient that came late, or in pieces as a shared layer's under `recompute`.
        self._sent_too_early = False
        self._overlap = overlap and bool(self._buckets)
        if self._overlap:
            for number, parameter in enumerate(parameters):
                if not parameter.stop_gradient:
                    parameter.register_hook(partial(self._arrive, number))

    def backward(self, loss: paddle.Tensor, last: bool) -> None:
        if not (last and self._overlap):
            loss.backward()
            return
        self._whole = {}
        self._turn = 0
        self._own_turns = []
        self._group.before_all_reduce = self._end_turn
        try:
            loss.backward()
        finally:
            self._whole = None
            self._group.before_all_reduce = None

    def exchange(self, values: paddle.Tensor) -> list[float]:
        """Sum the gradients and `values` over all ranks. Returns the latter, and then the gradient's squared norm.

        That is the step's only transfer from the device. A parameter that got no gradient on any rank still has none.
        """
        gradients = [dense_gradient(parameter) for parameter in self._parameters]
        if not self._buckets:
            return self._group.read(paddle.concat([values, squared_norm(gradients, self._group.threads)]))
        notes = [self._sent_too_early, *(gradient is not None for gradient in gradients), *self._proposed_turns()]
        message = paddle.concat([constant(np.array(notes, np.float32)), values])
        rest = [self._flatten(bucket, gradients) for bucket in self._buckets[len(self._sent) :]]
        self._group.all_reduce(*rest, message)
        while self._running:
            self._running.pop().wait()
        sums = [*self._sent, *rest]
        self._sent = []
        sent_too_early, *totals = self._group.read(paddle.concat([message, squared_norm(sums)]))
        if sent_too_early:
            self._sent_too_early = False
            self._overlap = False
            return self.exchange(values)
        users, totals = totals[: len(gradients)], totals[len(gradients) :]
        self._agreed_turns, totals = totals[: len(self._buckets)], totals[len(self._buckets) :]
        self._set_gradients(sums, users)
        return totals

    def _proposed_turns(self) -> list[int]:
        """Only rank 0 proposes, so the sums are its own. A bucket that it never had whole gets the last turn."""
        if self._group.rank:
            return [0] * len(self._buckets)
        return self._own_turns + [self._turn] * (len(self._buckets) - len(self._own_turns))

    def _set_gradients(self, sums: list[paddle.Tensor], users: list[float]) -> None:
        for bucket, flat in zip(self._buckets, sums, strict=True):
            start = 0
            for number in bucket:
                parameter = self._parameters[number]
                if users[number]:
                    parameter.grad = flat[start : start + _count(parameter)].reshape(parameter.shape)
                start += _count(parameter)

    def _arrive(self, number: int, gradient: paddle.Tensor) -> None:
        if self._whole is None:
            return
        earlier = self._parameters[number].grad
        is_late = bool(self._sent) and number >= self._buckets[len(self._sent) - 1][-1]
        self._sent_too_early |= is_late or number in self._whole
        self._whole[number] = gradient if earlier is None else gradient + earlier
        for bucket in self._buckets[len(self._own_turns) :]:
            if not all(member in self._whole for member in bucket):
                break
            self._own_turns.append(self._turn)
        self._send_due(len(self._own_turns))

    def _end_turn(self) -> None:
        self._send_due(len(self._buckets))
        self._turn += 1

    def _send_due(self, count: int) -> None:
        """Those of the first `count` buckets whose turn has come."""
        assert self._whole is not None
        for index in range(len(self._sent), count):
            if self._agreed_turns[index] > self._turn:
                return
            bucket = self._buckets[index]
            gradients = {number: self._whole.get(number, self._parameters[number].grad) for number in bucket}
            self._sent.append(self._flatten(bucket, gradients))
            self._running.append(self._group.start_all_reduce(self._sent[-1]))

    def _flatten(
        self, bucket: list[int], gradients: Sequence[paddle.Tensor] | dict[int, paddle.Tensor]
    ) -> paddle.Tensor:
        with paddle.no_grad():
            pieces = [paddle.zeros_like(self._parameters[n]) if gradients[n] is None else gradients[n] for n in bucket]
            return paddle.concat([piece.reshape([-1]) for piece in pieces])


class SharedGradients(Gradients):
    """Each rank writes its gradients to its own row of `rows`, and then adds up some columns into the last row.

    The ranks meet after each of the two. So none writes what another still reads, however far ahead it gets.
    """

    def __init__(self, parameters: Sequence[paddle.Tensor], group: ProcessGroup, rows: np.ndarray) -> None:
        super().__init__(parameters, group, overlap=False)
        ends = list(itertools.accumulate(map(_count, parameters)))[:-1]
        self._own, self._sums = np.split(rows[group.rank], ends), np.split(rows[-1], ends)
        self._columns = np.array_split(rows, group.size, axis=1)[group.rank]

    def exchange(self, values: paddle.Tensor) -> list[float]:
        gradients = [None if (one := dense_gradient(p)) is None else dense_float32(one) for p in self._parameters]
        for gradient, own in zip(gradients, self._own, strict=True):
            own[:] = 0 if gradient is None else view(gradient)
        shares = self._group.gather(
            [gradient is not None for gradient in gradients] + values.numpy().tolist(), _PURPOSE
        )
        totals = [sum(column) for column in zip(*shares, strict=True)]
        square = sum(self._group.gather(self._add_columns(), _PURPOSE))
        for parameter, total, users in zip(self._parameters, self._sums, totals, strict=False):
            if users:  # the setter copies
                parameter.grad = sharing(total.reshape(parameter.shape))
        return [*totals[len(gradients) :], square]

    @np.errstate(over="ignore", invalid="ignore")  # the trainer tells of it
    def _add_columns(self) -> float:
        """Returns the squared norm of their sums, taken while each block is in the cache."""
        square = 0.0
        for start in range(0, self._columns.shape[1], _CACHED_VALUES):
            first, *others, total = self._columns[:, start : start + _CACHED_VALUES]
            for other in others:
                first = np.add(first, other, out=total)
            square += float(total @ total)
        return square


def clear_gradients(parameters: Sequence[paddle.Tensor]) -> None:
    for parameter in parameters:
        parameter.clear_gradient(False)  # frees it for the forward pass, when memory is scarcest


def shared_floats(shape: tuple[int, int], group: ProcessGroup) -> np.ndarray | None:
    """One array for all ranks, or None if any cannot reach rank 0's memory, as from another machine.

    It has no name in any folder, so it takes no room in a small /dev/shm, and no crash leaves it behind.
    """
    name, path, memory, size = f"psenet-{uuid.uuid4().hex}", "", None, 4 * math.prod(shape)
    with contextlib.ExitStack() as stack:
        if group.rank == 0 and hasattr(os, "memfd_create"):
            with contextlib.suppress(OSError):
                file = stack.enter_context(open(os.memfd_create(name), "r+b"))
                file.truncate(size)
                path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        name, path = group.gather([name, path], _PURPOSE)[0]
        with contextlib.suppress(OSError):
            if name in os.readlink(path):
                memory = mmap.mmap(stack.enter_context(open(path, "r+b")).fileno(), size)
        everywhere = all(group.gather(memory is not None, _PURPOSE))
    return np.frombuffer(memory, np.float32).reshape(shape) if memory and everywhere else None


def buckets(parameters: Sequence[paddle.Tensor]) -> Iterator[list[int]]:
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


def dense_gradient(parameter: paddle.Tensor) -> paddle.Tensor | None:
    gradient = parameter.grad
    if gradient is not None and gradient.is_selected_rows():
        raise ConfigError(f"{parameter.name} has a sparse gradient. Build its Embedding with sparse=False.")
    return None if gradient is None else gradient.detach()


def _count(tensor: paddle.Tensor) -> int:
    return math.prod(tensor.shape)


def squared_norm(tensors: Sequence[paddle.Tensor | None], threads: int = 1) -> paddle.Tensor:
    present = [one for one in tensors if one is not None]
    if paddle.get_device() == "cpu" and all(map(suits, present)):
        return paddle.full([1], in_place.squared_norm(present, threads), "float64").astype("float32")
    squares = [paddle._C_ops.squared_l2_norm(one) for one in present]
    squares = [one if one.dtype == paddle.float32 else one.astype("float32") for one in squares]
    return paddle.add_n(squares).reshape([1]) if squares else paddle.zeros([1])
