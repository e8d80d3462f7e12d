import pytest

from psenet.errors import ConfigError
from psenet.launcher.engine.preflight import check_precision
from psenet.launcher.runtime.placement import Placement, place
from psenet.system.machine import usable_cores


@pytest.fixture(autouse=True)
def no_thread_request(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def test_the_default_is_every_gpu_or_one_cpu_rank_with_all_cores():
    assert place("auto", None, 8, "linux") == Placement("gpu", 8, 8, 1)
    assert place("auto", None, 8, "win32").ranks == 1
    assert place("auto", None, 0, "linux") == place("cpu", None, 8, "linux") == Placement("cpu", 1, 1, usable_cores())


def test_cpu_ranks_share_out_the_cores_unless_the_user_sets_the_threads(monkeypatch):
    assert place("cpu", 2, 0, "linux").threads == max(1, usable_cores() // 2)
    assert place("cpu", 10**4, 0, "linux").threads == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert place("cpu", 2, 0, "linux").threads == 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("auto", 4, 2, "linux"), "--nprocs is 4, but the number of visible GPUs is 2"),
        (("gpu", 1, 0, "linux"), "Paddle sees no GPU"),
        (("auto", 0, 0, "linux"), "--nprocs is 0"),
        (("auto", 2, 2, "win32"), "only one rank on Windows. Use --nprocs 1"),
        (("auto", 2, 0, "darwin"), "only one rank on macOS. Use --nprocs 1"),
    ],
)
def test_what_cannot_be_placed_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        place(*arguments)


def test_a_precision_that_the_gpu_lacks_is_refused():
    check_precision(True, 7)
    check_precision("bfloat16", 8)
    for amp, capability, remedy in (("bfloat16", 7, "float16"), ("float16", 6, "False"), (True, None, "False")):
        with pytest.raises(ConfigError, match=f"train_cfg.amp={remedy}"):
            check_precision(amp, capability)
