import pytest

from psenet.errors import ConfigError
from psenet.launcher.runtime import placement as placing
from psenet.launcher.runtime.cluster import Cluster
from psenet.launcher.runtime.launchers import find_cluster, first_host
from psenet.launcher.runtime.placement import Placement, place
from psenet.system.machine import usable_cores
from tests.runs import train_here


def placed(device, nprocs, gpus, platform):
    return place(device, nprocs, visible={"gpu": gpus}, platform=platform)


@pytest.fixture(autouse=True)
def no_thread_request(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


def test_the_default_is_every_gpu_or_one_cpu_rank_with_all_cores():
    assert placed("auto", None, 8, "linux") == Placement("gpu", 8, 8, 1, tuple(range(8)))
    assert placed("auto", None, 8, "win32").ranks == 1
    assert placed("auto", None, 0, "linux") == placed("cpu", None, 8, "linux") == Placement("cpu", 1, 1, usable_cores())


def test_cpu_ranks_share_out_the_cores_unless_the_user_sets_the_threads(monkeypatch):
    assert placed("cpu", 2, 0, "linux").threads == max(1, usable_cores() // 2)
    assert placed("cpu", 10**4, 0, "linux").threads == 1
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert placed("cpu", 2, 0, "linux").threads == 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("auto", 4, 2, "linux"), "--nprocs is 4, but the number of visible GPUs is 2"),
        (("gpu", 1, 0, "linux"), "Paddle sees no GPU.* install Paddle 3's GPU wheel for your CUDA version"),
        (("npu", 1, 2, "linux"), "no such device here. Set it to one of auto, gpu, cpu"),
        (("auto", 0, 0, "linux"), "--nprocs is 0"),
        (("auto", 2, 2, "win32"), "only one rank on Windows. Use --nprocs 1"),
        (("auto", 2, 0, "darwin"), "only one rank on macOS. Use --nprocs 1"),
    ],
)
def test_what_cannot_be_placed_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        placed(*arguments)


def test_a_precision_that_the_device_lacks_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"Set -o train_cfg.amp=(False|bfloat16)\."):
        train_here(tmp_path, "train_cfg.amp=float16")


def test_processes_of_a_launcher_each_take_their_own_device(monkeypatch):
    third = Cluster(nodes=8, node_rank=6, one_rank_each=True, on_this_machine=4, local_index=2)
    assert place("auto", None, third, {"gpu": 4}) == Placement("gpu", 8, 4, 1, (2,), nodes=8, local_nodes=4)
    assert place("auto", None, third, {"gpu": 1}).indices == (0,)  # Slurm has hidden the others
    monkeypatch.setenv("FLAGS_selected_gpus", "3")
    assert place("auto", None, third, {"gpu": 4}).indices == (3,)


@pytest.mark.parametrize(("hosts", "first"), [("a", "a"), ("gpu[07-09,12],cpu3", "gpu07"), ("r[1,2]n[3-4]", "r1n3")])
def test_the_master_is_the_first_host_of_slurms_list(hosts, first):
    assert first_host(hosts) == first


def test_srun_gives_the_cluster_and_the_options_win(monkeypatch):
    step = {"STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 2, "PROCID": 1, "JOB_ID": 7, "STEP_NODELIST": "n[4-5]"}
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    cluster = find_cluster()
    assert (cluster.nodes, cluster.node_rank, cluster.master[0], cluster.one_rank_each) == (2, 1, "n4", False)
    assert find_cluster(master="other:7000").master == ("other", 7000)
    assert find_cluster(nnodes=1).nodes == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((2, None, "a:1"), "also needs its own --node-rank"),
        ((2, 2, "a:1"), "--node-rank is 2, but --nnodes is 2"),
        ((None, 1, "a:1"), "--node-rank is 1, but --nnodes is 1"),
        ((2, 0, "a"), "--master is 'a'"),
        ((0, None, None), "--nnodes is 0"),
    ],
)
def test_options_that_name_no_node_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        find_cluster(*options)


def test_a_shell_of_srun_is_one_node(monkeypatch):
    step = {
        "STEP_NUM_TASKS": 4,
        "STEP_NUM_NODES": 2,
        "PROCID": 0,
        "JOB_ID": 7,
        "STEP_NODELIST": "n[4-5]",
        "PTY_PORT": 1,
    }
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert find_cluster().nodes == 1


@pytest.mark.parametrize(
    ("before", "options", "placed", "is_said"),
    [
        (("cpu", 3, 1, 1), {"visible": {"gpu": 8}}, "3 CPU ranks with 1 thread each", False),
        (("cpu", 1, 5, 1), {}, "1 CPU rank with 5 threads", False),
        (("gpu", 2, 1, 1), {"visible": {"gpu": 8}}, "2 GPU ranks", False),
        (("gpu", 8, 1, 1), {"visible": {"gpu": 3}}, "3 GPU ranks", True),
        (("gpu", 8, 1, 1), {}, "1 CPU rank with 4 threads", True),
        (("cpu", 32, 2, 64), {}, "4 CPU ranks with 1 thread each", True),
        (("cpu", 2, 1, 2), {"platform": "win32"}, "1 CPU rank with 4 threads", True),
        (("cpu", 2, 1, 2), {"nprocs": 1}, "1 CPU rank with 4 threads", True),
        (("cpu", 4, 1, 2), {"cluster": Cluster(nodes=2)}, "4 CPU ranks with 1 thread each", False),
    ],
)
def test_a_resume_takes_what_the_run_had_or_says_what_changes(monkeypatch, before, options, placed, is_said):
    monkeypatch.setattr(placing, "usable_cores", lambda: 4)
    monkeypatch.setattr(placing, "requested_threads", lambda: None)
    defaults = {"nprocs": None, "cluster": Cluster(), "visible": {}, "platform": "linux"}
    placement = placing.place_as_before("auto", before=placing.Resources(*before), **defaults | options)
    assert str(placement) == placed
    assert bool(placing.describe_change(placing.Resources(*before), placement)) == is_said
