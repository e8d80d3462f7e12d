import numpy as np
import pytest

import psenet
from psenet.configs.schema import TrainConfig
from psenet.errors import ConfigError
from psenet.launcher.engine.run import parse_duration
from psenet.launcher.engine.schedule import Position, learning_rate, splits_due


def rates(config, steps_per_epoch):
    return [learning_rate(config, Position(n, n, steps_per_epoch)) for n in range(config.epoch * steps_per_epoch)]


def test_the_poly_rate_is_the_originals():
    found = rates(TrainConfig(epoch=600, lr=1e-3), 62)
    assert found[0] == 1e-3
    assert found[18600] == pytest.approx(1e-3 * 0.5**0.9)
    assert f"{found[82]:.6f}" == "0.000998"


def test_the_step_rate_falls_as_each_listed_epoch_ends():
    assert rates(TrainConfig(epoch=4, lr=1, schedule=(1, 3)), 2) == pytest.approx([1, 1, *[0.1] * 4, 0.01, 0.01])


@pytest.mark.parametrize("seed", range(20))
def test_warm_up_is_linear_and_then_leaves_the_schedule_alone(seed):
    epochs, length, warmup = map(int, np.random.default_rng(seed).integers(1, 12, 3))
    plain = np.array(rates(TrainConfig(epoch=epochs), length))
    warm = np.array(rates(TrainConfig(epoch=epochs, warmup_steps=warmup), length))
    assert (plain > 0).all()
    assert (np.diff(plain) < 0).all()
    np.testing.assert_allclose(warm / plain, np.minimum(1, np.arange(1, len(plain) + 1) / warmup))


@pytest.mark.parametrize("seed", range(20))
def test_another_epoch_length_keeps_the_step_the_epoch_and_the_fraction(seed):
    old, new, batch = map(int, np.random.default_rng(seed).integers(1, 200, 3))
    before = Position(batch, batch, old)
    after = before.rescaled(new)
    assert (after.step, after.epoch) == (before.step, before.epoch)
    assert 0 <= batch / old - after.batch / new < 1 / new


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], {20: ["val"], 40: ["val"], 50: ["val", "test"]}),
        (["data.val=None"], {20: ["test"], 40: ["test"], 50: ["test"]}),
        (["train_cfg.eval_every=0"], {}),
    ],
)
def test_evaluations_come_every_few_epochs_and_at_the_end(overrides, expected):
    config = psenet.load_config("quickstart", ["train_cfg.epoch=5", "train_cfg.eval_every=2", *overrides])
    assert {n: due for n in range(51) if (due := splits_due(config, Position(n, n, 10)))} == expected


def test_time_limits():
    assert [parse_duration(text) for text in ("90m", "1.5h", "1h 30m", "5400", 5400.0)] == [5400] * 5
    for text in ("soon", "-5m", "0", "", "5 minutes"):
        with pytest.raises(ConfigError, match="--time-limit"):
            parse_duration(text)
