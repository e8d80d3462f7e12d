import numpy as np
import paddle
import pytest

from psenet.launcher.engine import gradients
from psenet.launcher.runtime.accelerators import Accelerator, Cpu, Placement
from psenet.launcher.runtime.node import Work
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
