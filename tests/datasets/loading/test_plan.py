import math

import pytest

from psenet.datasets.loading.plan import Machine, plan_loading
from psenet.system.machine import cgroup_cores
from tests.runs import linux_only

GB = 2**30


@pytest.mark.parametrize(
    ("asked", "machine", "ranks", "on_gpu", "expected", "reason"),
    [
        ("auto", Machine("linux", 64, 64 * GB), 8, True, ("processes", 7, True), "64 usable cores for 8 GPU ranks"),
        ("auto", Machine("linux", 128, 64 * GB), 1, True, ("processes", 8, True), "65,536 MB of shared memory"),
        ("auto", Machine("linux", 2, GB), 2, False, ("processes", 1, True), "2 usable cores"),
        ("auto", Machine("linux", 8, 64 * 2**20), 1, True, ("processes", 7, False), "64 MB of shared memory is too"),
        ("auto", Machine("linux", 8, None), 1, True, ("threads", 7, False), "writable /dev/shm"),
        ("auto", Machine("win32", 4, None), 1, False, ("threads", 2, False), "no worker processes on Windows"),
        (5, Machine("darwin", 8, None), 1, False, ("threads", 5, False), "macOS"),
        (0, Machine("linux", 8, GB), 1, True, ("serial", 0, False), "num_workers=0"),
    ],
)
def test_the_plan_follows_the_machine_and_gives_its_reason(asked, machine, ranks, on_gpu, expected, reason):
    plan = plan_loading(asked, machine, ranks=ranks, on_gpu=on_gpu, batch_bytes=2**23)
    assert (plan.mode, plan.workers, plan.shared_memory) == expected
    assert reason in str(plan)
    assert "\n" not in str(plan)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/pod/box", {"pod/cpu.max": "150000 100000", "pod/box/cpu.max": "400000 100000"}, 1.5),
        ("3:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "200", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 2),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
    ],
)
def test_the_tightest_cgroup_quota_counts(tmp_path, membership, files, cores):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_cores(tmp_path, tmp_path / "membership") == cores


@linux_only
def test_affinity_limits_the_cores(python):
    script = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
    script += "from psenet.system.machine import usable_cores; print(usable_cores())"
    assert python("-c", script).finish() == "1\n"
