import copy

import numpy as np
import paddle
import pytest
from paddle import nn

from psenet.models.ops.batch_norm import synchronise_batch_norm


class Replay:
    """Stands in for peers: each all-reduce gives the sum of what all ranks sent in the round before."""

    def __init__(self, sums):
        self.sums = sums
        self.sent = []

    def all_reduce(self, tensor):
        self.sent.append(tensor.numpy())
        if self.sums:
            tensor.set_value(self.sums[len(self.sent) - 1])


def step(layer, x, upstream):
    x = paddle.to_tensor(x, stop_gradient=False)
    y = layer(x)
    (y * paddle.to_tensor(upstream)).sum().backward()
    gradients = {name: one.grad.numpy() for name, one in layer.named_parameters() if one.grad is not None}
    return {"y": y.numpy(), "dx": x.grad.numpy()}, gradients, [layer._mean.numpy(), layer._variance.numpy()]


def step_on_ranks(layer, x, upstream, cuts):
    """Each round makes one more of the three all-reduces right."""
    sums = []
    for _ in range(4):
        ranks = [Replay(sums) for _ in range(len(cuts) + 1)]
        results = []
        for peers, *share in zip(ranks, np.split(x, cuts), np.split(upstream, cuts), strict=True):
            own = copy.deepcopy(layer)
            synchronise_batch_norm(own, peers)
            results.append(step(own, *share))
        sums = [sum(sent) for sent in zip(*(peers.sent for peers in ranks), strict=True)]
    return zip(*results, strict=True)


def with_frozen_weights():
    layer = nn.BatchNorm2D(3)
    layer.weight.stop_gradient = layer.bias.stop_gradient = True
    return layer


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.BatchNorm1D(3), (7, 3)),
        (lambda: nn.BatchNorm1D(3, data_format="NLC"), (7, 5, 3)),
        (lambda: nn.BatchNorm2D(3, momentum=0.6, epsilon=1e-3), (7, 3, 4, 5)),
        (lambda: nn.BatchNorm2D(3, data_format="NHWC"), (7, 4, 5, 3)),
        (lambda: nn.BatchNorm2D(3, weight_attr=False, bias_attr=False), (7, 3, 4, 5)),
        (with_frozen_weights, (7, 3, 4, 5)),
        (lambda: nn.BatchNorm3D(3), (7, 3, 2, 3, 4)),
        (lambda: nn.BatchNorm(3, act="tanh"), (7, 3, 4, 5)),
    ],
)
def test_ranks_with_unequal_shares_give_what_one_gives_on_all_samples(build, shape):
    rng = np.random.default_rng(0)
    layer = build()
    for parameter in layer.parameters():
        parameter.set_value(rng.uniform(0.5, 1.5, 3).astype(np.float32))
    x, upstream = rng.normal(1, 2, (2, *shape)).astype(np.float32)

    maps, gradients, running = step_on_ranks(layer, x, upstream, cuts=[1, 5])
    whole_maps, whole_gradients, whole_running = step(layer, x, upstream)
    for key, whole in whole_maps.items():
        np.testing.assert_allclose(np.concatenate([own[key] for own in maps]), whole, atol=1e-5)
    assert gradients[0].keys() == whole_gradients.keys()
    for key, whole in whole_gradients.items():
        np.testing.assert_allclose(sum(own[key] for own in gradients), whole, atol=1e-4)
    np.testing.assert_allclose(running, [whole_running] * 3, atol=1e-5)


def test_a_small_variance_survives_beside_a_large_mean():
    x = np.random.default_rng(0).normal(5000, 1, (7, 3, 4, 5)).astype(np.float32)
    maps, _, _ = step_on_ranks(nn.BatchNorm2D(3), x, x, cuts=[1, 5])
    centred = x - x.mean((0, 2, 3), np.float64, keepdims=True)
    wanted = centred / centred.std((0, 2, 3), keepdims=True)
    np.testing.assert_allclose(np.concatenate([own["y"] for own in maps]), wanted, atol=3e-3)


#: Paddle logs each kernel that it selects, but for the one that adds up the two gradients of x.
KERNELS = """
import sys
from types import SimpleNamespace
from psenet.models.ops.batch_norm import nn, paddle, synchronise_batch_norm

plain, shared = nn.BatchNorm2D(4), nn.BatchNorm2D(4)
synchronise_batch_norm(shared, SimpleNamespace(all_reduce=lambda _: print("API kernel key", file=sys.stderr)))
for layer in (plain, shared):
    x, upstream = paddle.randn([2, 4, 3, 3]), paddle.randn([2, 4, 3, 3])
    x.stop_gradient = False
    layer(x)  # makes its constants
    print("BEGIN", file=sys.stderr)
    layer(x).backward(upstream)
    print("DONE", file=sys.stderr)
"""


def test_both_passes_take_at_most_twenty_kernel_calls_with_their_all_reduces(python):
    """The layer is not told the number of ranks, so that has no bearing."""
    log = python("-c", KERNELS, env={"GLOG_v": "6", "GLOG_minloglevel": "0"}).finish()
    plain, shared = (part.partition("DONE\n")[0].count("API kernel key") for part in log.split("BEGIN\n")[1:])
    assert plain == 2
    assert shared + 1 <= 20
