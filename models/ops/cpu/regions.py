"""Computes a graph from tensors to tensors. All that Paddle sees of it are ordinary float32 ones, with gradients."""

import weakref
from collections.abc import Mapping, Sequence

import numpy as np
import paddle
from paddle import _C_ops
from paddle.base.framework import EagerParamBase

from psenet.models.ops.cpu import library, onednn, operations, profile, program, replay
from psenet.models.ops.cpu.bridge import Gradients, attach
from psenet.models.ops.cpu.graph import Graph, Node
from psenet.system.tensors import sharing


def would_spread_infinities(graph: Graph) -> bool:
    """Our kernels mix whole tiles of a map, so one value that is not finite would spoil more than in Paddle."""
    if not any(isinstance(node.operation, operations.ON_WINDOWS) for node in graph.nodes):
        return False
    with paddle.no_grad(), np.errstate(all="ignore"):
        return not all(np.isfinite(_array(source.tensor).sum()) for source in _inputs(graph))


def compute(graph: Graph, results: Sequence[Node], dtype: np.dtype) -> list[paddle.Tensor]:
    """The results are distinct, and none is a source."""
    for node in results:
        node.readers += 1
    given = _inputs(graph)
    for source in given:
        if not (source.wants and source.tensor.is_leaf):
            # If the program's own tensor took in a result, as with `x.add_(block(x))`, it would be its own ancestor.
            source.tensor = _C_ops.reshape(source.tensor, list(source.shape))
    for source in graph.sources:
        if source.draw:
            source.tensor = source.draw()
    with profile.timed():
        with paddle.no_grad():
            arrays = {source: _array(source.tensor) for source in graph.sources}
        watched = {source: weakref.ref(arrays[source]) for source in given}
        values, tape = program.forward(graph, results, arrays, dtype)
        tensors = {node: sharing(onednn.copy(values[node], library.empty(node.shape))) for node in results}
    for wanting, needed in _independent_parts(graph, [node for node in results if node.wants]):
        region = _Region(graph, wanting, needed, tape, watched)
        inputs = [source.tensor for source in region.sources]
        tensors |= zip(wanting, attach([tensors[node] for node in wanting], inputs, region.backward), strict=True)
    return list(tensors.values())


def _inputs(graph: Graph) -> list[Node]:
    """The sources that the program gave, other than parameters."""
    return [source for source in graph.sources if not (source.draw or isinstance(source.tensor, EagerParamBase))]


def _independent_parts(graph: Graph, results: Sequence[Node]) -> list[tuple[list[Node], set[Node]]]:
    """Results whose gradients pass through a common operation, with the nodes that they pass through."""
    parts: list[tuple[list[Node], set[Node]]] = []
    for result in results:
        members, needed = [result], {result}
        for node in reversed(graph.nodes):
            if node in needed:
                needed.update(source for source in node.inputs if source.wants)
        for other in [part for part in parts if any(node.operation for node in part[1] & needed)]:
            parts.remove(other)
            members = other[0] + members
            needed |= other[1]
        parts.append((members, needed))
    return parts


class _Region:
    """The backward pass of some results. `watched` has each input's array for as long as the tape holds that."""

    def __init__(
        self,
        graph: Graph,
        results: Sequence[Node],
        needed: set[Node],
        tape: program.Tape,
        watched: Mapping[Node, weakref.ref],
    ) -> None:
        self.sources = [source for source in graph.sources if source in needed]
        self._graph = graph
        self._results = results
        self._tape = [(step, backward) for step, backward in tape if step.result in needed]
        self._versions = {source: source.tensor.inplace_version for source in watched}
        self._watched = watched

    def backward(self, slopes: Gradients, is_retained: bool) -> Gradients:
        if paddle.is_grad_enabled():
            self._require_unchanged(list(self._watched))
            return replay.differentiate(self._graph, self._results, self.sources, slopes)
        self._require_unchanged([source for source, array in self._watched.items() if array() is not None])
        with profile.timed():
            given = {node: _array(part) for node, part in zip(self._results, slopes, strict=True) if part is not None}
            arrays = program.backward(list(self._tape) if is_retained else self._tape, given)
            handed: set[int] = set()
            return [_own_tensor(arrays[node], node.shape, handed) if node in arrays else None for node in self.sources]

    def _require_unchanged(self, sources: Sequence[Node]) -> None:
        for source in sources:
            if source.tensor.inplace_version != self._versions[source]:
                raise RuntimeError(
                    f"A layer's input of shape {list(source.shape)} was changed in place, and its gradient needs the"
                    " old values. Change a clone of it instead."
                )


def _array(tensor: paddle.Tensor) -> np.ndarray:
    """A float32 tensor's own memory, which stays valid for as long as the array lives."""
    owner = tensor if tensor.is_contiguous() else tensor.detach().contiguous()
    owner = _C_ops.reshape(owner, [-1])  # unlike `tensor`, it cannot be given other memory
    return library.array_at(owner.data_ptr(), tensor.shape or [1], owner)


def _own_tensor(array: np.ndarray, shape: Sequence[int], handed: set[int]) -> paddle.Tensor:
    """Paddle may write to a gradient, so no two share their memory, and none shares that of another tensor."""
    is_ours = library.is_from_empty(array) and id(array.base) not in handed
    handed.add(id(array.base))
    if not (is_ours and array.dtype == library.FLOAT32 and array.flags.c_contiguous):
        array = onednn.copy(array, library.empty(array.shape))
    return sharing(array) if shape else sharing(array).reshape([])
