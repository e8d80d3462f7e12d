"""Runs a graph forward and backward, with what follows a convolution, a BatchNorm or a sum joined to it."""

import weakref
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle

from psenet.models.ops.cpu import kernels, onednn, operations
from psenet.models.ops.cpu.graph import Graph, Node
from psenet.models.ops.cpu.library import FLOAT32, Eltwise
from psenet.models.ops.cpu.onednn import RELU, Window
from psenet.models.ops.cpu.operations import (
    Activation,
    Backward,
    BatchNorm,
    Concatenation,
    Context,
    Convolution,
    Operation,
    Outcome,
    Product,
    Resizing,
    Sum,
)

#: By the id of each weight that is not being trained: a checksum, and the kernel that has it packed.
_packed: dict[int, tuple[Any, kernels.Kernel]] = {}


@dataclass
class _Step:
    run: Callable[..., Outcome]
    #: Its gradients come in this order. None stands for what it lacks.
    inputs: Sequence[Node | None]
    result: Node
    #: Whether the result may lie in the narrow type, and whether the next step may overwrite it.
    is_narrow: bool = False
    gives_its_result_away: bool = False


@dataclass(frozen=True)
class _Convolving:
    """A convolution, and the stored statistics, the sum and the function after it. Its inputs are in that order."""

    operation: Convolution
    maps: int
    weight: Node
    norm: BatchNorm | None = None
    then: Eltwise | None = None

    def __call__(self, context: Context, *arrays: Any) -> Outcome:
        maps = [onednn.as_map(x, context.dtype) for x in arrays[: self.maps]]
        weight, bias, plus, *vectors = arrays[self.maps :]
        wanted = context.wanted[: self.maps + 3]
        stored = self.norm.stored(*vectors) if self.norm else None
        weights = [None if one is None else onednn.as_rows(one) for one in (weight, bias)]
        if wanted[-3] or wanted[-2] or not isinstance(self.weight.tensor, paddle.base.framework.EagerParamBase):
            _packed.pop(id(self.weight.tensor), None)
            kernel = self._kernel(maps, weights, stored, is_packed_once=False)
        else:
            kernel = self._packed_kernel(maps, weights, stored)
        y, backward = operations.convolve(context._replace(wanted=wanted), kernel, maps, plus, self.then)
        nothing = [None] * len(vectors)
        return y, lambda slopes: [*backward(slopes), *nothing]

    def _kernel(
        self, maps: Sequence[np.ndarray], weights: Sequence[Any], norm: onednn.Norm | None, is_packed_once: bool
    ) -> kernels.Kernel:
        operation = self.operation
        if operation.transposed_to:
            return kernels.transposed(
                weights[0], weights[1], operation.window, operation.groups, operation.transposed_to, maps[0], norm
            )
        filter = onednn.Filter(weights[0], weights[1], operation.window, operation.groups)
        return kernels.convolution(filter.followed_by(norm) if norm else filter, maps, is_packed_once)

    def _packed_kernel(
        self, maps: Sequence[np.ndarray], weights: Sequence[Any], norm: onednn.Norm | None
    ) -> kernels.Kernel:
        """Paddle does not tell when a weight is written to, so a checksum does."""
        arrays = [array for array in (*weights, *(norm or ())[:4]) if array is not None]
        key = (
            [(array.ctypes.data, array.shape, zlib.crc32(array.data)) for array in arrays],
            [x.shape[1:] if self.operation.transposed_to else x.shape[1] for x in maps],
            self.operation,
            self.norm,
        )
        tensor = self.weight.tensor
        known = _packed.get(id(tensor))
        if not known or known[0][1:] != key:
            number = id(tensor)
            watcher = weakref.ref(tensor, lambda _: _packed.pop(number, None))
            known = _packed[number] = (watcher, *key), self._kernel(maps, weights, norm, is_packed_once=True)
        return known[1]


