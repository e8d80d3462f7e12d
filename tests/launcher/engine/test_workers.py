"""Inside spawned ranks, loader workers are spawned too. That is where open handles fail to pickle."""

import re

import pytest

from tests import user_classes
from tests.runs import ROOT, TINY, column, linux_only, train_here

PLAIN = """
import multiprocessing, sys
import psenet.launcher.runtime.preload  # which Paddle 2.6 needs first
import paddle
from tests import user_classes

multiprocessing.set_start_method("spawn")  # as in any rank
for name, path in zip(sys.argv[1::2], sys.argv[2::2]):
    try:
        iter(paddle.io.DataLoader(getattr(user_classes, name)(path), num_workers=1))
    except Exception as error:
        print(name, error)
"""


@pytest.fixture
def stores(tmp_path):
    return {
        "HoldsEnvironment": user_classes.write_lmdb(tmp_path / "词 a", 24),
        "HoldsTransaction": user_classes.write_lmdb(tmp_path / "词 b", 24),
        "HoldsFile": user_classes.write_flat_file(tmp_path / "词 c", 24),
    }


def section(split, name, path):
    return [f"data.{split}.type=tests.user_classes:{name}", f"data.{split}.path={path}"]


@linux_only
def test_a_plain_loader_cannot_pickle_these_classes(stores, python):
    output = python("-c", PLAIN, *(word for pair in stores.items() for word in pair)).finish()
    assert "HoldsEnvironment cannot pickle 'Environment' object" in output
    assert re.search(r"HoldsTransaction (Can't|cannot) pickle .*'Transaction'", output)
    assert re.search(r"HoldsFile cannot pickle '(_io.)?BufferedReader'", output)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [("HoldsEnvironment", 1), pytest.param("HoldsTransaction", 2, marks=linux_only), ("HoldsFile", 1)],
)
def test_they_train_unchanged_with_workers_and_one_store_for_two_splits(tmp_path, stores, python, name, ranks):
    common = ["train_cfg.freeze_bn=True", "train_cfg.epoch=1"]
    own = [*section("train", name, stores[name]), *section("test", name, stores[name]), "data.test.limit=2"]
    config = tmp_path / "配置 file.yaml"
    config.write_text(
        f"_base_: {TINY}\ndata:\n  train: {{_delete_: true, short_size: 128, img_size: 64, word_crops: 0.8}}"
    )
    run = tmp_path / "运行 one"
    arguments = (config, "--nprocs", ranks, "--checkpoint", run, "-o", *common, *own, "data.num_workers=2")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    output = python(ROOT / "dist_train.py", *arguments, env=ascii_only).finish()

    train_here(tmp_path / "serial", *common)
    assert re.search("Loading with 2 (worker processes|threads)", output)
    assert column(run, "loss") == pytest.approx(column(tmp_path / "serial", "loss"), abs=1e-4)
    assert column(run, "images", "eval") == [2]
