from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from paddle import nn

from psenet.models.ops.batch_norm import fold_batch_norm, freeze, freeze_batch_norm, synchronise_batch_norm
from psenet.models.ops.layers import FoldableNorm
from tests.models.test_network import assert_close, build, scatter_statistics, variable


def test_synchronising_keeps_the_weights_and_leaves_frozen_layers_frozen():
    model = build()
    freeze(model.backbone.stem)
    before = model.state_dict()
    exchanged = []
    synchronise_batch_norm(model, SimpleNamespace(all_reduce=exchanged.append))
    model(paddle.randn([2, 3, 64, 64]))
    assert len(exchanged) == 2 * (sum(isinstance(layer, nn.BatchNorm2D) for layer in model.sublayers()) - 1)
    assert [(key, id(value)) for key, value in model.state_dict().items()] == [(k, id(v)) for k, v in before.items()]


def test_frozen_batch_norm_stays_as_it_is_while_the_rest_trains():
    model = build()
    freeze_batch_norm(model)
    model.train()
    before = {key: value.numpy() for key, value in model.state_dict().items()}
    model(paddle.randn([2, 3, 64, 64])).sum().backward()
    paddle.optimizer.Adam(0.1, parameters=model.parameters()).step()
    changed = {key for key, value in model.state_dict().items() if not np.array_equal(value, before[key])}
    assert changed == {key for key in before if ".conv" in key}


@pytest.mark.parametrize(
    ("kind", "axes"), [(nn.BatchNorm1D, 1), (nn.BatchNorm2D, 2), (nn.BatchNorm3D, 3), (nn.BatchNorm, 2)]
)
def test_any_frozen_batch_norm_is_an_affine_map_in_both_directions(kind, axes):
    rng = np.random.default_rng(0)
    state = {key: rng.uniform(0.5, 2, 3).astype(np.float32) for key in ("weight", "bias", "_mean", "_variance")}
    layer = kind(3)
    layer.set_state_dict(state)
    freeze_batch_norm(layer)
    x, upstream = (variable(rng, 2, 3, *[4] * axes) for _ in range(2))
    y = layer(x)
    y.backward(upstream)

    weight, bias, mean, variance = (value.reshape(-1, *[1] * axes) for value in state.values())
    scale = weight / np.sqrt(variance + 1e-5)
    assert_close(y, (x.numpy() - mean) * scale + bias)
    assert_close(x.grad, upstream.numpy() * scale)
    assert all(np.array_equal(value, state[key]) and value.stop_gradient for key, value in layer.state_dict().items())


@pytest.mark.parametrize("kind", [nn.Conv2D, nn.Conv2DTranspose])
@pytest.mark.parametrize(("outputs", "groups", "bias"), [(4, 1, None), (6, 2, False), (4, 4, None)])
def test_any_convolution_absorbs_a_foldable_norm(kind, outputs, groups, bias):
    model = nn.Sequential(kind(4, outputs, 2, stride=2, groups=groups, bias_attr=bias), FoldableNorm(outputs))
    scatter_statistics(model)
    model.eval()
    folded, x = fold_batch_norm(model), paddle.randn([2, 4, 6, 6])
    assert isinstance(folded[1], nn.Identity)
    assert_close(folded(x), model(x))


class Tangled(nn.Layer):
    """Each BatchNorm is declared after a convolution that cannot absorb it."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm_before_it = nn.Conv2D(4, 4, 1), nn.BatchNorm2D(4)
        self.tapped = nn.Sequential(nn.Conv2D(4, 4, 1), nn.BatchNorm2D(4))

    def forward(self, x):
        tap = self.tapped[0](self.conv(self.norm_before_it(x)))
        return tap + self.tapped[1](tap)


def test_folding_does_not_guess_how_a_users_layers_are_wired():
    model, x = Tangled(), paddle.randn([2, 4, 6, 6])
    scatter_statistics(model)
    model.eval()
    assert_close(fold_batch_norm(model)(x), model(x))
