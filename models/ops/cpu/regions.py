"""Computes a graph from tensors to tensors. All that Paddle sees of it are ordinary float32 ones, with gradients."""

from collections.abc import Sequence

import numpy as np
import paddle
from paddle import _C_ops

from psenet.models.ops.cpu import library, onednn, profile, replay
from psenet.models.ops.cpu.bridge import Gradients, attach
from psenet.models.ops.cpu.graph import Graph, Node
from psenet.models.ops.cpu.program import Program
from psenet.system.tensors import sharing


def compute(graph: Graph, results: Sequence[Node], dtype: np.dtype) -> list[paddle.Tensor]:
    """The results are distinct, and none is a source."""
    for node in results:
        node.readers += 1
    for source in graph.sources:
        if source.draw:
            source.tensor = source.draw()
    region = _Region(Program(graph, results, dtype))
    tensors = dict(zip(results, region.forward(), strict=True))
    if region.wanting:
        inputs = [source.tensor for source in region.sources]
        attached = attach([tensors[node] for node in region.wanting], inputs, region.backward)
        tensors |= dict(zip(region.wanting, attached, strict=True))
    return list(tensors.values())


def _sources_of(graph: Graph, results: Sequence[Node]) -> list[Node]:
    """Those that want a gradient, and can get one."""
    needed = set(results)
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.inputs)
    return [source for source in graph.sources if source.wants and source in needed]


class _Region:
    def __init__(self, program: Program) -> None:
        self.wanting = [node for node in program.results if node.wants]
        self.sources = _sources_of(program.graph, self.wanting)
        self._program = program

    def forward(self) -> list[paddle.Tensor]:
        with profile.timed():
            return [sharing(onednn.copy(array, library.empty(array.shape))) for array in self._run()]

    def backward(self, slopes: Gradients) -> Gradients:
        if paddle.is_grad_enabled():
            return replay.differentiate(self._program.graph, self.wanting, self.sources, slopes)
        with profile.timed():
            if not self._program.can_go_back:  # the graph was retained
                self._run()
            given = zip(self.wanting, slopes, strict=True)
            arrays = self._program.backward({node: _array(part) for node, part in given if part is not None})
            handed: set[int] = set()
            return [_own_tensor(arrays[node], node.shape, handed) if node in arrays else None for node in self.sources]

    def _run(self) -> list[np.ndarray]:
        with paddle.no_grad():
            sources = {source: _array(source.tensor) for source in self._program.graph.sources}
        return self._program.forward(sources)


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
