from functools import partial

import numpy as np
import paddle
import pytest

from psenet.configs.schema.training import TrainConfig
from psenet.launcher.engine import muon
from psenet.launcher.engine.optimizer import build_optimizer


def parameter(values):
    return paddle.base.framework.EagerParamBase.from_tensor(paddle.to_tensor(values, "float32"))


@pytest.mark.parametrize("convert", [np.asarray, paddle.to_tensor])
@pytest.mark.parametrize("seed", range(6))
def test_singular_values_become_about_equal_and_directions_stay(seed, convert):
    rng = np.random.default_rng(seed)
    left, _, right = np.linalg.svd(rng.normal(size=rng.integers(32, 90, 2)), full_matrices=False)
    matrix = left * np.geomspace(1, 0.05, len(right)) @ right * 10.0 ** rng.integers(-9, 5)
    found = np.array(muon.orthogonalised(convert(matrix, "float32"), convert([3.0], "float32")))
    inner = left.T @ found @ right.T / 3
    np.testing.assert_allclose(np.diag(inner), 1, atol=0.35)
    np.testing.assert_allclose(inner - np.diag(np.diag(inner)), 0, atol=0.01)


@pytest.mark.parametrize("convert", [np.asarray, paddle.to_tensor])
def test_a_gradient_of_zero_moves_nothing(convert):
    assert not muon.orthogonalised(convert(np.zeros((32, 40)), "float32"), convert([1.0], "float32")).any()


def test_filters_move_by_a_share_of_their_norm_and_the_rest_as_with_adam():
    rng = np.random.default_rng(0)
    start = {"filters": 5 * rng.normal(size=(32, 16, 3, 3)), "last": rng.normal(size=(2, 64)), "bias": np.zeros(64)}
    tensors = {name: parameter(values) for name, values in start.items()}
    optimizer = build_optimizer(tensors, TrainConfig(epoch=1, optimizer="Muon"))
    for tensor in tensors.values():
        (tensor * paddle.to_tensor(rng.normal(size=tensor.shape), "float32")).sum().backward()
    optimizer.step(0.01, 1)
    moved = {name: tensor.numpy() - start[name] for name, tensor in tensors.items()}
    share = np.linalg.norm(moved["filters"]) / np.linalg.norm(start["filters"])
    assert share == pytest.approx(0.01 * muon.RELATIVE_RATE, rel=0.3)
    assert np.vdot(moved["filters"], tensors["filters"].grad.numpy()) < 0
    for name in ("last", "bias"):
        np.testing.assert_allclose(moved[name], -0.01 * np.sign(tensors[name].grad.numpy()), atol=1e-4)


@pytest.mark.skipif(not hasattr(paddle.base.core, "get_cublas_switch"), reason="this Paddle has no switch for TF32")
def test_tf32_is_off_for_muons_products_and_for_nothing_else(monkeypatch, request):
    allows_tf32 = paddle.base.core.get_cublas_switch
    request.addfinalizer(partial(paddle.base.core.set_cublas_switch, allows_tf32()))
    paddle.base.core.set_cublas_switch(True)  # as Paddle 2.6 has it
    seen = []
    for owner, name in ((paddle, "matmul"), (paddle.Tensor, "__matmul__")):
        product = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, f=product, **k: seen.append(allows_tf32()) or f(*a, **k))
    weights = parameter(np.eye(32))
    weights.sum().backward()
    build_optimizer({"weights": weights}, TrainConfig(epoch=1, optimizer="Muon"), fast_cpu=False).step(0.01, 1)
    assert set(seen) == {False}
    assert allows_tf32()
