"""The step's options, the GPUs' among them, held to the plain step on CPUs."""

from functools import partial

import numpy as np
import paddle
import pytest

import psenet
from psenet.datasets.loading.order import SampleOrder
from psenet.launcher.detection.samples import TrainingSamples, collate
from psenet.launcher.engine.extras import LossScaler
from psenet.launcher.engine.schedule import Position
from psenet.launcher.engine.trainer import Trainer
from psenet.launcher.runtime.group import Group
from psenet.launcher.runtime.link import Link
from psenet.launcher.runtime.placement import Placement
from psenet.launcher.runtime.signals import StopSignals
from psenet.launcher.runtime.supervisor import Supervisor
from tests.runs import TINY, linux_only

# A CPU has no float16 kernels, so `amp` exercises only the scaling there, and warns of it.
pytestmark = pytest.mark.filterwarnings("ignore:For float16", "ignore:amp ")
KEY = "det_head.conv2.weight"


class Steps:
    def __init__(self, *overrides, group=None, start=None, overlap=False):
        self.config = psenet.load_config(TINY, ["data.batch_size=5", "train_cfg.freeze_bn=True", *overrides])
        self.group = group or Group(Link(0, lambda message: None), Placement("cpu", 1, 1, 1))
        self.trainer = Trainer(self.config, self.group, start, overlap=overlap)

    def take(self, *steps):
        samples, values = TrainingSamples(self.config.data, 0), []
        for step in steps:
            (draws,) = SampleOrder(24, 5, 0).batches(range(step, step + 1), self.group.rank, self.group.size)
            batch = collate([samples[draw] for draw in draws])
            batch |= {key: paddle.to_tensor(batch[key]) for key in ("images", "masks")}
            values.append(self.trainer.step(batch, Position(step, step, 4), False).values)
        return values

    def curve(self):
        return [[values["loss"], values["grad_norm"]] for values in self.take(0, 1, 2)]

    def weights(self):
        return self.trainer.state().weights[KEY]


@pytest.mark.parametrize("option", ["accumulate=2", "accumulate=99", "amp=float16", "amp=bfloat16", "ema=0.5"])
def test_an_option_leaves_losses_and_gradients_as_they_are(option):
    np.testing.assert_allclose(Steps(f"train_cfg.{option}").curve(), Steps().curve(), rtol=1e-4)


def overlapped_curve(options, link, group):
    return Steps(*options, group=group, overlap=True).curve()


@linux_only
def test_exchanging_gradients_during_backward_matches_one_rank():
    options = ["train_cfg.accumulate=2", "train_cfg.amp=True", "train_cfg.clip_grad=0.01"]
    with StopSignals() as signals:
        curves = Supervisor(placement=Placement("cpu", 2, 2, 1), signals=signals).run(
            partial(overlapped_curve, options)
        )
    np.testing.assert_allclose(curves, [Steps("train_cfg.clip_grad=0.01").curve()] * 2, rtol=1e-4)


def test_clipping_scales_the_update_to_the_given_norm():
    plain = ["train_cfg.optimizer=SGD", "train_cfg.weight_decay=0", "train_cfg.lr=1"]
    free, clipped = Steps(*plain), Steps(*plain, "train_cfg.clip_grad=0.001")
    before, (values,) = free.weights(), free.take(0)
    clipped.take(0)
    expected = (free.weights() - before) * 0.001 / values["grad_norm"]
    np.testing.assert_allclose(clipped.weights() - before, expected, atol=1e-7, rtol=1e-3)


def test_frozen_stages_keep_their_weights_and_statistics_and_the_rest_trains():
    steps = Steps("train_cfg.freeze_bn=False", "train_cfg.freeze_stages=2")
    before = steps.trainer.state().weights
    steps.take(0)
    after = steps.trainer.state()
    frozen = {key for key in before if key.startswith(("backbone.stem.", "backbone.stages.0."))}
    assert {key for key in before if np.array_equal(before[key], after.weights[key])} - {
        "det_head.conv1.bias"
    } == frozen
    assert not frozen & {key.partition("/")[0] for key in after.optimizer}


def test_sgd_has_the_originals_weight_decay():
    sgd = ["train_cfg.optimizer=SGD", "train_cfg.lr=1"]
    default, without = Steps(*sgd), Steps(*sgd, "train_cfg.weight_decay=0")
    before = default.weights()
    default.take(0), without.take(0)
    np.testing.assert_allclose(without.weights() - default.weights(), 5e-4 * before, atol=1e-7)


def test_the_moving_average_follows_the_weights():
    steps = Steps("train_cfg.ema=0.15")
    expected = steps.weights()
    for step, decay in enumerate((0.1, 0.15)):  # it starts lower than the configured decay
        steps.take(step)
        expected = decay * expected + (1 - decay) * steps.weights()
    np.testing.assert_allclose(steps.trainer.state().for_inference()[KEY], expected, atol=1e-7)


def test_an_overflow_skips_the_update_and_halves_the_scale_which_resumes_exactly():
    start = Steps("train_cfg.amp=True").trainer.state()
    start.optimizer["amp/scaler"][0] = 2.0**100
    steps = Steps("train_cfg.amp=True", start=start)
    (values,) = steps.take(0)
    state = steps.trainer.state()
    assert np.isfinite(list(values.values())).all()
    assert np.array_equal(state.weights[KEY], start.weights[KEY])
    assert state.optimizer["amp/scaler"].tolist() == [2.0**99, 0]

    whole, broken = Steps("train_cfg.amp=True"), Steps("train_cfg.amp=True")
    whole.take(0, 1), broken.take(0)
    resumed = Steps("train_cfg.amp=True", start=broken.trainer.state())
    resumed.take(1)
    assert np.array_equal(resumed.weights(), whole.weights())
    assert resumed.trainer.state().optimizer["amp/scaler"].tolist() == [2.0**15, 2]


def test_the_scale_doubles_after_enough_good_steps():
    scaler = LossScaler()
    for overflowed in [False] * 1999 + [True] + [False] * 4000:
        scaler.update(overflowed)
    assert scaler.scale == 2.0**16
