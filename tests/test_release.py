"""Releases 76a1568 and 8919dc9 wrote these fixtures, which stand for what users keep. Never write them anew."""

import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import paddle
import pytest

import psenet
from psenet.configs.loader.draft import lookup
from psenet.datasets.sources import open_split
from psenet.datasets.sources.generated import GeneratedText
from psenet.datasets.sources.pack import Pack
from psenet.detection.inference.loading import load_model
from psenet.launcher.runs.checkpoint import flat_config
from tests.runs import ROOT, column, linux_only, rows, set_up, train_here

RELEASE = ROOT / "tests" / "fixtures" / "release_76a1568"
CURVES = json.loads((RELEASE / "curves.json").read_text())
#: A project of 8919dc9, which has since moved. Its curves are those of runs that were never stopped.
PROJECT = ROOT / "tests" / "fixtures" / "release_8919dc9"
PROJECT_CURVES = json.loads((PROJECT / "curves.json").read_text())
#: Later steps drift with each processor's rounding.
FIRST_STEPS = 4


def assert_follows(folder, curve, start=0):
    assert column(folder, "lr") == curve["lr"]
    steps = slice(start, start + FIRST_STEPS)
    assert column(folder, "loss")[steps] == pytest.approx(curve["loss"][steps], abs=1e-4)
    assert column(folder, "loss") == pytest.approx(curve["loss"], abs=0.01)
    for event, keys in curve["keys"].items():
        assert set(keys) - {"explanation"} <= rows(folder, event)[-1].keys()


@pytest.mark.parametrize("name", ["adam_1", "sgd_1"])
def test_one_rank_has_the_releases_losses_rates_and_keys(tmp_path, name):
    train_here(tmp_path, *CURVES[name]["overrides"])
    assert_follows(tmp_path, CURVES[name])


@linux_only
def test_two_ranks_have_them_too(tmp_path, dist_train):
    dist_train("--nprocs", "2", "-o", *CURVES["adam_2"]["overrides"]).finish()
    assert_follows(tmp_path / "run", CURVES["adam_2"])


@pytest.mark.parametrize("repeats_its_command", [True, False])
def test_a_run_that_it_stopped_in_mid_epoch_goes_on_as_it_would_have(tmp_path, repeats_its_command):
    run, curve = shutil.copytree(RELEASE / "run", tmp_path / "run"), CURVES["adam_1"]
    said = (
        train_here(run, *curve["overrides"], resume=run)
        if repeats_its_command
        else train_here(run, config=None, resume=run)
    )
    assert "Resuming after step 6" in said
    assert not [word for word in ("Changed", "no longer validates") if word in said]
    assert_follows(run, curve, start=6)
    assert (
        json.loads((run / "best.json").read_text()).keys() >= json.loads((RELEASE / "run/best.json").read_text()).keys()
    )


def test_its_run_keeps_the_order_of_a_very_large_set_through_every_resume(tmp_path, monkeypatch):
    monkeypatch.setattr("psenet.datasets.loading.order.MOST_LISTED", 0)
    run = shutil.copytree(RELEASE / "run", tmp_path / "run")
    train_here(run, config=None, resume=run, stop_after=7)
    train_here(run, config=None, resume=run)
    assert_follows(run, CURVES["adam_1"], start=6)


def test_a_recipe_that_now_says_something_else_changes_nothing_in_its_run(tmp_path):
    run = shutil.copytree(RELEASE / "run", tmp_path / "run")
    assert "Changed" not in train_here(run, config="ic15_cpu", resume=run)
    assert_follows(run, CURVES["adam_1"], start=6)


#: Other values, keys that the release did not have, and other sources of data.
RETUNED = """
model = dict(type="DBNet", backbone=dict(type="resnet34"), detection_head=dict(upsample_dim=8))
data = dict(
    batch_size=3,
    train=dict(sources=[dict(type="GeneratedSigns")], short_size="auto", img_size=96, rotate=3),
    val=dict(type="GeneratedPages"),
    test=dict(type="GeneratedPages", short_size=864),
)
train_cfg = dict(budget="10m", optimizer="AdamW", schedule="cosine", pretrain="builtin", amp="auto", patience=2)
test_cfg = dict(pixel_score=0.2, min_area=4)
"""


