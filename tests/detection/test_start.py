"""The model that a run is fine-tuned from stays its best until validation gives evidence against it."""

import json
import shutil

import numpy as np
import pytest

import psenet
from psenet.commands import main
from psenet.datasets.sources.generated import GeneratedText
from psenet.detection.inference.loading import load_model
from psenet.detection.inference.saved_detector import open_detector
from psenet.detection.inference.thresholds import write_thresholds
from psenet.errors import CheckpointError
from psenet.launcher.runs.best import read_best
from psenet.launcher.runs.report import read_runs
from psenet.launcher.runs.start_model import read_start, read_start_weights, save_start
from psenet.system.user_code import StoredCodeError
from tests.runs import column, linux_only, rows, train_here

IMAGE = GeneratedText("test", 1)[0].image
VAL = "data.val={type: GeneratedText, length: 1}"
#: A tiny network, which takes only a part of its neck from its start, and so is far worse.
PRETRAIN = ("train_cfg.pretrain=builtin", "model.detection_head.in_channels=192")
FROM_BUILTIN = (*PRETRAIN, "train_cfg.epoch=2", "train_cfg.eval_every=1", VAL)
TUNE = "train_cfg.tune_thresholds=True"


def found_by(model):
    return [(word.polygon.tolist(), word.score) for word in psenet.Detector(model)(IMAGE)]


@pytest.fixture(scope="module")
def builtin():
    words = found_by("builtin")
    assert words
    return words


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """Before its first validation."""
    folder = tmp_path_factory.mktemp("stopped")
    train_here(folder, *FROM_BUILTIN, TUNE, "data.test={type: GeneratedText, length: 2}", stop_after=1)
    return folder


@pytest.fixture(scope="module")
def finished(tmp_path_factory, stopped):
    folder = tmp_path_factory.mktemp("finished")
    return folder, train_here(folder, config=None, resume=stopped)


def test_before_any_validation_the_model_is_the_start(stopped, builtin):
    assert found_by(stopped) == builtin


def test_a_branch_gives_the_results_of_a_start_with_another_network_and_scale(finished, builtin):
    run, _ = finished
    assert found_by(run) == found_by(run / "best.pdparams") == builtin != found_by(run / "checkpoint.pdparams")
    assert load_model(run).short_size == "auto"
    assert not (run / "thresholds.json").exists()


