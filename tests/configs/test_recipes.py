import contextlib
import re
import shutil
import sys
from functools import cache
from pathlib import Path

import numpy as np
import paddle
import pytest

import psenet
from psenet.configs.loader.files import RECIPES, recipe_names
from psenet.detection.task import TextDetection
from psenet.errors import InputError
from psenet.launcher import opening
from psenet.models import ops
from psenet.models.weights.files import read_weights
from psenet.system.files import checksum
from tests.label_files import WORDS, as_mat, cells, corners, label_file, write_image, write_set
from tests.runs import ROOT, rows, train_here

IMAGES = 6
#: Each split as its authors ship it: the root under `data`, an image, its label file, and that file's format.
SPLITS = [
    *(
        (
            "ICDAR2015/Challenge4",
            f"ch4_{split}_images/img_{{}}.jpg",
            f"ch4_{split}_localization_transcription_gt/gt_img_{{}}.txt",
            "icdar2015",
        )
        for split in ("training", "test")
    ),
    ("total_text", "Images/Train/img1{}.jpg", "Groundtruth/Polygon/Train/poly_gt_img1{}.mat", "total_text"),
    ("total_text", "Images/Test/img{}.jpg", "Groundtruth/Polygon/Test/poly_gt_img{}.mat", "total_text"),
    ("ctw1500", "train/text_image/000{}.jpg", "train/text_label_curve/000{}.txt", "ctw1500"),
    ("ctw1500", "test/text_image/100{}.jpg", "test/text_label_circum/100{}.txt", "ctw1500"),
]
SMALL = [
    "model.backbone.pretrained=False",
    "data.batch_size=2",
    "data.num_workers=0",
    "data.train.img_size=32",
    "data.train.short_size=48",
    "train_cfg.amp=False",  # a CPU refuses float16
    "train_cfg.dashboards=[]",
]

SYNTH_RUN = "checkpoints/psenet_r50_synth"
#: The PyTorch version's values, as differences from the original's recipe.
SGD = {
    "train_cfg.optimizer": "SGD",
    "train_cfg.lr": 1e-3,
    "train_cfg.momentum": 0.99,
    "train_cfg.schedule": (200, 400),
    "train_cfg.epoch": 600,
    "data.batch_size": 16,
    "data.train.img_size": 736,
    "data.train.flip": True,
}
LARGE = SGD | {"data.train.short_size": 1024, "data.test.short_size": 1024, "train_cfg.epoch": 580}
CURVED = SGD | {"data.train.min_scale": 0.7, "test_cfg.bbox_type": "poly"}
CTW = CURVED | {
    "data.train.type": "PSENET_CTW",
    "data.test.type": "PSENET_CTW",
    "test_cfg.min_score": 0.85,
    "test_cfg.result_path": "outputs/submit_ctw",
}
TOTAL_TEXT = CURVED | {
    "data.train.type": "PSENET_TT",
    "data.test.type": "PSENET_TT",
    "test_cfg.min_score": 0.87,
    "test_cfg.protocol": "deteval",
    "test_cfg.result_path": "outputs/submit_tt",
}
SYNTH = SGD | {
    "data.train.type": "PSENET_Synth",
    "data.train.min_scale": 0.7,
    "data.train.flip": False,
    "data.test": None,
    "train_cfg.epoch": 1,
    "train_cfg.schedule": "polylr",
    "test_cfg.result_path": None,
}
TWIN = {"train_cfg.pretrain": SYNTH_RUN}
PUBLISHED = {
    "psenet_r50_ic15_736_sgd": SGD,
    "psenet_r50_ic15_736_finetune": SGD | TWIN,
    "psenet_r50_ic15_1024": LARGE,
    "psenet_r50_ic15_1024_finetune": LARGE | TWIN,
    "psenet_r50_ctw": CTW,
    "psenet_r50_ctw_finetune": CTW | TWIN | {"train_cfg.epoch": 520},
    "psenet_r50_tt": TOTAL_TEXT,
    "psenet_r50_tt_finetune": TOTAL_TEXT | TWIN,
    "psenet_r50_synth": SYNTH,
}


def write_data(data):
    for position, (root, image, labels, format) in enumerate(SPLITS, 1):
        (data / root / labels).parent.mkdir(parents=True)
        for number in range(IMAGES - position % 2):  # else a test split would pass for a copy of the training one
            write_image(data / root / image.format(number), seed=position * IMAGES + number)
            (data / root / labels.format(number)).write_bytes(label_file(format)[1])
    names = [f"{number + 1}/ballet_{number}_0.jpg" for number in range(IMAGES)]
    for number, name in enumerate(names):
        write_image(data / "SynthText" / name, seed=number)
    boxes = np.array([corners(word) for word in WORDS], float).T
    variables = {"imnames": names, "wordBB": [boxes] * IMAGES, "txt": ["two\nwords"] * IMAGES}
    (data / "SynthText/gt.mat").write_bytes(as_mat(**{key: cells([row], IMAGES) for key, row in variables.items()}))
    write_set(data / "own", IMAGES)


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    write_data(folder / "data")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(opening, "model_shapes", cache(opening.model_shapes))  # slow, and most recipes share one model
        yield folder
    shutil.rmtree(folder)  # a ResNet-50's run takes a few hundred megabytes


