import numpy as np
import pytest

from psenet.models.weights.files import read_weights
from tests.runs import column, linux_only, train_here


@linux_only
def test_a_run_is_the_same_on_one_two_and_three_ranks_and_across_them(tmp_path, dist_train):
    options = ("train_cfg.sync_bn=True", "data.batch_size=7", "train_cfg.accumulate=2", "train_cfg.epoch=2")
    train_here(tmp_path / "one", *options)
    dist_train("--nprocs", "2", "--stop-after", "2", "-o", *options).finish()
    dist_train("--nprocs", "3", "--resume").finish()
    assert column(tmp_path / "run", "loss") == pytest.approx(column(tmp_path / "one", "loss"), abs=1e-4)
    ours, theirs = (read_weights(tmp_path / name / "checkpoint.pdparams") for name in ("run", "one"))
    for key in (key for key in ours if key.endswith("_variance")):
        np.testing.assert_allclose(ours[key], theirs[key], rtol=1e-2)
