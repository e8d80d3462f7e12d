"""`data.shards`: the same bits on any number of ranks."""

from pathlib import Path

import pytest

from psenet.errors import ConfigError
from psenet.launcher.engine import tree_sum
from tests.runs import ROOT, column, free_port, linux_only, results, train_here
from tests.user_tasks import config, write_config

EVERYTHING = ("train_cfg.ema=0.9", "train_cfg.accumulate=2", "train_cfg.clip_grad=0.5")


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@linux_only
def test_a_task_has_the_same_bits_on_one_rank_and_through_resumes_on_three_and_on_two_nodes(tmp_path, python):
    options = ("data.shards=5", "data.batch_size=11", "train_cfg.epoch=4", *EVERYTHING)
    name = write_config(tmp_path, "Restless", global_noise=True)
    train_here("one", *options, config=name)
    train = (ROOT / "dist_train.py", name, "--checkpoint", "run")
    python(*train, "--nprocs", "3", "--stop-after", "3", "-o", *options).finish()
    cluster = ("--resume", "--nprocs", "1", "--nnodes", "2", "--master", f"127.0.0.1:{free_port()}")
    Path("apart").touch()
    nodes = [python(*train, *cluster, "--node-rank", rank, "--stop-after", "7") for rank in (0, 1)]
    assert not any("will differ" in node.finish() for node in nodes)
    Path("apart").unlink()
    train_here("run", config=None, resume=True, nprocs=1)
    assert results("run") == results("one")
    assert len(set(column("one", "noise", "eval"))) == 1


@linux_only
def test_a_stream_whose_last_batch_leaves_a_shard_empty_has_the_same_bits_on_two_ranks(tmp_path, python):
    options = ("data.shards=3", "data.batch_size=7", "train_cfg.epoch=2", "train_cfg.schedule=constant")
    name = write_config(tmp_path, "RestlessStream", global_noise=True)
    two = python(ROOT / "dist_train.py", name, "--checkpoint", "two", "--nprocs", "2", "-o", *options)
    train_here("one", *options, config=name)
    two.finish()
    assert results("two") == results("one")


@linux_only
def test_the_detector_has_the_same_bits_on_two_ranks_as_on_one_that_is_offered_two_threads(dist_train):
    options = (
        "-o",
        "data.shards=3",
        "train_cfg.epoch=1",
        "train_cfg.ema=0.9",
        "data.val={type: GeneratedText, length: 3}",
    )
    one = dist_train("--checkpoint", "one", *options, env={"OMP_NUM_THREADS": "2"})
    dist_train("--nprocs", "2", *options).finish()
    assert "Using 1 CPU rank with 1 thread, for 3 shards." in one.finish()
    assert results("run") == results("one")


@pytest.mark.parametrize("kind", ["Points", "StillStream"])
def test_shards_add_up_to_the_whole_batch(kind):
    plain = config(kind, dropout=0, batch_norm=False)
    options = ("data.batch_size=7", "train_cfg.schedule=constant")
    train_here("whole", *options, config=plain)
    train_here("shards", *options, "data.shards=3", "train_cfg.accumulate=2", config=plain)
    for key, event in (("loss", "train"), ("label", "train"), ("grad_norm", "train"), ("feature", "eval")):
        assert column("shards", key, event) == pytest.approx(column("whole", key, event), abs=1e-5)


def test_every_share_of_the_shards_is_covered_by_a_few_branches():
    for shards in range(1, 20):
        for start in range(shards):
            for stop in range(start + 1, shards + 1):
                branches = tree_sum._branches(range(shards), range(start, stop))
                assert [shard for branch in branches for shard in branch] == list(range(start, stop))
                assert len(branches) <= 2 * shards.bit_length()


@pytest.mark.parametrize(
    ("kind", "options", "nprocs", "message"),
    [
        ("Points", ["data.shards=2"], 3, "leaves some of the 3 ranks without a shard"),
        ("Points", ["data.shards=7"], 1, "Set data.shards to 6 or less"),
        ("Points", ["data.shards=2", "train_cfg.sync_bn=True"], 1, "Set train_cfg.sync_bn=False"),
        ("Drifting", ["data.shards=2", "train_cfg.best=-loss"], 1, "Drifting.loss changes the model's weights"),
    ],
)
@linux_only
def test_what_cannot_have_the_same_bits_is_refused(kind, options, nprocs, message):
    with pytest.raises(ConfigError, match=message):
        train_here("run", *options, config=config(kind), nprocs=nprocs)


def test_other_shards_at_a_resume_are_a_change_that_can_be_undone():
    train_here("run", "data.shards=2", config=config(), stop_after=2)
    said = train_here("run", "data.shards=3", config=None, resume=True, stop_after=3)
    assert "data.shards from 2 to 3" in said
    assert "The run as it was is kept" in said
