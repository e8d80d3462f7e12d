"""The operations of a network on channels-last maps, and their gradients.

Each operation computes at once. If anything that it read wants a gradient, it notes a step on the `Tape` that holds
only what the gradient needs. `Tape.backward` takes the steps in reverse, and frees each as it goes.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from psenet.models.ops.cpu import kernels, onednn
from psenet.models.ops.cpu.onednn import as_map

Kernel = kernels.Convolution | kernels.ConvolutionByLevel | kernels.TransposedConvolution


class Gradient:
    """The sum of what flows back to one value. It outlives the value."""

    def __init__(self) -> None:
        self._total: np.ndarray | None = None

    def add(self, part: np.ndarray) -> None:
        self._total = part if self._total is None else onednn.add(self._total, part)

    def take(self) -> np.ndarray | None:
        total, self._total = self._total, None
        return total


class Value(NamedTuple):
    """A map (N, C, H, W) or a parameter."""

    array: np.ndarray
    #: None if nobody wants it.
    gradient: Gradient | None = None


class Tape:
    def __init__(self, dtype: np.dtype) -> None:
        #: The type in which convolutions read their maps.
        self.dtype = dtype
        self._steps: list[tuple[Gradient, np.dtype, Callable, list[Gradient | None]]] = []

    def backward(self) -> None:
        while self._steps:
            result, dtype, step, sources = self._steps.pop()
            if (slopes := result.take()) is not None:
                for source, part in zip(sources, step(as_map(slopes, dtype)), strict=True):
                    if source:
                        source.add(part)

    def _note(self, result: np.ndarray, sources: Sequence[Value | None], step: Callable) -> Value:
        """`step` maps the gradient of `result` to those of `sources`. It must not hold them, but only their arrays."""
        if not any(map(_wanted, sources)):
            return Value(result)
        gradient = Gradient()
        self._steps.append((gradient, result.dtype, step, [source.gradient if source else None for source in sources]))
        return Value(result, gradient)

    def convolve(
        self,
        inputs: Sequence[Value],
        kernel: Kernel,
        weight: Value | None = None,
        bias: Value | None = None,
        *,
        plus: Value | None = None,
        relu: bool = False,
        dtype: np.dtype | None = None,
    ) -> Value:
        """`weight` and `bias` are those that `kernel` holds, and are only needed for their gradients."""
        maps = [as_map(x.array, self.dtype) for x in inputs]
        y = kernel.forward(maps, dtype or self.dtype, plus.array if plus else None, relu)
        wanted, of_bias, rectified = [*map(_wanted, [*inputs, weight])], _wanted(bias), y if relu else None
        if _wanted(weight):
            kernel.unpack()

        def step(slopes: np.ndarray) -> list[np.ndarray | None]:
            slopes = slopes if rectified is None else onednn.relu_backward(rectified, slopes)
            return [*kernel.backward(maps, slopes, wanted), kernels.bias_gradient(slopes) if of_bias else None, slopes]

        return self._note(y, [*inputs, weight, bias, plus], step)

    def normalise(self, x: Value, norm: onednn.Norm, scale: Value, shift: Value) -> Value:
        source = x.array
        y, passed = onednn.normalise(source, norm)
        return self._note(y, [x, scale, shift], lambda slopes: onednn.normalise_backward(source, norm, passed, slopes))

    def add(self, x: Value, y: Value, *, relu: bool = False, overwrite: bool = False) -> Value:
        """With `overwrite`, the sum takes the memory of `x`."""
        total = onednn.add(x.array, y.array, relu=relu, out=x.array if overwrite else None)
        if relu:
            return self._note(total, [x, y], lambda slopes: [onednn.relu_backward(total, slopes)] * 2)
        return self._note(total, [x, y], lambda slopes: [slopes] * 2)

    def relu(self, x: Value) -> Value:
        y = onednn.relu(x.array)
        return self._note(y, [x], lambda slopes: [onednn.relu_backward(y, slopes)])

    def max_pool(self, x: Value, window: onednn.Window) -> Value:
        (y, places), shape = onednn.max_pool(x.array, window, training=_wanted(x)), x.array.shape
        return self._note(y, [x], lambda slopes: [onednn.max_pool_backward(shape, window, places, slopes)])

    def upsample(self, x: Value, size: Sequence[int]) -> Value:
        before = x.array.shape[2:]
        y = kernels.upsample(x.array, *size)
        return self._note(y, [x], lambda slopes: [kernels.upsample_backward(slopes, *before)])

    def shuffle(self, x: Value, factor: int) -> Value:
        return self._note(kernels.shuffle(x.array, factor), [x], lambda slopes: [kernels.unshuffle(slopes, factor)])


def _wanted(value: Value | None) -> bool:
    return bool(value and value.gradient)
