"""The `auto` keys, as the finetune recipe has them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import psenet
from psenet.commands import main
from psenet.configs.loader import DataOptions
from psenet.configs.loader.auto import auto_keys, scale_of, value_at
from psenet.datasets.generated import GeneratedPages
from psenet.datasets.loading.order import Draw
from psenet.detection.auto import fit_config
from psenet.detection.inference.loading import load_model
from psenet.detection.inference.saved_detector import open_detector
from psenet.detection.samples import TrainingSamples
from psenet.detection.task import TextDetection
from psenet.errors import ConfigError, DataError
from psenet.launcher.engine.task import model_shapes
from psenet.launcher.runs.checkpoint import save_arrays
from psenet.launcher.runtime.placement import Placement
from psenet.models.weights.fitting import fit_weights
from psenet.system.logs import messages_to
from psenet.system.machine import usable_cores
from tests.label_files import write_image
from tests.runs import ROOT, manifest, train_here

FIRST_RELEASE = ROOT / "tests/fixtures/run_v1"
TWO_CORES = Placement("cpu", 2, 2, 1)


def labelled(folder, height=20, length=60, size=(400, 600), images=8, words=3, text="word"):
    for number in range(images):
        write_image(folder / f"{number}.jpg", number, size)
        line = f"0,0,{length},0,{length},{height},0,{height},{text}\n"
        (folder / f"gt_{number}.txt").write_text(line * words)
    return folder


def settled(config, placement=TWO_CORES):
    return fit_config(config, placement)


def fitted(folder, *overrides, placement=TWO_CORES):
    return settled(psenet.load_config("finetune", [f"data.train.path={folder}", *overrides]), placement)


@pytest.fixture(autouse=True)
def _eight_images_are_many(request, monkeypatch):
    if "few" not in request.node.name.split("_"):
        monkeypatch.setattr("psenet.detection.auto._FEW_IMAGES", 8)
        monkeypatch.setattr("psenet.detection.auto._FEWEST_TO_SPARE", 8)


@pytest.mark.parametrize(("images", "holdout"), [(4, 0), (10, 0.15)])
def test_a_few_pages_keep_the_starts_network_and_scale_and_are_all_trained_on_if_under_ten(tmp_path, images, holdout):
    config = fitted(labelled(tmp_path, images=images, words=60))
    assert (config.model.backbone.type, config.model.detection_head.layout) == ("resnet18", True)
    assert (config.data.train.holdout, bool(config.data.val)) == (holdout, bool(holdout))
    assert scale_of(config, "test") == "auto"
    assert config.data.train.generated_pages > 0
    assert config.train_cfg.ema_warmup is False
    assert config.train_cfg.lr < fitted(tmp_path, "train_cfg.pretrain=None").train_cfg.lr
    assert not auto_keys(config)


def test_a_few_pages_get_a_whole_run_if_the_head_starts_fresh(tmp_path):
    config = fitted(labelled(tmp_path, words=60), "model.detection_head.stride=4")
    assert config.train_cfg.lr == fitted(tmp_path, "train_cfg.pretrain=None").train_cfg.lr
    assert config.data.val


def test_generated_pages_do_not_stand_in_for_images_that_are_all_bad(tmp_path):
    config = fitted(labelled(tmp_path), "data.train.on_error=skip", "data.train.generated_pages=0.5")
    samples = TrainingSamples(config)
    for image in tmp_path.glob("*.jpg"):
        image.write_bytes(b"no image")
    with pytest.raises(DataError, match=r"data\.train"):
        samples[Draw(record=0, epoch=0, slot=0)]


def test_a_few_pages_of_lines_give_a_model_of_lines_that_resumes(tmp_path):
    data = labelled(tmp_path / "data", length=200, images=2, words=1)
    options = [f"data.train.path={data}", "data.batch_size=2", "data.num_workers=0", "train_cfg.dashboards=[]"]
    assert "The labels outline lines" in train_here(tmp_path / "run", *options, config="finetune", stop_after=1)
    assert "Changed" not in train_here(tmp_path / "run", *options, config="finetune", resume=True, stop_after=2)
    model = load_model(tmp_path / "run")
    assert (model.config.model.unit, model.short_size) == ("lines", "auto")
    (page,) = psenet.Detector(tmp_path / "run").pages(GeneratedPages("val")[0].image)
    assert len(page.lines) == len(page.words) > 0
    with pytest.raises(ConfigError, match="only the maps of lines"):
        load_model(tmp_path / "run", overrides=["model.unit=words"])


@pytest.mark.parametrize(
    ("height", "size", "stride", "scaled"),
    [
        *[(15, (400, 600), 4, 24), (15, (400, 600), 2, 18), (10, (400, 600), 2, 18)],
        *[(60, (600, 400), 2, 24), (20, (1500, 2000), 2, 20), (100, (900, 900), 2, 24)],
    ],
)
def test_large_words_shrink_and_small_ones_grow_as_far_as_the_stride_needs(tmp_path, height, size, stride, scaled):
    config = fitted(labelled(tmp_path, height, 2 * height, size), f"model.detection_head.stride={stride}")
    assert height * config.data.train.short_size / min(size) == pytest.approx(scaled, rel=0.07)
    assert config.data.val.short_size == config.data.train.short_size >= config.data.train.img_size
    assert not auto_keys(config)


def test_tiny_words_are_enlarged_at_most_twice(tmp_path):
    assert fitted(labelled(tmp_path, height=4)).data.train.short_size == 800


def test_longer_words_and_a_gpu_get_larger_crops(tmp_path):
    words, lines = labelled(tmp_path / "words", height=15), labelled(tmp_path / "lines", height=15, length=300)
    on_gpu = fitted(words, placement=Placement("gpu", 1, 1, 1))
    assert fitted(words).data.train.img_size < fitted(lines).data.train.img_size < on_gpu.data.train.img_size
    assert (fitted(words).model.backbone.last_stage, on_gpu.model.backbone.last_stage) == ("thin", "full")


def test_the_length_grows_with_the_words_until_the_machine_limits_it(tmp_path):
    few, many = (labelled(tmp_path / str(words), words=words) for words in (3, 900))
    more_cores = Placement("cpu", 8, 2, 1)
    assert fitted(few).train_cfg.epoch == fitted(few, placement=more_cores).train_cfg.epoch
    assert fitted(few).train_cfg.epoch < fitted(many).train_cfg.epoch
    assert fitted(many).train_cfg.epoch < fitted(many, placement=more_cores).train_cfg.epoch


def test_ranks_beyond_the_cores_do_not_lengthen_a_run(tmp_path):
    labelled(tmp_path, words=900)
    full, crowded = (Placement("cpu", ranks, ranks, 1) for ranks in (usable_cores(), 4 * usable_cores()))
    assert fitted(tmp_path, placement=crowded) == fitted(tmp_path, placement=full)


def test_larger_crops_at_the_end_are_paid_for_with_fewer_steps(tmp_path):
    labelled(tmp_path, words=900)
    options, one_core = ("data.train.img_size=192", "data.train.short_size=736"), Placement("cpu", 1, 1, 1)
    plain, grown = (
        fitted(tmp_path, *options, f"data.train.final_img_size={side}", placement=one_core) for side in (None, 384)
    )
    assert plain.train_cfg.epoch / grown.train_cfg.epoch == pytest.approx(0.9 + 0.1 * 2**2, abs=0.05)


def test_whole_epochs_never_make_a_run_shorter_than_the_least(tmp_path):
    assert fitted(labelled(tmp_path), f"data.train.min_epoch_size={16 * 210}").train_cfg.epoch == 2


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


def test_data_with_no_words_gets_the_usual_size(tmp_path):
    assert fitted(labelled(tmp_path, text="###")).data.train.short_size == 736


def test_broken_labels_get_their_usual_error(tmp_path):
    (labelled(tmp_path) / "gt_3.txt").write_text("1,2,3\n")
    with pytest.raises(DataError, match=r"gt_3\.txt:1"):
        fitted(tmp_path)


def test_check_looks_at_the_data_as_training_will(tmp_path, capsys):
    assert main(["check", "finetune", "--data", str(labelled(tmp_path, height=60, length=120)), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["scaled_text_height"][1] == 24
    (tmp_path / "gt_3.txt").write_text("1,2,3\n")
    assert main(["check", "finetune", "--data", str(tmp_path), "--json"]) == 2
    assert json.loads(capsys.readouterr().out)["scaled_text_height"][1] == 24


def test_pack_takes_its_labels_as_the_recipe_asks_for_them(tmp_path, capsys):
    assert main(["pack", "finetune", str(tmp_path / "words.lmdb"), "--data", str(labelled(tmp_path / "data"))]) == 0
    assert main(["check", str(tmp_path / "words.lmdb"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["instances"] == 24


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    options = [f"data.train.path={labelled(folder / 'data', 60, 120)}", "model.backbone.pretrained=False"]
    options += ["data.batch_size=2", "data.num_workers=0", "train_cfg.dashboards=[]"]
    assert "data.train.short_size=160" in train_here(folder / "run", *options, config="finetune", stop_after=1)
    return folder / "run", options


def test_a_resumed_run_and_its_branch_keep_their_values_when_the_words_change(run, tmp_path):
    folder, options = run
    larger = f"data.train.path={labelled(tmp_path / 'data', 20, 40)}"
    said = train_here(tmp_path / "branch", *options, larger, config="finetune", resume=folder, stop_after=2)
    assert "Fitted to" not in said
    assert manifest(tmp_path / "branch")["config"]["data"]["train"]["short_size"] == 160


def test_a_rank_that_its_launcher_restarts_goes_on_with_its_values(tmp_path, dist_train):
    def start(step):  # as Paddle's launcher would, whose part this process plays
        options = ("--overwrite", "--stop-after", step, "-o", "train_cfg.epoch=auto")
        return dist_train(*options, env={"PADDLE_TRAINER_ID": "0"}).finish()

    assert "Fitted to" in start("1")
    again = start("2")
    assert "Resuming after step 1" in again
    assert "Fitted to" not in again


def test_a_run_of_the_first_releases_recipe_goes_on_unchanged(tmp_path):
    old = {
        "model": {
            "backbone": {"type": "resnet18", "stem": "classic"},
            "detection_head": {"in_channels": 192, "hidden_dim": 48},
        },
        "data": {
            "batch_size": 8,
            "train": {
                "type": "TextDataset",
                "img_size": 256,
                "word_crops": 0.85,
                "holdout": 0.15,
                "min_epoch_size": 400,
            },
        },
        "train_cfg": {"epoch": 20, "warmup_steps": 30, "eval_every": 4, "tune_thresholds": True},
    }
    options = [f"data.train.path={labelled(tmp_path / 'data')}", "model.backbone.pretrained=False"]
    options += ["data.train.img_size=32", "data.num_workers=0", "train_cfg.dashboards=[]"]
    train_here(tmp_path / "run", *options, config=old, stop_after=1)
    (tmp_path / "run" / "inputs.json").unlink()  # which that release did not write
    said = train_here(tmp_path / "run", config="finetune", resume=True, stop_after=2)
    assert "Changed" not in said
    assert psenet.load_config(manifest(tmp_path / "run")["config"]) == psenet.load_config(
        old, [*options, "model.unit=words"]
    )
    said = train_here(tmp_path / "run", "train_cfg.lr=3e-3", config="finetune", resume=True, stop_after=3)
    assert "Changed since the checkpoint: train_cfg.lr from 0.001 to 0.003." in said  # the recipe's own value


def test_the_backbone_follows_the_pretrained_weights(run):
    folder, options = run
    options = [*options, f"train_cfg.pretrain={folder}"]
    config = settled(psenet.load_config("finetune", options), Placement("gpu", 1, 1, 1))
    assert (config.model.backbone.last_stage, config.train_cfg.freeze_stages) == ("thin", 2)
    other = psenet.load_config("finetune", [*options, "model.backbone.type=resnet34"])
    assert settled(other).train_cfg.freeze_stages == 0


@pytest.mark.parametrize(
    ("words", "overrides", "device", "backbone", "pretrain"),
    [
        (3, [], "cpu", "resnet18", "builtin"),
        (60, [], "cpu", "resnet10", "builtin"),
        (60, [], "gpu", "resnet18", None),
        (60, ["train_cfg.pretrain=None"], "cpu", "resnet10", None),
        (60, ["train_cfg.pretrain=builtin"], "cpu", "resnet18", "builtin"),
        (60, ["model.backbone.type=resnet18"], "cpu", "resnet18", "builtin"),
        (3, ["model.backbone.pretrained=False"], "cpu", "resnet18", None),
        (3, ["model.backbone.type=resnet34"], "cpu", "resnet34", None),
    ],
)
def test_a_cpu_starts_from_builtin_unless_the_user_asks_for_something_else(
    tmp_path, words, overrides, device, backbone, pretrain
):
    config = fitted(labelled(tmp_path, words=words), *overrides, placement=Placement(device, 1, 1, 1))
    assert (config.model.backbone.type, config.train_cfg.pretrain) == (backbone, pretrain)
    if pretrain:  # so nothing is downloaded
        assert not fit_weights(model_shapes(TextDetection(config)), open_detector(Path(pretrain)).weights, "").missing


def test_a_backbone_of_the_users_is_not_frozen(tmp_path):
    options = ["model.backbone.type=mine:Net", f"model.backbone.pretrained={FIRST_RELEASE / 'best.pdparams'}"]
    assert fitted(labelled(tmp_path), *options).train_cfg.freeze_stages == 0


def test_a_model_with_another_backbone_leaves_the_imagenet_weights_whole(tmp_path):
    def saved(backbone, value):
        model = psenet.load_config("ic15_cpu", [f"model.backbone.type={backbone}"])
        weights = {key: np.full(shape, value, np.float32) for key, shape in model_shapes(TextDetection(model)).items()}
        save_arrays(tmp_path / f"{backbone}.pdparams", weights)
        return tmp_path / f"{backbone}.pdparams"

    options = {"model.backbone.pretrained": saved("resnet18", 1), "train_cfg.pretrain": saved("resnet50", 2)}
    config, said = psenet.load_config("ic15_cpu", options), []
    task = TextDetection(config)
    with messages_to(said.append):
        weights = task.initial_weights(model_shapes(task), open_detector(options["train_cfg.pretrain"]))
    found = {(key.split(".")[0], array.flat[0]) for key, array in weights.items()}
    assert found == {("backbone", 1), ("fpn", 2), ("det_head", 2)}
    assert "another backbone" in said[1]


def test_new_test_data_takes_the_size_that_the_run_was_validated_at():
    saved = psenet.load_config("finetune", ["data.train.short_size=480", "data.val.short_size=1024"])
    assert value_at(saved, "data.test.short_size") == 1024


def test_the_recipe_serves_as_the_config_of_its_weights(run, tmp_path):
    folder, _ = run
    said, copy = [], Path(shutil.copy(folder / "checkpoint.pdparams", tmp_path / "mine.pdparams"))

    def load(model, *overrides):
        data = DataOptions(test=tmp_path)
        with messages_to(said.append):
            return load_model(model, config="finetune", overrides=iter(overrides), data=data)

    assert load(folder, "data.test.on_error=skip").short_size == 160
    assert load(copy, "data.train.short_size=320").short_size == 320
    assert not said
    assert (load(copy).config.model.backbone.last_stage, load(copy).short_size) == ("thin", "auto")


def test_an_export_keeps_its_size_under_the_recipe():
    export = ROOT / "tests/fixtures/export_v1_onnx"
    own, under_recipe = (load_model(export, config=config) for config in (None, "finetune"))
    assert under_recipe.short_size == own.short_size != 736


def test_a_config_may_add_a_test_set_and_a_program_may_replace_a_value(tmp_path):
    (tmp_path / "mine.py").write_text('_base_ = "finetune"\ndata = dict(test=dict(type="TextDataset", path="b"))')
    config = psenet.load_config(tmp_path / "mine.py")
    assert {"data.test.short_size", "train_cfg.epoch"} <= set(auto_keys(config))
    edited = psenet.load_config(replace(config, train_cfg=replace(config.train_cfg, epoch=20)))
    assert edited.train_cfg.epoch == 20
    assert set(auto_keys(config)) - set(auto_keys(edited)) == {"train_cfg.epoch"}
