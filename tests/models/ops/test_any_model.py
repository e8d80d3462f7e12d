"""Seeded property tests that hold each fast operation to Paddle's own, in results, gradients and statistics."""

import copy
import itertools
import random
import weakref
import zlib

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.nn import functional as F
from paddle.nn.functional import relu6

from psenet.models import ops
from psenet.models.ops.cpu import calls, library, operations, profile
from psenet.system.tensors import sharing

pytestmark = pytest.mark.skipif(not library.version(), reason="this Paddle has no oneDNN")

CASES = 12


@pytest.fixture(autouse=True)
def even_the_smallest(monkeypatch):
    monkeypatch.setattr(operations, "LEAST_PRODUCTS", 0)
    for kind in (operations.Operation, operations.Activation, operations.Product):
        monkeypatch.setattr(kind, "pays", lambda *_: True)
    paddle.seed(0)


class Function(nn.Layer):
    """Calls `function` with its inputs, and then with its layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function = function
        self.layers = nn.LayerList(layers)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


def tensor(*shape, wants=True):
    values = np.random.default_rng(shape).normal(size=shape).astype(np.float32)
    return paddle.to_tensor(values, stop_gradient=not wants)


def shaken(model):
    rng = np.random.default_rng(0)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.set_value(np.float32(rng.uniform(0.5, 1.5, parameter.shape) - ("bias" in name)))
    return model


def weighted_sum(results):
    return sum((one * tensor(*one.shape, wants=False)).sum() for one in paddle.utils.flatten(results))


def train(model, inputs):
    results = model(*inputs)
    if not (loss := weighted_sum(results)).stop_gradient:
        loss.backward()
    return results


def outcome(model, inputs, use):
    paddle.seed(1)
    results = paddle.utils.flatten(use(model, inputs))
    tensors = [one for one in (*paddle.utils.flatten(inputs), *model.parameters()) if isinstance(one, paddle.Tensor)]
    found = [*results, *(one.grad for one in tensors), *model.parameters(), paddle.rand([1])]
    arrays = [None if one is None else one.numpy() for one in found]
    for one in tensors:
        one.clear_gradient(False)
    return arrays, [one.stop_gradient for one in results]


def require_agreement(plain, *inputs, use=train, is_whole=True, precision=None, tolerance=5e-4):
    """`is_whole` demands that the call was one graph. None leaves that open."""
    fast = ops.tune(copy.deepcopy(shaken(plain)), "cpu", precision=precision)
    with profile.recording() as recorded:
        found, found_flags = outcome(fast, inputs, use)
    wanted, wanted_flags = outcome(plain, inputs, use)
    assert is_whole in (None, not recorded.obstacles), recorded.obstacles
    assert recorded.fast or not is_whole
    assert found_flags == wanted_flags
    largest = max(np.abs(array).max() for array in wanted if array is not None)
    for one, other in zip(found, wanted, strict=True):
        assert (one is None) == (other is None)
        if other is not None:
            assert (one.shape, one.dtype) == (other.shape, other.dtype)
            error = float(np.abs(one - other).max() / max(np.abs(other).max(), 0.02 * largest))
            assert error <= tolerance, f"{one.shape} of {plain} on {[x.shape for x in inputs if x is not None]}"
    return recorded


def maps(rng, channels=None, least=1):
    sides = (rng.randint(least, least + 11) for _ in range(2))
    return tensor(rng.randint(1, 3), channels or rng.choice([1, 3, 8, 17]), *sides, wants=rng.random() < 0.9)


def pair(rng, low, high):
    return rng.choice([rng.randint(low, high), [rng.randint(low, high), rng.randint(low, high)]])


def convolution(rng, kind=nn.Conv2D):
    groups = rng.choice([1, 1, 2, 5, 16])
    inputs, outputs = (groups * rng.choice([1, 1, 2, 3, 16 // groups]) for _ in range(2))
    size = pair(rng, 1 if kind is nn.Conv2D else 2, 5)
    most = int(np.min(size)) - 1
    options = {"stride": pair(rng, 1, 3), "dilation": pair(rng, 1, 2), "padding": pair(rng, 0, most)}
    if kind is nn.Conv2D and rng.random() < 0.4:
        options |= rng.choice([{"padding": "SAME"}, {"padding": "VALID"}, {"padding": [0, most, most, most // 2]}])
    if kind is nn.Conv2DTranspose:
        options |= rng.choice([{}, {"stride": 3, "output_padding": pair(rng, 0, 2)}])
    layer = kind(inputs, outputs, size, groups=groups, bias_attr=rng.choice([None, False]), **options)
    return layer, maps(rng, inputs, least=9)


def few_pixels(rng):
    size = pair(rng, 1, 3)
    options = {"stride": pair(rng, 1, 2), "dilation": pair(rng, 1, 2), "padding": int(np.min(size)) - 1}
    return nn.Conv2D(5, 200, size, bias_attr=rng.choice([None, False]), **options), tensor(rng.randint(1, 2), 5, 5, 6)


def depthwise(rng):
    channels = rng.choice([3, 8, 24, 67])
    side = rng.choice([3, 5, 7])
    return nn.Conv2D(channels, channels, side, rng.randint(1, 2), side // 2, groups=channels), maps(rng, channels)


def batch_norm(rng, channels=None):
    x = maps(rng, channels, least=3)
    kind = rng.choice(
        [
            nn.BatchNorm2D,
            lambda channels: nn.BatchNorm2D(channels, momentum=0.5, epsilon=0.1),
            lambda channels: nn.BatchNorm2D(channels, weight_attr=False, bias_attr=False),
            lambda channels: nn.BatchNorm2D(channels, use_global_stats=True),
            lambda channels: nn.BatchNorm(channels, act=rng.choice([None, "relu"])),
        ]
    )
    layer = kind(x.shape[1])
    layer.training = rng.random() < 0.7
    return layer, x


def layer_norm(rng):
    x = tensor(*(rng.randint(2, 19) for _ in range(rng.randint(2, 4))))
    attribute = rng.choice([None, False])
    return nn.LayerNorm(x.shape[rng.randint(1, x.ndim - 1) :], weight_attr=attribute, bias_attr=attribute), x


def pooling(rng):
    options = {
        "kernel_size": pair(rng, 2, 4),
        "stride": rng.choice([None, pair(rng, 1, 2)]),
        "padding": pair(rng, 0, 1),
    }
    if rng.random() < 0.3:
        options = {"kernel_size": 3, "stride": 2, "ceil_mode": True}
    elif rng.random() < 0.3:
        return nn.AvgPool2D(**options, exclusive=False), maps(rng, least=4)
    return rng.choice([nn.MaxPool2D, nn.AvgPool2D])(**options), maps(rng, least=4)


def resizing(rng):
    target = rng.choice([{"size": [rng.randint(2, 40), rng.randint(2, 40)]}, {"scale_factor": pair(rng, 2, 4)}])
    ways = [
        {},
        {"mode": "bilinear"},
        {"mode": "bilinear", "align_corners": True},
        {"mode": "bilinear", "align_mode": 1},
    ]
    return nn.Upsample(**target, **rng.choice(ways)), maps(rng)


ACTIVATIONS = [
    *(nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.Hardswish, nn.Hardsigmoid, nn.Sigmoid, nn.Silu, nn.Swish),
    *(nn.GELU, lambda: nn.GELU(True), nn.Tanh, nn.Mish, nn.PReLU, nn.Softmax, lambda: nn.Softmax(1)),
]


def chain(rng):
    """What may be joined to a convolution, trained or frozen, with results that are read twice."""
    channels = rng.choice([4, 32])
    kind = rng.choice([nn.Conv2D, nn.Conv2D, nn.Conv2DTranspose])
    layers = [kind(channels, channels, 3, padding=1), batch_norm(rng, channels)[0], rng.choice(ACTIVATIONS)()]
    layers[1] = rng.choice([layers[1], layers[1], nn.Identity()])
    function = rng.choice(
        [
            lambda x, conv, norm, then: then(norm(conv(x))),
            lambda x, conv, norm, then: then(norm(conv(x)) + x),
            lambda x, conv, norm, then: then(conv(x) + conv(F.relu(x))),
            lambda x, conv, norm, then: [y := conv(x), then(norm(y))],
            lambda x, conv, norm, then: [y := norm(conv(x)), then(y) * y],
            lambda x, conv, norm, then: norm(conv(then(x + norm(conv(x))))),
        ]
    )
    model = Function(function, *layers)
    for parameter in model.parameters() if rng.random() < 0.4 else ():
        parameter.stop_gradient = True
    return model, maps(rng, channels, least=rng.choice([3, 20]))


def broadcasting(rng):
    x = maps(rng, least=2)
    shape = rng.choice([x.shape, [*x.shape[:2], 1, 1], [1, x.shape[1], 1, 1], [x.shape[0], 1, *x.shape[2:]], [1], []])
    function = rng.choice(
        [
            lambda x, y, conv: conv(x) * y,
            lambda x, y, conv: y * x + conv(x),
            lambda x, y, conv: F.relu(y + conv(x)),
            lambda x, y, conv: (2 - x * y) * 3 - paddle.multiply(conv(x), y) / 4 + -x,
            lambda x, y, conv: paddle.add(x, y) * conv(x) * x + 1,
        ]
    )
    return Function(function, nn.Conv2D(x.shape[1], x.shape[1], 1)), x, tensor(*shape, wants=rng.random() < 0.8)


def shapes(rng):
    function = rng.choice(
        [
            lambda x, y: paddle.concat([x, y, x], axis=1),
            lambda x, y: [paddle.concat([y, x], axis=axis) for axis in (0, -1)],
            lambda x, y: y.reshape([0, 2, -1, *y.shape[2:]]).transpose([0, 2, 1, 3, 4]).reshape(y.shape),
            lambda x, y: [F.sigmoid(part) for part in paddle.split(y, [1, -1, 2], axis=1)],
            lambda x, y: y.chunk(2, axis=1)[1] * x[:, :4] + y[:, 1::2],
            lambda x, y: [y[0], y[..., -1], F.relu(y[:, 3, 1:])],
            lambda x, y: [y.mean([2, 3]), y.mean(1, keepdim=True) * x, paddle.mean(x, axis=[0, -1]), y.mean([0, 2, 3])],
            lambda x, y: F.gelu(y.flatten(2).transpose([0, 2, 1])).unsqueeze([1, -1]).squeeze(1),
            lambda x, y: [F.pixel_shuffle(y, 2), F.interpolate(y[:, :, 1:], paddle.shape(x)[2:])],
            lambda x, y: [F.adaptive_avg_pool2d(y, size) for size in (1, 2, [3, 7])],
            lambda x, y: [x, y, y, F.tanh(y.transpose([0, 2, 3, 1])) + x.transpose([0, 2, 3, 1])],
        ]
    )
    return Function(lambda x, conv: function(x, conv(x)), nn.Conv2D(8, 8, 1)), maps(rng, 8, least=2)


def products(rng):
    stack = [rng.randint(1, 3) for _ in range(rng.randint(0, 2))]
    rows, inner, columns = (rng.choice([1, 5, 33]) for _ in range(3))
    turns = [rng.random() < 0.5 for _ in range(2)]
    x = tensor(*stack, *(rows, inner)[:: -1 if turns[0] else 1])
    y = tensor(*rng.choice([stack, []]), *(inner, columns)[:: -1 if turns[1] else 1])
    linear = nn.Linear(columns, 7, bias_attr=rng.choice([None, False]))
    return Function(lambda x, y, linear: linear(paddle.matmul(x, y, *turns)), linear), x, y


def dropout(rng):
    p = rng.choice([0.0, 0.1, 0.5])
    mode = rng.choice(["upscale_in_train", "downscale_in_infer"])
    layer = rng.choice([nn.Dropout(p, mode=mode), nn.Dropout(p, axis=[0, 2], mode=mode), nn.Dropout2D(p)])
    layer.training = rng.random() < 0.8
    return nn.Sequential(nn.Conv2D(3, 5, 1), layer, nn.ReLU(), layer), maps(rng, 3)


def transformer(rng):
    options = {"activation": rng.choice(["relu", "gelu"]), "normalize_before": rng.random() < 0.5}
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 24, rng.choice([0.0, 0.1]), **options), 2)
    length = rng.randint(1, 9)
    return model, tensor(2, length, 16), rng.choice([None, tensor(2, 1, 1, length, wants=False)])


MAKERS = {
    "convolution": convolution,
    "transposed convolution": lambda rng: convolution(rng, nn.Conv2DTranspose),
    "activation": lambda rng: (nn.Sequential(nn.Conv2D(3, 9, 1), rng.choice(ACTIVATIONS)()), maps(rng, 3) * 4),
    **{make.__name__: make for make in (depthwise, batch_norm, layer_norm, pooling, resizing, chain, broadcasting)},
    **{make.__name__: make for make in (few_pixels, shapes, products, dropout, transformer)},
}


def cases(name, count):
    rng = random.Random(zlib.crc32(name.encode()))
    for _ in range(count):
        model, *inputs = MAKERS[name](rng)
        inputs = [one if one is None or one.is_leaf else leaf(one) for one in inputs]
        yield model, *inputs


def leaf(x):
    x = x.detach()
    x.stop_gradient = False
    return x


def without_gradients(model, inputs):
    with paddle.no_grad():
        return model(*inputs)


@pytest.mark.parametrize("name", MAKERS)
def test_each_operation_is_paddles(name):
    for model, *inputs in cases(name, 4 * CASES):
        require_agreement(model, *inputs)


@pytest.mark.parametrize("name", MAKERS)
def test_each_is_paddles_without_gradients_too(name):
    for model, *inputs in cases(name, CASES):
        require_agreement(model, *inputs, use=without_gradients)


@pytest.mark.parametrize("name", MAKERS)
def test_bfloat16_is_near_and_repeats_its_bits(name):
    for model, *inputs in cases(name, CASES):
        fast = ops.tune(copy.deepcopy(model), "cpu", precision="bfloat16")
        first, second = (outcome(copy.deepcopy(fast), inputs, train)[0] for _ in range(2))
        assert all(map(np.array_equal, first, second))
        exact = outcome(model, inputs, train)[0]
        for found, wanted in zip(first, exact, strict=True):
            if wanted is not None:
                assert np.linalg.norm(found - wanted) <= 0.3 * max(
                    np.linalg.norm(wanted), 0.1 * np.linalg.norm(exact[0])
                )


def block():
    return nn.Sequential(nn.Conv2D(4, 6, 3, padding=1), nn.BatchNorm2D(6), nn.Tanh(), nn.Conv2D(6, 4, 1))


def penalty(model, inputs):
    (slopes,) = paddle.grad(weighted_sum(model(*inputs)), inputs[:1], create_graph=True)
    (slopes.square().sum() + weighted_sum(model(*inputs))).backward()
    return slopes


def curvature(model, inputs):
    (slopes,) = paddle.grad(weighted_sum(model(*inputs).square()), inputs[:1], create_graph=True)
    return paddle.grad(slopes.square().sum(), [inputs[0], model.parameters()[0]])


def twice_back(model, inputs):
    loss = weighted_sum(model(*inputs))
    loss.backward(retain_graph=True)
    (2 * loss).backward()
    return loss


def step_between(model, inputs):
    loss = weighted_sum(model(*inputs))
    loss.backward(retain_graph=True)
    paddle.optimizer.SGD(0.1, parameters=model.parameters()[-1:]).step()
    loss.backward()
    return loss


def one_weight(model, inputs):
    return paddle.grad(weighted_sum(model(*inputs)), model.parameters()[:1])


def recomputed(model, inputs):
    return train(lambda x: recompute(model, x), inputs)


def changed_in_place(model, inputs):
    return train(lambda x: model(x * 2).scale_(3).add_(x), inputs)


def shared_and_strided(model, inputs):
    return train(
        lambda x: model(
            model(x.transpose([0, 1, 3, 2])[:, :, 1:]).detach() + model(x[:, :, :, 1:].transpose([0, 1, 3, 2]))
        ),
        inputs,
    )


def with_parameter_hook(model, inputs):
    model.parameters()[0].register_hook(lambda gradient: gradient * 3)
    return train(model, inputs)


def after_a_step(model, inputs):
    before = without_gradients(model, inputs)
    model.parameters()[0].set_value(model.parameters()[0] * 2)
    return before, without_gradients(model, inputs)


USES = [
    penalty,
    curvature,
    twice_back,
    step_between,
    one_weight,
    recomputed,
    changed_in_place,
    shared_and_strided,
    with_parameter_hook,
    after_a_step,
]


@pytest.mark.parametrize("use", USES)
def test_autograd_works_as_in_paddle(use):
    if use is recomputed and paddle.__version__.startswith("2."):
        pytest.skip("Paddle 2 cannot recompute on a CPU")
    layer = block()
    require_agreement(nn.Sequential(layer, nn.Dropout2D(0.2), layer), tensor(2, 4, 6, 7), use=use)


def test_a_result_that_is_not_used_gives_its_weights_no_gradient():
    model = Function(lambda x, y, first, second: [first(x), second(y)], block(), block())
    for inputs in ([tensor(2, 4, 5, 5), tensor(2, 4, 6, 6, wants=False)],):
        require_agreement(model, *inputs, use=lambda model, inputs: train(lambda x, y: model(x, y)[0], inputs))


SEEN = []


class Restless(nn.Layer):
    """Each of its ways does something that a trace must neither repeat, nor lose, nor get wrong."""

    def __init__(self, way):
        super().__init__()
        self.way = way
        self.body = block()
        self.calls = 0
        self.history = []
        self.sizes = [1, 2]
        self.gains = {self.body: 2}
        self.activation = F.gelu

    def forward(self, x):
        return getattr(self, self.way)(self.body(x))

    def counts(self, y):
        self.calls += 1
        return y * self.calls

    def remembers(self, y):
        self.history.append(y)
        return y * len(self.history) + self.history[0].detach()

    def fills_a_global(self, y):
        SEEN.append(1)
        return y * len(SEEN)

    def draws(self, y):
        return self.body(F.dropout(y) * random.random() + paddle.rand([1]))

    def branches_on_values(self, y):
        return y if y.mean() > 100 else -y

    def catches(self, y):
        try:
            return y.flip([0])
        except BaseException:
            return y

    def works_in_place(self, y):
        z = y * 2
        z[:, 0] = 1
        return self.body(F.relu_(z))

    def stops_the_gradient(self, y):
        y.stop_gradient = True
        return self.body(y)

    def turns_gradients_off(self, y):
        with paddle.no_grad():
            z = self.body(y)
        return z * y

    def calls_functions(self, y):
        y = F.conv2d(y.abs(), self.body[0].weight * 2, padding=1)
        return F.interpolate(y, paddle.to_tensor([9, 8]), mode="bilinear").sin()

    def names_a_class(self, y):
        return y * 2 if self.body.__class__.__name__ == "Sequential" else y

    def makes_text(self, y):
        return y * 2 if "Conv2D" in f"{self.body}" else y

    def asks_for_a_special_method(self, y):
        return y if hasattr(self.body[0], "__iter__") else y * 2

    def looks_up_a_layer(self, y):
        return y * self.gains.get(self.body, 1)

    def compares_functions(self, y):
        return y.abs() * (2 if self.activation is F.gelu else 1)

    def asks_for_types(self, y):
        return y * 2 if isinstance(y, paddle.Tensor) and isinstance(self.body, nn.Sequential) else y

    def compares_lists(self, y):
        return relu6(y) if self.sizes == [1, 2] and not hasattr(self, "absent") and y.shape[2:] == [5, 5] else y


WAYS = [name for name in vars(Restless) if not name.startswith("_") and name != "forward"]


@pytest.mark.parametrize("way", WAYS)
def test_what_a_graph_cannot_hold_happens_once_and_in_paddle(way):
    def twice(model, inputs):
        SEEN.clear()
        random.seed(0)
        return train(model, inputs), train(model, inputs)

    is_whole = way in ("asks_for_types", "compares_lists")
    recorded = require_agreement(Restless(way), tensor(2, 4, 5, 5), use=twice, is_whole=is_whole)
    assert recorded.fast["Convolution"] >= 4 + 2 * (way == "calls_functions")


class Cached(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = block()
        self.gain = None

    def fill(self):
        self.gain = paddle.full([1], 0.3)

    def forward(self, x):
        if self.gain is None:
            self.fill()
        return F.gelu(self.body(x) * self.gain)


class CachedInAList(nn.Layer):
    def __init__(self):
        super().__init__()
        self.body = block()
        self.gains = []

    def forward(self, x):
        if not self.gains:
            self.gains.append(0.3)
        return F.gelu(self.body(x) * self.gains[0])


@pytest.mark.parametrize("kind", [Cached, CachedInAList])
def test_the_call_that_fills_a_cache_has_the_bits_of_later_ones(kind):
    model = ops.tune(kind(), "cpu")
    x = tensor(2, 4, 9, 9)
    with profile.recording() as first:
        model(x)
    with profile.recording() as second:
        model(x)
    assert first.fast == second.fast


class Padded(nn.Conv2D):
    def forward(self, x):
        return super().forward(x)[:, :, 1:]


def test_a_subclass_reaches_its_base():
    require_agreement(Padded(4, 4, 3), tensor(2, 4, 6, 6))


def test_hooks_see_real_tensors_with_gradients():
    def class_activation(model, inputs):
        kept = []
        model[1].register_forward_post_hook(lambda layer, x, y: kept.append(y))
        model[3].register_forward_pre_hook(lambda layer, x: x[0] * 2)
        return *paddle.grad(weighted_sum(model(*inputs)), kept), *kept

    recorded = require_agreement(block(), tensor(2, 4, 5, 5), use=class_activation, is_whole=False)
    assert (recorded.fast["Convolution"], recorded.fast["BatchNorm"]) == (2, 1)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2D(4, 4, 3, padding=1, padding_mode="reflect"), (2, 4, 5, 5)),
        (lambda: nn.Conv2D(5, 4, 3, data_format="NHWC"), (2, 4, 5, 5)),
        (lambda: nn.Conv2D(4, 4, 1, padding=2), (2, 4, 5, 5)),
        (lambda: nn.Conv1D(4, 4, 3), (2, 4, 5)),
        (lambda: nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1D(5)), (6, 4)),
        (lambda: nn.BatchNorm2D(4), (1, 4, 1, 1)),
        (lambda: nn.Upsample(scale_factor=1.5, mode="bilinear"), (2, 4, 5, 5)),
        (lambda: nn.Upsample(scale_factor=2, mode="bicubic"), (2, 4, 5, 5)),
        (lambda: nn.utils.weight_norm(nn.Conv2D(4, 4, 3)), (2, 4, 5, 5)),
    ],
)
def test_other_options_run_in_paddle(layer, shape):
    paddle.seed(0)
    plain = layer()
    paddle.seed(0)
    fast = ops.tune(layer(), "cpu")
    for found, wanted in zip(*(outcome(one, [tensor(*shape)], train)[0] for one in (fast, plain)), strict=True):
        assert wanted is found or np.allclose(found, wanted, atol=1e-4)


def test_a_mistake_gets_paddles_own_error_and_leaves_paddle_as_it_was():
    functions = F.conv2d, F.conv._conv_nd, paddle.matmul
    errors = []
    for model in (block(), ops.tune(block(), "cpu")):
        with pytest.raises(ValueError, match="channel") as raised:
            model(tensor(2, 3, 5, 5))
        errors.append(str(raised.value))
    assert errors[0] == errors[1]
    assert functions == (F.conv2d, F.conv._conv_nd, paddle.matmul)
    assert calls._state.dtype is None


def test_other_models_stay_in_paddle():
    ops.tune(block(), "cpu")
    with profile.recording() as recorded:
        block()(tensor(2, 4, 5, 5))
        ops.tune(ops.tune(block(), "cpu"), "cpu", fast=False)(tensor(2, 4, 5, 5))
    assert not recorded.fast


def test_a_tuned_model_is_saved_as_a_graph(tmp_path):
    model = ops.tune(block(), "cpu")
    model.eval()
    x = tensor(2, 4, 5, 5)
    wanted = model(x).numpy()
    paddle.jit.save(model, str(tmp_path / "model"), [paddle.static.InputSpec([None, 4, 5, 5])])
    np.testing.assert_allclose(paddle.jit.load(str(tmp_path / "model"))(x).numpy(), wanted, atol=1e-5)


def test_a_product_takes_any_strides_on_axes_of_one_value():
    model = Function(lambda x, y: F.tanh(x @ y))
    for rows, inner, columns in itertools.product([1, 8], repeat=3):
        library._cached.cache_clear()
        library.loaded().c.dnnl_set_primitive_cache_capacity(0)  # a good layout in there would hide the fault
        try:
            require_agreement(model, tensor(2, 8, rows, inner), tensor(2, 8, inner, columns))
        finally:
            library.loaded().c.dnnl_set_primitive_cache_capacity(1024)


def test_softmax_has_paddles_floor_and_its_answer_for_a_masked_row():
    x = paddle.to_tensor([[95, 0, 94, -np.inf], [-np.inf] * 4, [1, 2, 3, 4]])
    with profile.recording() as recorded:
        found = ops.tune(nn.Softmax(), "cpu")(x.tile([1, 2**12]))
    assert recorded.fast
    np.testing.assert_allclose(found.log().numpy(), F.softmax(x.tile([1, 2**12])).log().numpy(), rtol=1e-4)


@pytest.mark.parametrize("precision", [None, "bfloat16"])
@pytest.mark.parametrize("activation", [nn.ReLU6, nn.Hardsigmoid])
def test_weights_that_diverged_show_in_the_result(activation, precision):
    model = ops.tune(nn.Sequential(nn.Conv2D(4, 4, 1), activation(), nn.Conv2D(4, 4, 1, groups=4)), "cpu")
    model[0].bias.set_value(np.float32([0, np.nan, 0, 0]))
    with ops.autocast(precision):
        assert model(tensor(2, 4, 5, 5)).isnan().all(axis=[0, 2, 3]).tolist() == [False, True, False, False]


def test_a_hole_in_a_map_stays_as_small_as_in_paddle():
    values = np.ones((1, 4, 64, 64), np.float32)
    values[0, 0, 2, 2] = -np.inf
    found = ops.tune(nn.Upsample(scale_factor=2), "cpu")(paddle.to_tensor(values)).numpy()
    assert (np.isneginf(found).sum(), np.isnan(found).sum()) == (4, 0)


def test_bfloat16_does_not_round_the_results():
    model = Function(lambda x, body: F.sigmoid(body(x) * 0.1 + 7), block()[:3])
    assert (ops.tune(model, "cpu", precision="bfloat16")(tensor(2, 4, 5, 5)) < 1).all()


def test_a_leaky_relu_has_paddles_slope_at_zero():
    require_agreement(Function(lambda x: F.leaky_relu(x - F.relu(x))), tensor(2, 4, 5, 5))
    require_agreement(Function(lambda x, y: F.leaky_relu(F.relu(x) + y)), tensor(2, 4, 5, 5), leaf(paddle.zeros([1])))


def test_a_tensor_of_one_index_keeps_its_axis():
    model = Function(lambda x, ids, body: body(x)[ids], block())
    require_agreement(model, tensor(2, 4, 5, 5), paddle.to_tensor([1]), is_whole=False)


def test_a_batch_norm_that_is_called_twice_updates_in_order():
    def twice(x, norm):
        first, second = norm(x), norm(x + 10)
        return F.relu(first) + second

    require_agreement(Function(twice, nn.BatchNorm2D(4)), tensor(2, 4, 5, 5))


def test_results_that_share_nothing_go_back_one_by_one():
    def one_by_one(model, inputs):
        first, second = model(inputs[0], inputs[1] * 2)
        weighted_sum(first).backward()
        assert inputs[1].grad is None
        weighted_sum(second).backward()
        return first, second

    model = Function(lambda x, y, body: [body(x), body(y)], block())
    require_agreement(model, tensor(2, 4, 5, 5), tensor(2, 4, 6, 6), use=one_by_one)


def test_a_result_that_is_a_view_of_another_stays_one():
    def changed(model, inputs):
        whole, flat = without_gradients(model, inputs)
        return whole.scale_(0), flat

    model = Function(lambda x, body: [y := body(x), y.reshape([2, -1])], block())
    require_agreement(model, tensor(2, 4, 5, 5), use=changed, is_whole=False)


def test_results_may_have_any_keys():
    model = ops.tune(Function(lambda x, body: {0: body(x), "input": x}, block()), "cpu")
    x = tensor(2, 4, 5, 5)
    assert model(x)["input"] is x


def test_an_input_that_a_gradient_needs_must_not_change():
    x = tensor(8, 16, wants=False)
    y = ops.tune(nn.Linear(16, 16), "cpu")(x)
    x[:] = 0
    with pytest.raises((RuntimeError, OSError), match="changed in place"):
        y.sum().backward()


@pytest.mark.parametrize("goes_back", [True, False])
def test_neither_a_kept_loss_nor_a_sum_in_place_keeps_the_input(goes_back):
    model = ops.tune(nn.Sequential(nn.ReLU(), block()), "cpu")
    values = np.ones((2, 4, 5, 5), np.float32)
    x, watched = sharing(values), weakref.ref(values)
    if goes_back:
        loss = model(x).sum()
        loss.backward()
    else:
        x.add_(model(x))
    del x, values
    assert watched() is None