class _Planner:
    """A convolution stands where the last of its nodes stood, so all that it reads is there by then.

    Any other step stands at its first, so a BatchNorm that is called twice updates its statistics in order.
    """

    def __init__(self, graph: Graph) -> None:
        self._readers = {source: node for node in graph.nodes for source in node.inputs}
        self._joined: set[Node] = set()
        #: Those that a later step does without.
        self._dropped: set[Node] = set()
        steps = {node: self._step_from(node) for node in graph.nodes if node not in self._joined}
        places = {step.result if isinstance(step.run, _Convolving) else node: step for node, step in steps.items()}
        self.steps = [places[node] for node in graph.nodes if node in places and node not in self._dropped]

    def _step_from(self, node: Node) -> _Step:
        operation = node.operation
        assert operation
        if isinstance(operation, Convolution):
            return self._convolution(node, operation)
        if isinstance(operation, BatchNorm | Sum) and (
            rectified := self._next(node, lambda then: then == Activation(RELU))
        ):
            self._joined.add(rectified)
            return _Step(replace(operation, relu=True).run, node.inputs, rectified)
        is_narrow = isinstance(operation, Product) and bool(self._next(node, _is_a(Activation)))
        return _Step(operation.run, node.inputs, node, is_narrow, operation.gives_its_result_away)

    def _convolution(self, node: Node, operation: Convolution) -> _Step:
        x, weight, bias = (*node.inputs, None)[:3]
        assert x
        assert weight
        maps = self._levels(x, operation) or [x]
        step = _Convolving(operation, len(maps), weight)
        vectors: Sequence[Node] = ()
        plus = None
        norm = self._next(node, _is_a(BatchNorm))
        if norm and isinstance(norm.operation, BatchNorm) and _can_fold(node, norm, norm.operation):
            step = replace(step, norm=norm.operation)
            vectors = norm.inputs[1:]
            node = self._join(norm)
        total = self._next(node, _is_a(Sum))
        if total and total.inputs[0].shape == total.inputs[1].shape:
            (plus,) = (other for other in total.inputs if other is not node)
            node = self._join(total)
        activation = self._next(node, _is_a(Activation))
        if activation and isinstance(activation.operation, Activation):
            function = activation.operation.function
            if not onednn.hides_nan(function) and (onednn.needs_only_result(function) or not activation.wants):
                step = replace(step, then=function)
                node = self._join(activation)
        is_narrow = bool(norm or activation) and node in self._readers
        return _Step(step, [*maps, weight, bias, plus, *vectors], node, is_narrow, step.then is None)

    def _levels(self, x: Node, operation: Convolution) -> list[Node] | None:
        """The maps of a pyramid, if `x` joins its finest level with two or more that were resized for that alone."""
        if x.operation != Concatenation(1) or x.readers > 1 or operation != Convolution(Window.centred(3), 1):
            return None
        finest, *resized = x.inputs
        upsampling = Resizing(kernels.bilinear, (x.shape[2], x.shape[3]))
        if len(resized) < 2 or not all(level.operation == upsampling and level.readers == 1 for level in resized):
            return None
        self._dropped.update((x, *resized))
        return [finest, *(level.inputs[0] for level in resized)]

    def _next(self, node: Node, fits: Callable[[Operation | None], bool]) -> Node | None:
        """The one reader of a node, if that can be joined to it."""
        reader = self._readers.get(node)
        if reader is None or node.readers > 1 or reader in self._joined or not fits(reader.operation):
            return None
        return reader if reader.inputs[0] is node or isinstance(reader.operation, Sum) else None

    def _join(self, node: Node) -> Node:
        self._joined.add(node)
        return node


def _is_a(kind: type) -> Callable[[object], bool]:
    return lambda operation: isinstance(operation, kind)


def _can_fold(convolution: Node, norm: Node, operation: BatchNorm) -> bool:
    weights = (*convolution.inputs[1:], *norm.inputs[1:])
    return operation.momentum is None and not any(node.wants for node in weights)


#: The steps whose results want a gradient, in order.
Tape = list[tuple[_Step, Backward]]


def forward(
    graph: Graph, results: Sequence[Node], values: dict[Node, np.ndarray], dtype: np.dtype
) -> tuple[dict[Node, np.ndarray], Tape]:
    """From the `values` of the sources, which are used up. `results` must count among their nodes' readers."""
    steps = _Planner(graph).steps
    last_readers = {node: step for step in steps for node in step.inputs}
    given_away = {step.result for step in steps if step.gives_its_result_away and step.result.readers == 1}
    wide = set() if dtype == FLOAT32 else _after_the_last_products(graph, results)
    tape: Tape = []
    for step in steps:
        inputs = step.inputs
        result_dtype = dtype if step.is_narrow and step.result not in wide else FLOAT32
        wanted = [bool(node and node.wants) for node in inputs]
        context = Context(wanted, dtype, result_dtype, inputs[0] in given_away)
        values[step.result], backward = step.run(context, *[node and values[node] for node in inputs])
        if step.result.wants:
            tape.append((step, backward))
        del backward
        for node in inputs:
            if node and last_readers[node] is step and node not in results:
                values.pop(node, None)
    return values, tape


def _after_the_last_products(graph: Graph, results: Sequence[Node]) -> set[Node]:
    """These stay in float32, or a result would have only 8 bits, and a probability near 1 would be 1."""
    found = set(results)
    for node in reversed(graph.nodes):
        if node in found and not isinstance(node.operation, Convolution | Product):
            found.update(node.inputs)
    return found


def backward(tape: Tape, slopes: dict[Node, np.ndarray]) -> dict[Node, np.ndarray]:
    """From the gradients of some results to those of their sources. Both arguments are used up, which frees memory."""
    while tape:
        step, go_back = tape.pop()
        if step.result not in slopes:
            continue
        for node, part in zip(step.inputs, go_back(slopes.pop(step.result)), strict=True):
            if node and node.wants and part is not None:
                slopes[node] = operations.add_up(slopes[node], part) if node in slopes else part
    return slopes
