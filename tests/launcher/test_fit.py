"""The `auto` keys, as the finetune recipe has them."""

import json
import shutil
from pathlib import Path

import pytest

import psenet
from psenet.errors import DataError
from psenet.launcher.checkpoints.folder import RunFolder
from psenet.launcher.commands import main
from psenet.launcher.inference.loading import load_model
from psenet.launcher.processes.placement import Placement
from psenet.launcher.training.fit import fit_config, fit_request
from psenet.launcher.training.job import Request
from tests.label_files import write_image
from tests.runs import ROOT, manifest, train_here

TWO_CORES = Placement("cpu", 2, 2, 1)


def labelled(folder, height=20, length=60, size=(400, 600), images=8, words=3, text="word"):
    for number in range(images):
        write_image(folder / f"{number}.jpg", number, size)
        line = f"0,0,{length},0,{length},{height},0,{height},{text}\n"
        (folder / f"gt_{number}.txt").write_text(line * words)
    return folder


def fitted(folder, *overrides, placement=TWO_CORES):
    return fit_config(psenet.load_config("finetune", [f"data.train.path={folder}", *overrides]), placement)


@pytest.mark.parametrize(
    ("height", "size"), [(15, (400, 600)), (60, (600, 400)), (20, (1500, 2000)), (100, (900, 900))]
)
def test_words_of_any_size_are_scaled_to_about_the_same_height(tmp_path, height, size):
    config = fitted(labelled(tmp_path, height, 2 * height, size))
    assert 22 <= height * config.data.train.short_size / min(size) <= 28
    assert config.data.val.short_size == config.data.train.short_size >= config.data.train.img_size
    assert not config.auto


def test_tiny_words_are_enlarged_at_most_twice(tmp_path):
    assert fitted(labelled(tmp_path, height=4)).data.train.short_size == 800


def test_longer_words_and_a_gpu_get_larger_crops(tmp_path):
    words, lines = labelled(tmp_path / "words", height=15), labelled(tmp_path / "lines", height=15, length=300)
    on_gpu = fitted(words, placement=Placement("gpu", 1, 1, 1))
    assert fitted(words).data.train.img_size < fitted(lines).data.train.img_size < on_gpu.data.train.img_size
    assert (fitted(words).model.backbone.last_stage, on_gpu.model.backbone.last_stage) == ("thin", "full")


def test_the_length_grows_with_the_words_until_the_machine_limits_it(tmp_path):
    few, many = (labelled(tmp_path / str(words), words=words) for words in (3, 900))
    more_cores = Placement("cpu", 8, 8, 1)
    assert fitted(few).train_cfg.epoch == fitted(few, placement=more_cores).train_cfg.epoch
    assert fitted(few).train_cfg.epoch < fitted(many).train_cfg.epoch
    assert fitted(many).train_cfg.epoch < fitted(many, placement=more_cores).train_cfg.epoch


def test_a_given_value_stays_and_the_others_follow_it(tmp_path):
    free = fitted(labelled(tmp_path))
    config = fitted(tmp_path, "data.train.short_size=1280", "train_cfg.epoch=300")
    assert (config.data.train.short_size, config.data.val.short_size, config.train_cfg.epoch) == (1280, 1280, 300)
    assert config.data.train.img_size > free.data.train.img_size
    assert config.train_cfg.eval_every == 100


def test_only_a_trained_stem_is_frozen(tmp_path):
    assert fitted(labelled(tmp_path / "data")).train_cfg.freeze_stages == 2
    assert fitted(tmp_path / "data", "model.backbone.pretrained=False").train_cfg.freeze_stages == 0
    assert "would stay random" in train_here(tmp_path / "run", "train_cfg.freeze_stages=1", stop_after=1)


def test_ignored_words_and_unreadable_images_are_not_measured(tmp_path):
    expected = fitted(labelled(tmp_path)).data.train.short_size
    (tmp_path / "0.jpg").write_bytes(b"not an image")
    for labels in tmp_path.glob("gt_*"):
        labels.write_text(labels.read_text() + "0,0,300,0,300,200,0,200,###\n" * 9)
    assert fitted(tmp_path).data.train.short_size == expected


def test_data_with_no_words_keeps_the_stand_ins(tmp_path):
    assert fitted(labelled(tmp_path, text="###")).data.train.short_size == 736


def test_broken_labels_get_their_usual_error(tmp_path):
    (labelled(tmp_path) / "gt_3.txt").write_text("1,2,3\n")
    with pytest.raises(DataError, match=r"gt_3\.txt:1"):
        fitted(tmp_path)


def test_check_looks_at_the_data_as_training_will(tmp_path, capsys):
    assert main(["check", "finetune", "--data", str(labelled(tmp_path, height=60, length=120)), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["scaled_text_height"][1] == 24


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    options = [f"data.train.path={labelled(folder / 'data', 60, 120)}", "model.backbone.pretrained=False"]
    options += ["data.batch_size=2", "data.num_workers=0", "train_cfg.dashboards=[]"]
    assert "data.train.short_size=160" in train_here(folder / "run", *options, config="finetune", stop_after=1)
    return folder / "run", options


def test_a_resumed_run_keeps_its_values_on_another_machine(run):
    folder, options = run
    config = psenet.load_config("finetune", options)
    for resume, same in ((True, True), (folder, True), (False, False)):
        request = Request(config=config, folder=RunFolder(folder), resume=resume)
        found = fit_request(request, Placement("gpu", 8, 8, 1), print).config
        assert (found == psenet.load_config(manifest(folder)["config"])) == same


def test_a_run_from_before_these_keys_keeps_its_values():
    request = Request(
        config=psenet.load_config("finetune"), folder=RunFolder(ROOT / "tests/fixtures/run_v1"), resume=True
    )
    config, saved = fit_request(request, TWO_CORES, print).config, manifest(request.folder.path)["config"]
    assert config.model.backbone.last_stage == "full"
    assert config.train_cfg.epoch == saved["train_cfg"]["epoch"]
    assert config.data.train.img_size == saved["data"]["train"]["img_size"]


def test_the_last_stage_follows_the_weights(run, tmp_path):
    folder, options = run
    config = psenet.load_config("finetune", [*options, f"train_cfg.pretrain={folder}"])
    assert fit_config(config, Placement("gpu", 1, 1, 1)).model.backbone.last_stage == "thin"

    said, copy = [], Path(shutil.copy(folder / "checkpoint.pdparams", tmp_path / "mine.pdparams"))
    assert load_model(copy, config="finetune", notify=said.append).config.model.backbone.last_stage == "thin"
    assert "so 736 is used" in said[0]
    assert load_model(folder, config="finetune", notify=said.append).short_size == 160
