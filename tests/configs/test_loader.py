import dataclasses
import json
import re
from pathlib import Path

import pytest
from mmengine.config import Config as MMConfig

import psenet
from psenet.configs.loader import DataOptions, load_detector_config, to_plain
from psenet.configs.loader.files import RECIPES, recipe_names
from psenet.configs.loader.typed import all_keys
from psenet.errors import ConfigError
from tests.runs import ROOT, TINY


def write(folder, name, text, encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


@pytest.mark.parametrize("name", recipe_names())
def test_recipes_survive_a_round_trip_through_json(name):
    config = psenet.load_config(name)
    assert psenet.load_config(json.loads(json.dumps(to_plain(config)))) == config


@pytest.mark.shared
def test_the_originals_config_is_the_bundled_recipe(shared, tmp_path):
    values = json.loads((shared / "reference" / "config.json").read_text())
    text = "\n".join(f"{name} = {section!r}" for name, section in values.items())
    assert psenet.load_config(write(tmp_path, "theirs.py", text)) == psenet.load_config("psenet_r50_ic15_736")


def test_a_path_a_dict_and_both_kinds_of_config_object_agree():
    config = psenet.load_config(RECIPES / "quickstart.py")
    theirs = MMConfig.fromfile(RECIPES / "quickstart.py")
    assert config == psenet.load_config(theirs) == psenet.load_config(theirs.to_dict()) == psenet.load_config(config)


def test_values_are_frozen_and_the_callers_dict_is_untouched():
    values = to_plain(psenet.load_config(TINY))
    config = psenet.load_config(values, {"train_cfg.epoch": 9})
    assert (config.train_cfg.epoch, values["train_cfg"]["epoch"]) == (9, 3)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.train_cfg.epoch = 1


def test_bases_chain_through_python_yaml_and_recipes(tmp_path):
    write(tmp_path, "middle.yaml", "_base_: quickstart\ntrain_cfg:\n  lr: 1e-5\n  schedule: [2, 4]\n")
    top = "import os\n_base_ = ['middle.yaml']\nsize = 96\ndata = dict(train=dict(img_size=size))\n"
    top += "test_cfg = dict(result_path=os.path.join('{{ fileDirname }}', 'r.zip'))\ntrain_cfg = dict(epoch=5)\n"
    config = psenet.load_config(write(tmp_path, "top.py", top))
    assert (config.train_cfg.lr, config.train_cfg.schedule, config.train_cfg.epoch) == (1e-5, (2, 4), 5)
    assert (config.data.train.img_size, config.model.backbone.type) == (96, "tiny")
    assert Path(config.test_cfg.result_path) == tmp_path.resolve() / "r.zip"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.yaml", "_base_: quickstart\ndata:\n\ttrain:\n\t\tlimit: 9\ntest_cfg:\n\tresult_path: 'a\tb'"),
        ("c.yaml", "_base_:\tquickstart\t\n\t\ndata: {train: {limit:\t9}}\t# few\ntest_cfg:\n  result_path: 'a\tb'"),
        (
            "c.json",
            '{\n\t"_base_": "quickstart",\n "data": {"train": {"limit": 9}}, "test_cfg": {"result_path": "a\\tb"}}',
        ),
    ],
)
def test_tabs_may_indent_and_align(tmp_path, name, text):
    config = psenet.load_config(write(tmp_path, name, text))
    assert (config.data.train.limit, config.test_cfg.result_path) == (9, "a\tb")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.py", "_base_ = 'quickstart'\r\ntest_cfg = dict(result_path='结果.zip')\r\n"),
        ("c.YML", "_base_: quickstart\r\ntest_cfg: {result_path: 结果.zip}\r\n"),
    ],
)
def test_files_read_alike_however_they_were_saved(tmp_path, name, text, encoding):
    assert psenet.load_config(write(tmp_path, name, text, encoding)).test_cfg.result_path == "结果.zip"