@pytest.mark.parametrize("named", [None, "as it is", "retuned"])
@pytest.mark.parametrize(("recipe", "stored"), json.loads((RELEASE / "recipes.json").read_text()).items())
def test_a_run_of_one_of_its_recipes_resumes_with_the_settings_that_it_stored(
    tmp_path, monkeypatch, recipe, stored, named
):
    if named == "retuned":
        (tmp_path / f"{recipe}.py").write_text(RETUNED)
        monkeypatch.setattr("psenet.configs.loader.files.RECIPES", tmp_path.resolve())
        assert psenet.load_config(recipe).data.batch_size == 3
    monkeypatch.chdir(tmp_path)
    data = "words" if named and recipe == "finetune" else None
    for _ in range(2):  # the second resume starts from the inputs that the first has stored
        setup = set_up(named and recipe, data=data, continued="run", saved=stored)
        assert not setup.changes.values  # so a key that is newer than the release has its default
        for key, value in flat_config(stored):
            assert lookup(setup.values, key) in (value, str(tmp_path / str(value)))
        setup.store(Path("run"), None)


def test_its_pack_opens_whole():
    pack, source = Pack(RELEASE / "words.lmdb"), GeneratedText("train", 2)
    assert (len(pack), pack.fingerprint()) == (2, source.fingerprint())
    for packed, original in zip(pack, source, strict=True):
        assert packed.image.shape == original.image.shape
        np.testing.assert_allclose(
            *([word.polygon for word in record.instances] for record in (packed, original)), atol=3
        )


def test_its_public_names_and_arguments_are_still_there():
    released = {
        "train": "config nprocs device checkpoint resume overwrite data val format images overrides stop_after "
        "time_limit max_restarts stall_timeout",
        "launch": "fn args nprocs device",
        "load_config": "config overrides",
        "make_loader": "factory batch_size shuffle drop_last seed batch_sampler collate_fn num_workers",
        "Detector": "model short_size device config overrides",
        "Detection": "polygon score",
    }
    for name, arguments in released.items():
        assert list(inspect.signature(getattr(psenet, name)).parameters)[: len(arguments.split())] == arguments.split()
    assert inspect.signature(psenet.Config).parameters.keys() == {"model", "data", "train_cfg", "test_cfg"}


@pytest.fixture
def project(tmp_path, monkeypatch):
    shutil.copytree(PROJECT, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def project_labels():
    config = psenet.load_config(PROJECT / "detector.yaml", {"data.train.path": PROJECT / "labels" / "val"})
    return open_split(config.data, "train", seed=0)


@pytest.mark.parametrize("config", [None, "detector.yaml"])
def test_a_detector_of_8919dc9_goes_on_with_its_stored_options(project, config):
    said = train_here("detector", config=config, resume="detector")
    assert "Resuming after step 6" in said
    assert not [word for word in ("Changed", "have changed", "no longer validates") if word in said]
    assert_follows(project / "detector", PROJECT_CURVES["detector"], start=6)


def test_it_goes_on_with_its_stored_records_once_the_labels_are_edited(project):
    for labels in project.glob("labels/train/*.txt"):
        labels.write_text("1,1,30,1,30,12,1,12,edited\n")
    assert "keeps those that it stored" in train_here("detector", config=None, resume="detector")
    assert_follows(project / "detector", PROJECT_CURVES["detector"], start=6)


@linux_only
def test_a_task_of_8919dc9_goes_on_with_its_two_ranks(project, python):
    said = python("-m", "psenet", "train", "--resume", "task", "--nprocs", 2, "--device", "cpu").finish()
    assert "Resuming after step 7" in said
    assert_follows(project / "task", PROJECT_CURVES["task"], start=7)
    # Validation sees the moving average and BatchNorm's statistics, which the losses do not. It also sees the bias
    # before BatchNorm, whose gradient is mere rounding, and which Adam therefore moves at random.
    assert column(project / "task", "error", "eval") == pytest.approx(PROJECT_CURVES["task"]["error"], abs=1e-3)


@pytest.mark.parametrize("name", ["detector", "export_paddle", "export_onnx"])
def test_the_run_and_the_exports_of_8919dc9_give_its_logits(name):
    if name == "export_onnx":
        pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    if name == "export_paddle" and paddle.__version__.startswith("2."):
        pytest.skip("needs Paddle 3")
    model = load_model(PROJECT / name, overrides={"test_cfg.float32": True})
    logits = model.predictor(model.place("cpu")).logits(project_labels()[0].image)
    np.testing.assert_allclose(
        logits.main.maps[:, ::8, ::8], json.loads((PROJECT / "logits.json").read_text()), atol=2e-5
    )


def test_the_pack_of_8919dc9_opens_whole():
    def words(record):
        return [(word.polygon.tolist(), word.ignore, word.text) for word in record.instances]

    pack = Pack(PROJECT / "words.lmdb")
    assert len(pack) == 2
    for packed, original in zip(pack, project_labels(), strict=True):
        assert words(packed) == words(original)
        np.testing.assert_array_equal(packed.image, original.image)
