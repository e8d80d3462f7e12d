import json
import zlib

import numpy as np
import paddle
import pytest

from psenet.configs.schema import BackboneConfig, HeadConfig, ModelConfig
from psenet.models.ops import tune
from psenet.models.pse.loss import pse_loss
from psenet.models.pse.network import PSENet
from psenet.models.weights.fitting import last_stage_of


def build(backbone="tiny", stem="classic", last_stage="full"):
    config = BackboneConfig(type=backbone, stem=stem, last_stage=last_stage)
    return PSENet(ModelConfig(backbone=config, detection_head=HeadConfig(in_channels=32, hidden_dim=8)))


def variable(rng, *shape):
    return paddle.to_tensor(rng.standard_normal(shape, dtype=np.float32), stop_gradient=False)


def assert_close(found, wanted, tolerance=1e-4):
    """Equal to within a fraction of the largest value."""
    found, wanted = np.array(found), np.array(wanted)
    assert found.shape == wanted.shape
    assert np.abs(found - wanted).max() <= tolerance * np.abs(wanted).max()


def scatter_statistics(model):
    """Fresh BatchNorm layers are nearly the identity, which would hide a mistake."""
    rng = np.random.default_rng(0)
    for key, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            low = 0.5 if key.endswith(("weight", "variance")) else -1.5
            tensor.set_value(rng.uniform(low, 1.5, tensor.shape).astype(np.float32))


def reference_weight(key, shape):
    z = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
    if len(shape) == 4:
        return z / np.sqrt(np.prod(shape[1:]))
    return 1 + 0.1 * np.abs(z) if key.endswith((".weight", "._variance")) else 0.1 * z


@pytest.mark.shared
@pytest.mark.parametrize(("tuned", "slack"), [(False, 1), (True, 10)])
def test_resnet50_reproduces_the_original(tuned, slack, shared):
    """Plain layers round as the original does. With random weights, 53 batch statistics magnify any other rounding."""
    layout = json.loads((shared / "reference/checkpoint_layout.json").read_text())["pdparams"]
    original = np.load(shared / "reference/forward.npz")
    model = PSENet(ModelConfig(backbone=BackboneConfig(type="resnet50")))
    if tuned:
        tune(model, "cpu")
    assert [(key, list(value.shape)) for key, value in model.state_dict().items()] == list(layout.items())

    model.set_state_dict({key: reference_weight(key, layout[key]).astype(np.float32) for key in layout})
    images = paddle.to_tensor(original["imgs"])
    model.eval()
    assert_close(model(images), original["eval_logits"])

    maps = [original["training_masks"][:, None], original["gt_texts"][:, None], original["gt_kernels"]]
    masks = paddle.to_tensor(np.packbits(np.concatenate(maps, axis=1), axis=1, bitorder="little"))
    model.train()
    losses = pse_loss(model(images), masks, HeadConfig())
    for found, name in zip(losses, ["loss_text", "loss_kernels", "iou_text", "iou_kernel"], strict=True):
        flips = 3 if tuned and name.startswith("iou") else 1  # these count pixels, and a few lie at the threshold
        assert_close(found, original[name], 1e-4 * slack * flips)

    (losses.text + losses.kernels).mean().backward()
    parameters = dict(model.named_parameters())
    norms = [np.linalg.norm(parameters[name].grad.numpy().astype(float)) for name in original["grad_names"]]
    assert_close(norms, original["grad_norms"], 1e-3 * slack)


@pytest.mark.parametrize(("backbone", "stem"), [("tiny", "deep"), ("resnet18", "deep"), ("resnet18", "classic")])
def test_sides_need_not_be_multiples_of_32(backbone, stem):
    assert list(build(backbone, stem)(paddle.randn([2, 3, 44, 70])).shape) == [2, 7, 11, 18]


@pytest.mark.parametrize(("backbone", "published"), [("resnet34", 21_797_672), ("resnet101", 44_549_160)])
def test_classic_resnets_have_their_published_size(backbone, published):
    with paddle.LazyGuard():
        parameters = build(backbone).backbone.named_parameters()
    size = sum(np.prod(value.shape) for key, value in parameters if "._" not in key)
    classifier = 1000 * (513 if backbone == "resnet34" else 2049)
    assert size + classifier == published


@pytest.mark.parametrize("backbone", ["resnet10", "resnet18", "resnet50"])
def test_a_thin_last_stage_changes_nothing_before_it_and_shows_in_the_weights(backbone):
    with paddle.LazyGuard():
        full, thin = (
            {key: tuple(value.shape) for key, value in build(backbone, last_stage=stage).state_dict().items()}
            for stage in ("full", "thin")
        )
    assert {key.split(".")[1] for key, _ in full.items() ^ thin.items()} == {"layer4", "toplayer_"}
    assert sum(map(np.prod, thin.values())) < 0.45 * sum(map(np.prod, full.values()))
    for shapes, stage in ((full, "full"), (thin, "thin")):
        assert last_stage_of({key: np.broadcast_to(0, shape) for key, shape in shapes.items()}) == stage


@pytest.mark.parametrize(("backbone", "stem"), [("tiny", "deep"), ("resnet18", "deep"), ("resnet18", "classic")])
def test_the_five_parts_of_a_backbone_are_all_of_it_in_order(backbone, stem):
    with paddle.LazyGuard():
        layer = build(backbone, stem).backbone
    assert len(layer.parts()) == 5
    assert [p.name for part in layer.parts() for p in part.parameters()] == [p.name for p in layer.parameters()]


def test_fresh_weights_follow_from_the_seed():
    def weights(seed):
        paddle.seed(seed)
        return np.concatenate([value.numpy().ravel() for value in build().parameters()])

    assert np.array_equal(weights(1), weights(1))
    assert not np.array_equal(weights(1), weights(2))


def test_fresh_convolutions_have_the_originals_variance():
    weight = build().backbone.stages[3][1].conv.weight.numpy()
    assert weight.var() == pytest.approx(2 / np.prod(weight.shape[:3]), rel=0.05)


def test_exported_graph_takes_any_size(tmp_path):
    model = build()
    model.eval()
    images = paddle.randn([2, 3, 64, 100])
    eager = model(images)
    spec = [paddle.static.InputSpec([None, 3, None, None], "float32")]
    paddle.jit.save(model, str(tmp_path / "model"), input_spec=spec)
    assert_close(paddle.jit.load(str(tmp_path / "model"))(images), eager)