def test_the_run_tells_before_and_after_and_what_evidence_it_lacks(finished, capsys):
    run, said = finished
    *validations, test = rows(run, "eval")
    assert [row["best"] for row in validations] == [False, False]
    assert "the best so far" not in said
    assert "one validation image is not enough evidence" in said
    for split, hmean in (("val", validations[0]["start_hmean"]), ("test", test["hmean"])):
        assert main(["evaluate", str(run), "--split", split, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["hmean"] == hmean > 0.3
    assert f"hmean {validations[0]['start_hmean']:.4f}" in said.partition("before training")[2]
    assert read_runs([run])[0].best_scores()[-1]["hmean"] == read_best(run).value == validations[0]["start_hmean"]
    assert main(["report", str(run)]) == 0
    assert "keeps the model that it started from" in (run / "report.html").read_text(encoding="utf-8")
    assert "already finished" in train_here(run, config=None, resume=run)


def test_an_export_is_the_starts(finished, builtin, tmp_path):
    assert main(["export", str(finished[0]), str(tmp_path)]) == 0
    assert [polygon for polygon, _ in found_by(tmp_path)] == [polygon for polygon, _ in builtin]


def test_another_family_can_start_from_a_run_that_kept_its_start(finished, builtin, tmp_path):
    train_here(tmp_path, *FROM_BUILTIN, f"train_cfg.pretrain={finished[0]}", "model.type=DBNet", stop_after=4)
    assert read_best(tmp_path).step == 0
    assert found_by(tmp_path) == builtin


@pytest.mark.parametrize("option", ["data.val=None", "train_cfg.eval_every=0", "train_cfg.forget_start=True"])
def test_a_resume_that_no_longer_compares_gives_the_runs_own_weights(finished, tmp_path, option):
    train_here(tmp_path, option, "train_cfg.epoch=3", config=None, resume=finished[0], stop_after=9)
    assert open_detector(tmp_path).source.name == "checkpoint.pdparams"


def test_a_run_without_validation_says_so_and_an_overwrite_drops_the_earlier_start(stopped, tmp_path):
    run = shutil.copytree(stopped, tmp_path / "run")
    said = train_here(run, *PRETRAIN, overwrite=True, stop_after=1)
    assert "nothing shows whether it improves on builtin" in said
    assert not list(run.rglob("start*"))


def test_the_starts_weights_are_never_used_without_their_settings(finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "run")
    (run / "start_model.json").unlink()
    with pytest.raises(CheckpointError, match=r"start_model\.json is missing or damaged"):
        open_detector(run)


def test_code_that_the_starts_settings_name_is_not_run(stopped, tmp_path):
    run = shutil.copytree(stopped, tmp_path / "run")
    settings = read_start(run).settings
    settings["model"]["backbone"] = {"type": "os:getcwd"}
    save_start(run, read_start_weights(run), settings)
    with pytest.raises(StoredCodeError):
        psenet.Detector(run)


@pytest.fixture(scope="module")
def blind(tmp_path_factory):
    """The builtin model as a run's, with stored thresholds at which it finds nothing."""
    folder = tmp_path_factory.mktemp("blind")
    train_here(folder, *sighted("builtin", images=1), config="finetune")
    write_thresholds(folder, read_best(folder).checksum, {"min_score": 1.0}, "a test")
    return folder


def sighted(pretrain, images):
    """One step that leaves the builtin network as good as it is."""
    data = "{type: GeneratedText, length: 2, short_size: 256, img_size: 64}"
    options = [f"data.train={data}", f"data.val={{type: GeneratedText, length: {images}}}", "data.batch_size=2"]
    options += ["data.num_workers=0", "train_cfg.epoch=1", "train_cfg.lr=1e-9", "train_cfg.freeze_bn=True"]
    return [*options, "train_cfg.dashboards=[]", f"train_cfg.pretrain={pretrain}"]


@pytest.mark.parametrize(("images", "best_step"), [(1, 0), (5, 1)])
def test_a_large_gain_replaces_the_start_on_several_images_but_not_on_one(blind, tmp_path, images, best_step):
    train_here(tmp_path, *sighted(blind, images), config="finetune")
    (row,) = rows(tmp_path, "eval")
    assert row["hmean"] > 0.3 > row["start_hmean"]
    assert read_best(tmp_path).step == best_step
    assert bool(found_by(tmp_path)) == (tmp_path / "thresholds.json").exists() == bool(best_step)


def test_bare_weights_that_fill_the_network_are_a_start_too(stopped, tmp_path):
    bare = shutil.copy(stopped / "checkpoint.pdparams", tmp_path / "bare.pdparams")
    train_here(tmp_path / "run", *FROM_BUILTIN, f"train_cfg.pretrain={bare}", stop_after=4)
    kept, given = open_detector(tmp_path / "run").weights, open_detector(bare).weights
    assert all(np.array_equal(kept[key], given[key]) for key in given)


@linux_only
def test_two_ranks_score_the_start_as_one_does(dist_train, tmp_path):
    options = [*FROM_BUILTIN, "train_cfg.epoch=1", "data.val.length=2", TUNE]
    dist_train("--nprocs", "2", "-o", *options).finish()
    train_here(tmp_path / "one", *options)
    assert column(tmp_path / "run", "start_hmean", "eval") == column(tmp_path / "one", "start_hmean", "eval") != [0]
    assert read_best(tmp_path / "run").step == 0