@pytest.mark.parametrize(
    ("override", "key", "value"),
    [
        ("train_cfg.lr=1e-4", "train_cfg.lr", 1e-4),
        ("train_cfg.schedule=200,400", "train_cfg.schedule", [200, 400]),
        ("train_cfg.schedule=[2]", "train_cfg.schedule", [2]),
        ("train_cfg.freeze_bn=true", "train_cfg.freeze_bn", True),
        ("train_cfg.pretrain=C:\\my runs\\a=b.pdparams", "train_cfg.pretrain", "C:\\my runs\\a=b.pdparams"),
        ("data.test=None", "data.test", None),
        ("data.num_workers=auto", "data.num_workers", "auto"),
    ],
)
def test_overrides_are_typed(override, key, value):
    found = to_plain(psenet.load_config("quickstart", [override]))
    for name in key.split("."):
        found = found[name]
    assert found == value


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train_cfg.epochs=3", "unknown key train_cfg.epochs. Did you mean train_cfg.epoch?"),
        ("batch_size=3", "Did you mean data.batch_size?"),
        (
            "train_cfg.epoch=many",
            "train_cfg.epoch is 'many'. Set it to a whole number of 1 or more, or 'auto', or None.",
        ),
        ("train_cfg.epoch=True", "train_cfg.epoch is True"),
        ("train_cfg.lr=nan", "train_cfg.lr is 'nan'"),
        ("train_cfg.schedule=cos", "'cos'. Set it to 'polylr' or 'cosine' or 'constant', or a list"),
        ("train_cfg.optimizer=Lion", "'Lion'. Set it to 'Adam' or 'AdamW' or 'SGD' or 'Muon'"),
        ("train_cfg.momentum=0.9", "which Adam does not use"),
        ("train_cfg.lr.base=1", "train_cfg.lr is 0.004, which has no key 'base'"),
        ("train_cfg.lr", "expected KEY=VALUE"),
        ("data.train.type=PSENET_IC16", "Did you mean PSENET_IC15?"),
        ("data.train.root=x", "which GeneratedText does not use"),
        ("data.train.kernel_num=2", "num_classes is 3"),
        ("model.neck.in_channels=[1,2,3,4]", "but tiny gives [16, 24, 32, 48]"),
        ("model.detection_head.in_channels=66", "multiple of 4"),
    ],
)
def test_a_bad_override_is_named_with_its_remedy(override, message):
    with pytest.raises(ConfigError, match=f"^-o {re.escape(override)}: .*{re.escape(message)}"):
        psenet.load_config("quickstart", [override])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.py", "_base_ = 'quickstart'\ntrain_cfg = dict(\n  lr=1,\n  epok=2)", "c.py:4: unknown key train_cfg.epok"),
        ("c.py", "_base_ = 'quickstart'\ntrain_cgf = {}", "c.py:2: unknown key train_cgf. Did you mean train_cfg?"),
        ("c.py", "\nmodel = dict(", "c.py:2: this is not valid Python"),
        ("c.py", "_base_ = [\n 'quickstart']\nmodel = nothing", "c.py:3: NameError"),
        ("c.py", "_base_ = 'gone.py'", "c.py:1: gone.py: no such config"),
        ("c.py", "_base_ = 'c.py'", "its own `_base_`"),
        ("c.py", "_base_ = 'quickstart'\n_base_.train_cfg.epoch = 5", "c.py:2: `_base_` only names the bases"),
        ("c.yaml", "data: &a {train: *a}", "c.yaml: an alias holds itself"),
        ("c.py", "", "model is missing"),
        ("c.yaml", "_base_: quickstart\ndata:\n  batch_size: big", "c.yaml:3: data.batch_size is 'big'"),
        ("c.yaml", "a: 1\n b: 2", "c.yaml:2: this is not valid YAML"),
        ("c.yaml", "data:\n  train:\n\tlimit: 2", "c.yaml:3: this line is indented with a tab"),
        ("c.yaml", "", "c.yaml:1: found None"),
        ("c.txt", "", "must end in .py or .yaml"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, name, text, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        psenet.load_config(write(tmp_path, name, text))


def test_data_replaces_only_the_source_and_drops_the_other_splits():
    options = DataOptions(train="mine", format="icdar2015")
    data = load_detector_config("psenet_r50_ic15_736", ["data.train.limit=20", "data.test.limit=2"], options).data
    assert (data.train.type, data.train.path, data.train.format) == ("TextDataset", "mine", "icdar2015")
    assert (data.train.img_size, data.train.limit, data.train.split) == (736, 20, None)
    assert data.val is data.test is None


def test_val_takes_the_test_size_and_keeps_the_test_split():
    data = load_detector_config("psenet_r50_ic15_736", ["data.test.short_size=640"], DataOptions(val="held")).data
    assert (data.val.path, data.val.short_size, data.test.type) == ("held", 640, "PSENET_IC15")


def test_a_users_class_gets_the_keys_that_are_not_ours():
    section = {"type": "mine:Words", "path": "a", "split": 3, "colour": "red", "limit": 9, "img_size": 64}
    config = psenet.load_config(TINY, {"data.train": section})
    assert dict(config.data.train.arguments) == {"path": "a", "split": 3, "colour": "red"}
    assert psenet.load_config(config) == config


def test_the_config_reference_lists_every_key():
    listed = set(re.findall(r"`([\w.]+)`", (ROOT / "docs" / "config.md").read_text(encoding="utf-8")))
    names = {re.sub(r"^(data\.(train|val|test)|model|data|train_cfg|test_cfg)\.", "", key) for key in all_keys()}
    assert not names - listed


@pytest.mark.parametrize(("name", "encoding"), [("Küche", "cp1252"), ("Öl", "utf-8"), ("Öl", "utf-32")])
def test_a_path_in_a_config_keeps_its_letters(tmp_path, name, encoding):
    text = f"_base_ = 'finetune'\ndata = dict(train=dict(path='{name}'))\n"
    (tmp_path / "config.py").write_bytes(text.encode(encoding))
    assert psenet.load_config(tmp_path / "config.py").data.train.path == name


def test_a_training_script_is_refused_before_it_runs(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"import psenet\nopen({str(tmp_path / 'ran')!r}, 'w')\nrun = psenet.Run({{}})\n")
    with pytest.raises(ConfigError, match=r"train\.py:3: .*psenet run"):
        psenet.load_config(script)
    assert not (tmp_path / "ran").exists()
