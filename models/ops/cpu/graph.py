"""What a traced call would compute: its operations in order, and the tensors that they read."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import paddle

from psenet.models.ops.cpu.operations import Operation

Shape = tuple[int, ...]

#: With fewer values than this for each operation, our Python takes longer than Paddle's arithmetic.
LEAST_VALUES_FOR_EACH = 2**10


class Unsupported(BaseException):
    """The call must run in Paddle. It is no `Exception`, so that a `forward` does not take it for one of its own."""


class Node:
    """A source has a tensor, or a way to draw one. Any other node has an operation."""

    __slots__ = "draw", "inputs", "operation", "readers", "shape", "tensor", "wants"

    def __init__(self, shape: Sequence[int], operation: Operation | None = None, inputs: Sequence["Node"] = ()) -> None:
        self.shape: Shape = tuple(shape)
        self.operation = operation
        self.inputs = tuple(inputs)
        self.tensor: Any = None
        self.draw: Callable[[], paddle.Tensor] | None = None
        #: Whether it needs a gradient, and how many operations and results read it.
        self.wants: bool = any(node.wants for node in inputs)
        self.readers = 0


class Call(NamedTuple):
    """Of one of Paddle's functions, with nodes in the place of tensors."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    result: Any


class Graph:
    def __init__(self) -> None:
        self.sources: list[Node] = []
        self.nodes: list[Node] = []
        #: What would make the same nodes in Paddle.
        self.calls: list[Call] = []
        #: Why it cannot serve, even if the traced code has caught that.
        self.obstacle: str | None = None
        self._by_tensor: dict[int, Node] = {}
        self._takes_gradients = paddle.is_grad_enabled()

    @property
    def pays(self) -> bool:
        """Whether it gains more than the change from Paddle's tensors and back costs."""
        values = sum(math.prod(node.shape) for node in (*self.sources, *self.nodes))
        if values < LEAST_VALUES_FOR_EACH * len(self.nodes):
            return False
        return any(node.operation and node.operation.pays(node.shape, node.inputs[0].shape) for node in self.nodes)

    def refuse(self, reason: str) -> Unsupported:
        self.obstacle = self.obstacle or reason
        return Unsupported(reason)

    def source(self, tensor: paddle.Tensor) -> Node:
        if id(tensor) not in self._by_tensor:
            node = self._by_tensor[id(tensor)] = Node(tensor.shape)
            node.tensor = tensor
            node.wants = self._takes_gradients and not tensor.stop_gradient
        return self._by_tensor[id(tensor)]

    def drawn(self, shape: Sequence[int], draw: Callable[[], paddle.Tensor]) -> Node:
        """Nothing is drawn until the whole call is known to be supported."""
        node = Node(shape)
        node.draw = draw
        return node

    def add(self, operation: Operation, shape: Sequence[int], inputs: Sequence[Node]) -> Node:
        if not shape or min(shape) < 1:
            raise self.refuse("a result with no axes or no values")
        for node in inputs:
            if node.operation is None and not node.readers:
                self._admit(node)
            node.readers += 1
        self.nodes.append(Node(shape, operation, inputs))
        return self.nodes[-1]

    def _admit(self, source: Node) -> None:
        tensor = source.tensor
        if tensor is not None:
            is_plain = tensor.is_dense() and tensor._is_initialized() and tensor.place.is_cpu_place()
            if not (is_plain and tensor.dtype == paddle.float32 and 0 not in source.shape):
                raise self.refuse("a tensor that is empty, or is not float32 on the CPU")
        self.sources.append(source)
