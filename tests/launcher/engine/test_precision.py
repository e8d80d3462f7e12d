"""`train_cfg.amp` on a CPU, whether it has bfloat16 or emulates it."""

import pytest

from psenet.errors import ConfigError
from psenet.launcher.runtime.accelerators import Cpu
from psenet.models.ops import has_fast_bfloat16
from psenet.models.ops.cpu import profile
from tests import user_tasks
from tests.runs import column, manifest, set_up, train_here, weights

SMALL = ("data.batch_size=2", "data.train.img_size=32")
PICTURES = user_tasks.config("Pictures")

needs_onednn = pytest.mark.skipif(not Cpu("cpu").precisions(), reason="this Paddle has no oneDNN")


def stored_amp(folder):
    return manifest(folder)["config"]["train_cfg"]["amp"]


def test_auto_takes_bfloat16_only_where_it_is_fast(tmp_path):
    said = train_here(tmp_path, *SMALL, "train_cfg.amp=auto", stop_after=1)
    assert stored_amp(tmp_path) == ("bfloat16" if has_fast_bfloat16() else False)
    assert "emulates" not in said


@needs_onednn
@pytest.mark.parametrize(
    ("is_fast", "overrides", "amp"),
    [
        (True, [], "bfloat16"),
        (True, ["task.groups=32"], False),
        (True, ["train_cfg.fast_cpu=False"], False),
        (False, ["task.groups=cannot be built"], False),
    ],
)
def test_auto_goes_by_the_processor_and_then_by_the_model(monkeypatch, is_fast, overrides, amp):
    monkeypatch.setattr("psenet.models.ops.has_fast_bfloat16", lambda: is_fast)
    assert set_up(PICTURES, "train_cfg.amp=auto", *overrides).options.amp == amp


@needs_onednn
def test_a_task_computes_as_its_options_say_and_resumes_to_the_bit(tmp_path):
    first_losses = []
    for number, option in enumerate(["fast_cpu=False", "amp=False", "amp=bfloat16"]):
        whole = tmp_path / f"whole-{number}"
        broken = tmp_path / f"broken-{number}"
        with profile.recording() as recorded:
            train_here(whole, f"train_cfg.{option}", config=PICTURES, stop_after=3)
        assert bool(recorded.fast) == (option != "fast_cpu=False")
        train_here(broken, f"train_cfg.{option}", config=PICTURES, stop_after=1)
        train_here(broken, config=None, resume=True, stop_after=3)
        assert weights(broken) == weights(whole)
        first_losses.append(column(whole, "loss")[0])
    plain, single, half = first_losses
    assert abs(single - plain) < 2e-6 < abs(half - plain) < 2e-2


def test_bfloat16_without_the_fast_kernels_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"amp is 'bfloat16', and train_cfg.fast_cpu is False"):
        train_here(tmp_path, "train_cfg.amp=bfloat16", "train_cfg.fast_cpu=False", config=PICTURES)


@needs_onednn
def test_a_resumed_run_keeps_its_type_and_its_bits_and_says_if_the_type_is_slow(tmp_path):
    for amp in (False, "bfloat16"):
        broken, whole = tmp_path / f"broken-{amp}", tmp_path / f"whole-{amp}"
        train_here(whole, *SMALL, f"train_cfg.amp={amp}", stop_after=3)
        train_here(broken, *SMALL, f"train_cfg.amp={amp}", stop_after=1)
        said = train_here(broken, "train_cfg.amp=auto", resume=True, stop_after=3)
        assert stored_amp(broken) == amp
        assert column(broken, "loss") == column(whole, "loss")
        assert ("only emulates" in said) == bool(amp and not has_fast_bfloat16())
    assert column(tmp_path / "whole-False", "loss") != column(tmp_path / "whole-bfloat16", "loss")
