"""Quickened optimizers, held to Paddle's own."""

import numpy as np
import paddle
import pytest
from paddle.optimizer import SGD, Adam, AdamW, Momentum
from paddle.regularizer import L1Decay, L2Decay

from psenet.launcher.engine.quickening import quicken

SHAPES = [(), (1,), (3,), (1, 4), (5, 7), (2, 3, 3, 3), (2**15 + 3,)]


def parameter(rng, shape, dtype="float32", **attributes):
    values = paddle.to_tensor(rng.normal(size=shape), dtype)
    return paddle.base.framework.EagerParamBase.from_tensor(values, **attributes)


def one_of(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_settings(kind, rng):
    """Those that both an optimizer and a group take."""
    clips = paddle.nn.ClipGradByGlobalNorm(one_of(rng, 0.5, 1e4)), paddle.nn.ClipGradByValue(0.1)
    settings = {"grad_clip": one_of(rng, None, *clips), "weight_decay": one_of(rng, 0.0, 0.3)}
    if kind in (Adam, AdamW):
        settings |= {"beta1": rng.uniform(0, 0.95), "beta2": rng.uniform(0.5, 0.999), "epsilon": one_of(rng, 1e-8, 0.1)}
    if kind is Momentum:
        settings |= {"momentum": rng.uniform(0, 0.95), "use_nesterov": one_of(rng, False, True)}
    return settings


def random_optimizer(kind, seed):
    rng = np.random.default_rng(seed)
    tensors = [
        parameter(
            rng,
            shape,
            optimize_attr={"learning_rate": one_of(rng, 1.0, 0.3)},
            regularizer=one_of(rng, None, None, L2Decay(0.2)),
            need_clip=one_of(rng, True, True, False),
        )
        for shape in SHAPES
    ]
    groups = [{"params": tensors[:3]}, {"params": tensors[3:], "learning_rate": 0.5, **random_settings(kind, rng)}]
    settings = random_settings(kind, rng)
    if kind is AdamW:
        decayed = {tensor.name for tensor in tensors[::2]}
        settings["apply_decay_param_fun"] = one_of(rng, None, decayed.__contains__)
    rate = one_of(rng, 0.1, paddle.optimizer.lr.ExponentialDecay(0.1, 0.7))
    return kind(learning_rate=rate, parameters=one_of(rng, tensors, groups), **settings), tensors


def train(optimizer, tensors, steps):
    """Each parameter misses some steps. Returns the weights, the last gradients and the state."""
    for step in steps:
        rng = np.random.default_rng(step)
        optimizer.clear_grad(False)
        used = [tensor for number, tensor in enumerate(tensors) if (step + number) % 3]
        loss = sum((tensor * paddle.to_tensor(rng.normal(size=tensor.shape), tensor.dtype)).sum() for tensor in used)
        loss.backward()
        if step == 2:
            optimizer.minimize(loss)
        else:
            optimizer.step()
        if isinstance(optimizer._learning_rate, float):
            optimizer.set_lr(optimizer.get_lr() * 0.8)
        else:
            optimizer._learning_rate.step()
    slots = [by_owner.get(tensor.name) for _, by_owner in sorted(optimizer._accumulators.items()) for tensor in tensors]
    return [one.numpy() for one in (*tensors, *(tensor.grad for tensor in tensors), *slots) if one is not None]


def refuse_paddles_step(optimizer):
    optimizer._create_optimization_pass = None


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", [Adam, AdamW, Momentum, SGD])
def test_weights_gradients_and_state_are_paddles(kind, seed):
    optimizer, tensors = random_optimizer(kind, seed)
    quicken(optimizer, 2)
    refuse_paddles_step(optimizer)
    steps = [0, 1, 3, 4] if isinstance(optimizer._param_groups[0], dict) else range(5)  # `minimize` takes no groups
    expected = train(*random_optimizer(kind, seed), steps)
    for found, array in zip(train(optimizer, tensors, steps), expected, strict=True):
        np.testing.assert_allclose(found, array, rtol=1e-4, atol=1e-5 * np.abs(array).max())


@pytest.mark.parametrize("kind", [Adam, AdamW, Momentum])
def test_a_restored_optimizer_goes_on_with_the_same_bits(kind):
    def built():
        with paddle.utils.unique_name.guard():
            tensors = [parameter(np.random.default_rng(0), shape) for shape in SHAPES]
        optimizer = kind(paddle.optimizer.lr.ExponentialDecay(0.1, 0.7), parameters=tensors)
        quicken(optimizer, 1)
        return optimizer, tensors

    optimizer, tensors = built()
    with paddle.utils.unique_name.guard():
        weights = train(optimizer, tensors, range(3))
    state = {key: one.clone() if paddle.is_tensor(one) else one for key, one in optimizer.state_dict().items()}
    expected = train(optimizer, tensors, range(3, 6))
    for restored, its_tensors in (built(), (optimizer, tensors)):
        restored.set_state_dict(state)
        for tensor, values in zip(its_tensors, weights, strict=False):
            tensor.set_value(values)
        with paddle.utils.unique_name.guard():
            np.testing.assert_equal(train(restored, its_tensors, range(3, 6)), expected)


class Subclass(Adam):
    def _append_optimize_op(self, block, pair):
        pair[0].scale_(0.5)


@pytest.mark.parametrize(
    ("build", "dtype"),
    [
        (lambda tensors: Adam(parameters=tensors), "float64"),
        (lambda tensors: Adam(parameters=tensors + tensors), "float32"),
        (lambda tensors: Adam(parameters=tensors, beta1=paddle.to_tensor([0.5])), "float32"),
        (lambda tensors: Adam(parameters=tensors, weight_decay=L1Decay(0.5)), "float32"),
        (lambda tensors: Momentum(parameters=tensors, weight_decay=L1Decay(0.5)), "float32"),
        (lambda tensors: Momentum(parameters=tensors, rescale_grad=0.5), "float32"),
        (lambda tensors: Subclass(parameters=tensors), "float32"),
        (lambda tensors: paddle.optimizer.RMSProp(0.1, parameters=tensors), "float32"),
        pytest.param(
            lambda tensors: Adam(parameters=tensors, beta2=0.5, amsgrad=True),
            "float32",
            marks=pytest.mark.skipif(paddle.__version__.startswith("2."), reason="Paddle 2 has no AMSGrad"),
        ),
    ],
)
def test_anything_unusual_stays_paddles(build, dtype):
    results = []
    for is_quick in False, True:
        tensors = [parameter(np.random.default_rng(0), shape, dtype) for shape in SHAPES[1:5]]
        optimizer = build(tensors)
        if is_quick:
            quicken(optimizer, 2)
        results.append(train(optimizer, tensors, range(4)))
    np.testing.assert_equal(*results)


def test_a_sparse_gradient_moves_only_its_rows():
    layer = paddle.nn.Embedding(4, 2, sparse=True, weight_attr=paddle.nn.initializer.Constant(1))
    optimizer = SGD(0.5, layer.parameters())
    quicken(optimizer, 1)
    layer(paddle.to_tensor([2])).sum().backward()
    optimizer.step()
    assert layer.weight[:, 0].tolist() == [1, 1, 0.5, 1]


def test_a_step_that_a_scaler_found_infinite_is_skipped():
    tensor = parameter(np.random.default_rng(0), [3])
    before = tensor.tolist()
    optimizer = Adam(parameters=[tensor])
    quicken(optimizer, 1)
    tensor.sum().backward()
    optimizer._set_auxiliary_var("found_inf", paddle.to_tensor([True]))
    optimizer.step()
    assert tensor.tolist() == before


def test_it_can_be_undone():
    optimizer = Adam(parameters=[parameter(np.random.default_rng(0), [3])])
    before = dict(vars(optimizer))
    undo = quicken(optimizer, 1)
    assert vars(optimizer).keys() != before.keys()
    undo()
    assert vars(optimizer).keys() == before.keys()
