import numpy as np
import paddle
import pytest

from psenet.launcher.engine import gradients
from psenet.launcher.runtime.accelerators import Accelerator, Cpu
from psenet.launcher.runtime.node import Work
from psenet.launcher.runtime.placement import Placement
from psenet.launcher.runtime.signals import StopSignals
from psenet.launcher.runtime.supervisor import Supervisor
from tests.runs import linux_only


def exchanged(group):
    """Of four parameters, only rank 0 uses the second, and nobody the first. There are two passes."""
    gradients._BUCKET_VALUES, results = 1, []
    group.accelerator = Accelerator("cpu")  # as on a device, ranks enter a collective without meeting first
    for overlap in (False, True, None):
        parameters = [paddle.create_parameter([2], "float32") for _ in range(4)]
        exchange = gradients.Gradients(parameters, group, bool(overlap))
        if overlap is None:
            group.accelerator = Cpu("cpu")
            exchange = gradients.build_gradients(parameters, group)
            assert isinstance(exchange, gradients.SharedGradients)
        for _ in range(2):  # the first step sends nothing early
            gradients.clear_gradients(parameters)
            for last in (False, True):
                used = enumerate(parameters[1 + group.rank :], 1 + group.rank)
                exchange.backward(sum(number * (group.rank + 1.0) * tensor.sum() for number, tensor in used), last)
            sent = len(exchange._sent)
            totals = exchange.exchange(paddle.full([1], 0.25))
        results.append((sent, totals, [None if one.grad is None else one.grad.tolist() for one in parameters]))
    return results


@linux_only
def test_gradients_add_up_alike_after_and_during_the_backward_pass_and_in_shared_memory_whichever_each_rank_has():
    with StopSignals() as signals:
        ranks = Supervisor(placement=Placement("cpu", 2, 2, 1), signals=signals, stall_timeout=20).run(Work(exchanged))
    assert [[sent for sent, *_ in results] for results in ranks] == [[0, 3, 0], [0, 2, 0]]
    for _, totals, sums in (result for results in ranks for result in results):
        assert sums == [None, [2, 2], [12, 12], [18, 18]]
        assert totals == pytest.approx([0.5, np.square(sums[1:]).sum()])


class Averaged(paddle.autograd.PyLayer):
    """Has an all-reduce in the backward pass, as `sync_bn` has."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.clone()

    @staticmethod
    def backward(ctx, upstream):
        ctx.group.all_reduce(mean := upstream / ctx.group.size)
        return mean


def exchanged_between_all_reduces(group):
    """Three stages, each of which adds some parameters. In some steps rank 1 has other ones in them than rank 0."""
    gradients._BUCKET_VALUES = 1
    group.accelerator = Accelerator("cpu")
    parameters = [paddle.create_parameter([2], "float32") for _ in range(3)]
    exchange = gradients.Gradients(parameters, group, overlap=True)
    usual = [[0], [1], [2]]
    lacking, early, late = [[0], [1], []], [[0], [], [1, 2]], [[0, 2], [1], []]
    results = []
    for stages in (usual, usual, lacking, early, late, usual):
        gradients.clear_gradients(parameters)
        x = paddle.zeros([2])
        for index, numbers in enumerate(stages if group.rank else usual):
            x = Averaged.apply(x, group) if index else x
            x = sum((parameters[number] * 10.0**number * (group.rank + 1) for number in numbers), x)
        exchange.backward(x.sum(), last=True)
        sent = len(exchange._sent)
        exchange.exchange(paddle.zeros([1]))
        results.append((sent, [parameter.grad.tolist()[0] for parameter in parameters]))
    return results


@linux_only
def test_buckets_leave_between_other_all_reduces_in_one_order_whatever_each_ranks_graph():
    with StopSignals() as signals:
        supervisor = Supervisor(placement=Placement("cpu", 2, 2, 1), signals=signals, stall_timeout=20)
        ranks = supervisor.run(Work(exchanged_between_all_reduces))
    assert [sent for sent, _ in ranks[0]] == [0, 3, 3, 3, 3, 0]  # a late gradient ends the overlap
    whole = [3, 30, 300]
    for results in ranks:
        assert [sums for _, sums in results] == [whole, whole, [3, 30, 100], whole, whole, whole]
