"""Gradients that have gradients themselves, for `create_graph`. The graph's calls are made again, in Paddle.

That happens within `paddle.grad`, and a second `paddle.grad` there would free the first one's memory. So the calls get
copies of their inputs, and a plain backward pass goes through them and stops at those.
"""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import paddle
from paddle.utils import flatten, map_structure

from psenet.models.ops.cpu.bridge import Gradients, attach
from psenet.models.ops.cpu.graph import Graph, Node

_LATER_ARGUMENTS = [None] if "dump_backward_graph_path" in inspect.signature(paddle.grad).parameters else []


def differentiate(graph: Graph, results: Sequence[Node], sources: Sequence[Node], slopes: Gradients) -> Gradients:
    """Those of `sources`. BatchNorm's statistics are copied too, and so stay as they are."""
    tensors = {source: _cut_off(source.tensor, source.wants) for source in graph.sources}

    def tensor_of(item: Any) -> Any:
        return tensors.get(item, item.tensor) if isinstance(item, Node) else item

    for function, arguments, keywords, result in graph.calls:
        made = function(*map_structure(tensor_of, arguments), **map_structure(tensor_of, keywords))
        tensors |= dict(zip(flatten(result), flatten(made), strict=True))
    copies = [tensors[source] for source in sources]
    return _through([tensors[node] for node in results], copies, [source.tensor for source in sources], slopes)


def _cut_off(tensor: paddle.Tensor, wants: bool) -> paddle.Tensor:
    copy = tensor.detach().clone().detach()
    copy.stop_gradient = not wants
    return copy


def _through(
    results: Sequence[paddle.Tensor],
    copies: Sequence[paddle.Tensor],
    inputs: Sequence[paddle.Tensor],
    slopes: Gradients,
) -> Gradients:
    """The gradients of `inputs`, given results that were computed from their `copies`."""
    outputs = [result for result, part in zip(results, slopes, strict=True) if part is not None]
    given = [part for part in slopes if part is not None]
    if not paddle.is_grad_enabled():
        return _backward(outputs, copies, given, create_graph=False)
    given_copies = [_cut_off(part, not part.stop_gradient) for part in given]
    gradients = _backward(outputs, copies, given_copies, create_graph=True)
    varying = [one for one in gradients if one is not None and not one.stop_gradient]
    if not varying:
        return gradients
    copies = [*copies, *(copy for copy in given_copies if not copy.stop_gradient)]
    inputs = [*inputs, *(part for part in given if not part.stop_gradient)]
    attached = iter(attach(varying, inputs, lambda slopes, _: _through(varying, copies, inputs, slopes)))
    return [one if one is None or one.stop_gradient else next(attached) for one in gradients]


def _backward(
    outputs: Sequence[paddle.Tensor], leaves: Sequence[paddle.Tensor], slopes: Gradients, create_graph: bool
) -> Gradients:
    found: dict[int, paddle.Tensor] = {}

    def keep(number: int, gradient: paddle.Tensor) -> None:
        with paddle.set_grad_enabled(create_graph):
            found[number] = gradient.clone()  # the leaf's own is cleared

    hooks = [leaf.register_hook(partial(keep, number)) for number, leaf in enumerate(leaves)]
    # With no inputs to look for, this is `backward`, which has no `create_graph` of its own.
    paddle.base.core.eager.run_partial_grad(outputs, [], slopes, True, create_graph, True, True, [], *_LATER_ARGUMENTS)
    for hook, leaf in zip(hooks, leaves, strict=True):
        hook.remove()
        leaf.clear_gradient(False)
    return [found.get(number) for number in range(len(leaves))]
