"""`train_cfg.amp` on a CPU, whether it has bfloat16 or emulates it."""

import pytest

from psenet.launcher.runtime.accelerators import Cpu
from psenet.models.ops import has_fast_bfloat16
from tests import user_tasks
from tests.runs import column, manifest, train_here

SMALL = ("data.batch_size=2", "data.train.img_size=32")


def stored_amp(folder):
    return manifest(folder)["config"]["train_cfg"]["amp"]


def test_auto_takes_bfloat16_only_where_it_is_fast(tmp_path):
    said = train_here(tmp_path, *SMALL, "train_cfg.amp=auto", stop_after=1)
    assert stored_amp(tmp_path) == ("bfloat16" if has_fast_bfloat16() else False)
    assert "emulates" not in said


def test_auto_is_float32_for_a_users_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_here("run", "train_cfg.amp=auto", config=user_tasks.config(), stop_after=1)
    assert stored_amp(tmp_path / "run") is False


@pytest.mark.skipif(not Cpu("cpu").precisions(), reason="this Paddle has no oneDNN")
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
