import numpy as np
import paddle
import pytest
from paddle import nn

import psenet
from examples.custom_detector import Slim
from psenet.configs.loader import to_plain
from psenet.errors import ConfigError
from psenet.models.backbones import freeze_stages
from psenet.models.families import family_of
from psenet.models.weights.files import write_arrays
from psenet.models.weights.imagenet import fit_backbone


class Staged(Slim):
    def parts(self):
        return [self.stem, *self.stages]


class Faulty(Slim):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def forward(self, images):
        maps = super().forward(images)
        return {"three": maps[:3], "reversed": maps[::-1], "one": maps[0], "none": None}[self.fault]


class HalfAsleep(Slim):
    def __init__(self):
        super().__init__()
        self.stem.eval()


def configured(kind, **keys):
    return psenet.load_config("quickstart", {f"model.backbone.{k}": v for k, v in {"type": kind, **keys}.items()})


def build(kind, **keys):
    config = configured(kind, **keys).model
    return family_of(config).build(config)


def test_a_users_class_gets_its_keys_and_the_neck_gets_its_channels():
    config = configured(Slim, width=4)
    assert psenet.load_config(to_plain(config)) == config
    model = build(Slim, width=4)
    assert (model.fpn.latlayer3_.conv.weight.shape[1], model.fpn.toplayer_.conv.weight.shape[1]) == (8, 24)
    assert list(model(paddle.randn([2, 3, 64, 96])).shape) == [2, 3, 16, 24]


def test_finding_the_channels_leaves_the_backbone_as_its_constructor_did():
    paddle.seed(0)
    wanted = HalfAsleep()
    paddle.seed(0)
    found = build(HalfAsleep).backbone
    assert all(map(np.array_equal, found.parameters(), wanted.parameters()))
    assert [layer.training for layer in found.sublayers()] == [layer.training for layer in wanted.sublayers()]


def test_shapes_can_be_had_under_a_lazy_guard():
    with paddle.LazyGuard():
        model = build(Slim)
    assert model.fpn.toplayer_.conv.weight.shape[1] == 48
    assert not model.fpn.toplayer_.conv.weight._is_initialized()


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("resnet19", {}, "'resnet18' or .*module:"),
        ("tiny", {"width": 4}, "unknown key model.backbone.width"),
        ("no_such_module:Net", {}, "model.backbone.type: importing no_such_module:Net raised ModuleNotFoundError"),
        ("builtins:print", {}, "not a subclass of paddle.nn.Layer"),
        ("builtins:dict", {}, "not a subclass of paddle.nn.Layer"),
        (Slim, {"widht": 4}, "Did you mean model.backbone.width"),
        (Slim, {"pretrained": True}, "no ImageNet weights for examples.custom_detector:Slim"),
        (Faulty, {"fault": "three"}, r"\[1, 32, 8, 10\]\. Return a list of four maps.*\[1, C, 4, 5\]"),
        (Faulty, {"fault": "reversed"}, r"returns \[1, 48, 4, 5\], "),
        (Faulty, {"fault": "one"}, r"returns \[1, 16, 32, 40\]\. "),
        (Faulty, {"fault": "none"}, "returns NoneType"),
        (Faulty, {"fault": "other"}, r"raised KeyError at .*test_backbones.py:\d+"),
    ],
)
def test_a_faulty_backbone_is_refused_with_the_place_and_the_remedy(kind, keys, message):
    with pytest.raises(ConfigError, match=message):
        build(kind, **keys)


@pytest.mark.parametrize(("kind", "count"), [("tiny", 2), (Staged, 1), (Staged, 3), (Slim, 0), (Slim, 5)])
def test_freezing_takes_the_first_parts_and_nothing_else(kind, count):
    model = build(kind)
    freeze_stages(model, count)
    parts = [model.backbone.stem, *model.backbone.stages, model.fpn]
    frozen = [{one.weight.stop_gradient for one in part.sublayers() if isinstance(one, nn.Conv2D)} for part in parts]
    assert frozen == [{index < count} for index in range(6)]


def test_freezing_some_stages_needs_them_listed():
    with pytest.raises(ConfigError, match=r"freeze_stages is 2, but Slim .* `parts`"):
        freeze_stages(build(Slim), 2)


@pytest.mark.parametrize("whole", [False, True])
def test_pretrained_is_a_file_of_the_class_or_of_a_whole_detector(tmp_path, whole):
    model, path = build(Slim), tmp_path / "slim.pdparams"
    weights = {key: tensor.numpy() for key, tensor in model.state_dict().items()}
    with path.open("wb") as file:
        write_arrays(file, {key: one.numpy() for key, one in (model if whole else model.backbone).state_dict().items()})
    shapes = {key: array.shape for key, array in weights.items()}
    fit = fit_backbone(configured(Slim, pretrained=path).model.backbone, shapes)
    assert list(fit.arrays) == [key for key in weights if key.startswith("backbone.")]
    assert all(np.array_equal(array, weights[key]) for key, array in fit.arrays.items())