def run_of(name):
    """The recipe's default run folder after one step, which is taken once. A run that it starts from comes first."""
    folder, config = Path("checkpoints", name), psenet.load_config(name)
    if not (folder / "checkpoint.json").exists():
        if config.train_cfg.pretrain not in (None, "auto"):
            run_of(Path(config.train_cfg.pretrain).name)
        # With a seed for each, two runs' weights are alike only if one has loaded the other's.
        overrides = [*SMALL, f"train_cfg.seed={recipe_names().index(name)}"]
        if config.data.train.type == "TextDataset":
            overrides.append("data.train.path=data/own")
        train_here(folder, *overrides, config=name, stop_after=1)
    return folder


@pytest.mark.parametrize("name", recipe_names())
def test_a_recipe_takes_a_step_on_its_data_at_the_default_place(name, workplace, monkeypatch):
    monkeypatch.chdir(workplace)
    folder = run_of(name)
    (row,) = rows(folder)
    assert row["step"] == 1
    assert row["lr"] > 0
    assert row["grad_norm"] > 0
    pretrain = psenet.load_config(name).train_cfg.pretrain
    if pretrain not in (None, "auto"):
        ours, theirs = (read_weights(Path(run, "checkpoint.pdparams")) for run in (folder, pretrain))
        for part in ("backbone.", "fpn.", "det_head."):
            key = max((key for key in ours if key.startswith(part)), key=lambda key: ours[key].size)
            assert np.corrcoef(ours[key].ravel(), theirs[key].ravel())[0, 1] > 0.5, key


def by_network_and_loss():
    """One recipe for each of them. A recipe with a new one gets a case of its own."""
    cases = {}
    for name in recipe_names():
        config = psenet.load_config(name)
        cases.setdefault(repr((config.model, config.train_cfg.freeze_stages, config.train_cfg.freeze_bn)), name)
    return list(cases.values())


@contextlib.contextmanager
def noting_calls(called):
    """Adds to a set the functions of `models.ops` that are handed an array, which tells which forms the layers took."""
    folder = str(Path(ops.__file__).parent)

    def note(frame, event, _):
        if event != "call":
            return
        code = frame.f_code
        is_array = (isinstance(value, paddle.Tensor | np.ndarray) for value in frame.f_locals.values())
        if code.co_filename.startswith(folder) and any(is_array):
            called.add((code.co_filename, code.co_firstlineno))

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        yield called
    finally:
        sys.setprofile(before)


@pytest.mark.parametrize("name", by_network_and_loss())
def test_a_recipes_network_gives_the_same_bits_again_and_across_a_resume(name, workplace, tmp_path, monkeypatch):
    monkeypatch.chdir(workplace)
    recipe, in_training, models = psenet.load_config(name), set(), []
    side = 128 if recipe.model.backbone.type == "tiny" else 64
    overrides = [*SMALL, f"data.train.img_size={side}", f"data.train.short_size={side}", "train_cfg.pretrain=None"]
    if recipe.model.backbone.type == "tiny":  # only its coarse levels are wide enough for the fast forms
        overrides.append(f"data.batch_size={recipe.data.batch_size}")
    if recipe.data.train.type == "TextDataset":
        overrides.append("data.train.path=data/own")

    def watched_loss(task, model, batch, loss=TextDetection.loss):
        models[:] = [model]
        with noting_calls(in_training):
            return loss(task, model, batch)

    monkeypatch.setattr(TextDetection, "loss", watched_loss)
    train_here(tmp_path / "whole", *overrides, config=name, stop_after=2)
    for step in (1, 2):
        train_here(tmp_path / "broken", *overrides, config=name, stop_after=step, resume=True)
    for file in ("checkpoint.pdparams", "checkpoint.pdopt"):
        assert checksum(tmp_path / "whole" / file) == checksum(tmp_path / "broken" / file)
    shutil.rmtree(tmp_path)

    # Small crops prove nothing unless they take the forms that the recipe's own take, and those are not the plain ones.
    # A ResNet-50's whole crop would take as long again as the rest of this test.
    crop = min(384, recipe.data.train.final_img_size or recipe.data.train.img_size)
    batch = min(recipe.data.batch_size, 384**2 // crop**2)
    with paddle.no_grad(), noting_calls(set()) as at_full_size:
        models[0](paddle.zeros([batch, 3, crop, crop]))
    assert {file for file, _ in at_full_size} - {ops.layers.__file__}
    assert sorted(at_full_size - in_training) == []


def test_a_twin_names_the_run_that_it_lacks(workplace, tmp_path, monkeypatch):
    shutil.copytree(workplace / "data", tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=r"train_cfg.pretrain is \S+checkpoints.*psenet train psenet_r50_synth"):
        train_here(tmp_path / "run", *SMALL, config="psenet_r50_tt_finetune", stop_after=1)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_recipe_has_the_published_values(name):
    assert psenet.load_config(name) == psenet.load_config("psenet_r50_ic15_736", PUBLISHED[name])


def test_a_recipe_finds_its_bases_among_namesakes_and_as_a_copy(tmp_path, monkeypatch):
    name = "psenet_r50_tt_finetune"
    expected = psenet.load_config(name)
    copy = tmp_path / "elsewhere" / "mine.py"
    copy.parent.mkdir()
    shutil.copy(RECIPES / f"{name}.py", copy)
    for other in set(recipe_names()) - {name}:
        for file in (other, f"{other}.py"):
            (tmp_path / file).write_text("raise SystemError('the working folder was read')")
    monkeypatch.chdir(tmp_path)
    assert psenet.load_config(name) == psenet.load_config(copy) == expected


def test_the_docs_name_every_recipe():
    quoted = re.findall(r"`(\w+)`", (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8"))
    assert set(recipe_names()) <= set(quoted)
