import numpy as np
import paddle
import pytest
from threadpoolctl import threadpool_limits

from psenet.configs.schema.training import TrainConfig
from psenet.launcher.engine.gradients import squared_norm
from psenet.launcher.engine.optimizer import MovingAverage, build_optimizer

#: The last three are large enough for a thread each.
SHAPES = [(), (1,), (3,), (1, 4), (5, 7), (40, 33), (32, 8, 3, 3), (3, 90001), (2**18 + 1,), (33, 8000)]


def parameters():
    rng = np.random.default_rng(0)
    values = [paddle.to_tensor(rng.normal(size=shape), "float32") for shape in SHAPES]
    return {
        f"p{number}": paddle.base.framework.EagerParamBase.from_tensor(value) for number, value in enumerate(values)
    }


def trained(config, **options):
    """Each parameter misses a step."""
    tensors = parameters()
    optimizer = build_optimizer(tensors, config, **options)
    rng = np.random.default_rng(1)
    for step in range(3):
        for number, tensor in enumerate(tensors.values()):
            tensor.clear_gradient(False)
            if (step + number) % 3:
                tensor.grad = paddle.to_tensor(rng.standard_normal(tensor.shape, np.float32))
        optimizer.step(0.1 / (1 + step), 0.5 if step % 2 else 1)
    return {key: tensor.numpy() for key, tensor in {**tensors, **optimizer.state_dict()}.items()}


@pytest.mark.parametrize(("name", "momentum"), [("Adam", 0), ("AdamW", 0), ("SGD", 0), ("SGD", 0.9), ("Muon", 0)])
def test_fast_cpu_changes_only_the_rounding_and_threads_change_no_bit(name, momentum):
    config = TrainConfig(epoch=1, optimizer=name, momentum=momentum, weight_decay=0.1)
    found = trained(config)
    with threadpool_limits(2, "blas"):
        np.testing.assert_equal(trained(config, threads=3), found)
    expected = trained(config, fast_cpu=False)
    assert found.keys() == expected.keys()
    for key, array in expected.items():
        np.testing.assert_allclose(found[key], array, atol=1e-4 * np.abs(array).max(), err_msg=key)


def test_the_squared_norm_is_the_same_for_any_number_of_threads():
    tensors = list(parameters().values())
    expected = sum(np.square(tensor.numpy(), dtype=float).sum() for tensor in tensors)
    (found,) = {squared_norm([None, *tensors], threads).item() for threads in (1, 3)}
    assert found == pytest.approx(expected, rel=1e-5)
    assert squared_norm([paddle.full([2], 1e30)]).item() == np.inf


@pytest.mark.parametrize(
    ("dtype", "attributes", "change"),
    [
        ("float32", {}, 0.5),
        ("float64", {}, 0.5),
        ("float32", {"learning_rate": 0.5}, 0.25),
        ("float32", {"regularizer": paddle.regularizer.L2Decay(0.5)}, 0.75),
    ],
)
def test_a_parameter_keeps_its_own_type_learning_rate_and_regulariser(dtype, attributes, change):
    attr = paddle.ParamAttr(initializer=paddle.nn.initializer.Constant(1), **attributes)
    tensor = paddle.create_parameter([3], dtype, attr=attr)
    optimizer = build_optimizer({"p": tensor}, TrainConfig(epoch=1, optimizer="SGD", weight_decay=0.0))
    tensor.sum().backward()
    optimizer.step(0.5, 1)
    assert tensor.tolist() == [1 - change] * 3


def test_the_fast_average_is_the_plain_one():
    model = paddle.nn.LayerList([paddle.nn.Linear(520, 520), paddle.nn.Linear(520, 520)])
    fast, plain = MovingAverage(model, 0.99, threads=2), MovingAverage(model, 0.99, fast_cpu=False)
    for average in fast, plain:
        average.begin()
    for parameter in model.parameters():
        parameter.set_value(parameter * 2 + 1)
    for average in fast, plain:
        average.step(3)
    for key, tensor in plain.state_dict().items():
        np.testing.assert_allclose(fast.state_dict()[key].numpy(), tensor.numpy(), atol=1e-6)


def test_the_average_of_a_weight_that_stays_is_that_weight():
    model = paddle.nn.Linear(50, 50)
    average = MovingAverage(model, 0.99)
    average.begin()
    for step in range(20):
        average.step(step)
    assert np.array_equal(average.state_dict()["weight"].numpy(), model.weight.numpy())


@pytest.mark.parametrize(("warmup", "kept"), [(True, 0), (False, 0.99**50)])
def test_without_warmup_the_average_keeps_a_share_of_the_initial_weights(warmup, kept):
    model = paddle.nn.Linear(2, 2)
    model.bias.set_value(np.ones(2, np.float32))
    average = MovingAverage(model, 0.99, warmup=warmup)
    average.begin()
    model.bias.set_value(np.zeros(2, np.float32))
    for step in range(50):
        average.step(step)
    assert average.state_dict()["bias"].numpy() == pytest.approx([kept] * 2, abs=1e-4)
