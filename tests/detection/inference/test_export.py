import importlib.util
import json
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import paddle
import pytest

import psenet
from psenet.datasets.sources.generated import GeneratedText
from psenet.detection.inference.export import _staging, compare
from psenet.detection.inference.loading import load_model
from psenet.errors import CheckpointError, RunError, StorageError
from tests.runs import ROOT, snapshot

RUN = ROOT / "tests" / "fixtures" / "run_v1"
RELEASE = ROOT / "tests" / "fixtures" / "release_76a1568"
needs_paddle_3 = pytest.mark.skipif(paddle.__version__.startswith("2."), reason="needs Paddle 3")
needs_converter = pytest.mark.skipif(
    not importlib.util.find_spec("paddle2onnx"), reason="needs paddle2onnx, which has no wheel from Python 3.13 on"
)
#: Each kind of key that can name the user's files, data or code.
PRIVATE = [
    "data.train={type: TextDataset, path: /clients/acme, categories: [acme], transforms: 'acme:blur'}",
    "data.val={type: 'acme:Words', password: acme}",
    "model.backbone.pretrained=/clients/acme.pdparams",
    "train_cfg.pretrain=/clients/acme",
    "train_cfg.callbacks=acme:tell",
    "test_cfg.result_path=/clients/acme.zip",
]


def assert_tells_nothing(export):
    """Graphs are searched too, since a tracer may record the source files that it passed through."""
    places = (ROOT, Path.cwd(), sys.prefix, Path(tempfile.gettempdir(), "tmp"), "acme", '.py"')
    for file in export.iterdir():
        content = file.read_bytes()
        assert not [place for place in places if os.fsencode(place) in content], file


def edit_manifest(folder, change):
    content = json.loads((folder / "export.json").read_text())
    change(content)
    (folder / "export.json").write_text(json.dumps(content))


@pytest.mark.parametrize("format", ["paddle", pytest.param("onnx", marks=[needs_converter, needs_paddle_3])])
def test_an_export_has_the_logits_and_the_settings_of_its_run(command, exported, records, format):
    out = exported("paddle").rename("导出")  # an older export, which has to go whole
    overrides = ["test_cfg.min_score=0.6", "test_cfg.bbox_type=poly", *PRIVATE]
    with pytest.MonkeyPatch.context() as patch:  # its check must not mistake that type's rounding for a fault
        patch.setattr("psenet.models.ops.has_fast_bfloat16", lambda: True)
        output = command("export", RUN, out, "--format", format, "--overwrite", "-o", *overrides)
    assert (output.out, len(output.err.splitlines())) == ("", 2)
    assert os.listdir() == ["导出"]
    assert set(os.listdir(out)) == {"export.json", *json.loads((out / "export.json").read_text())["files"]}

    original, export = load_model(RUN, overrides=overrides), load_model(out)
    assert_tells_nothing(out)
    assert export.config.model == load_model(RUN).config.model
    assert export.config.test_cfg == replace(original.config.test_cfg, result_path=None)
    assert export.short_size == original.short_size
    wanted, found = (model.predictor(model.place("cpu")).logits(records[0].image) for model in (original, export))
    np.testing.assert_allclose(found.main.maps, wanted.main.maps, atol=1e-4 * np.abs(wanted.main.maps).max())


@pytest.mark.parametrize("format", [pytest.param("paddle", marks=needs_paddle_3), "onnx"])
def test_version_1_exports_still_find_text(command, exported, photos, format):
    assert json.loads(command("evaluate", exported(format), "--data", photos, "--json").out)["hmean"] > 0.7


@pytest.mark.parametrize("name", ["run", pytest.param("export_paddle", marks=needs_paddle_3), "export_onnx"])
def test_a_run_and_the_exports_of_release_76a1568_give_its_logits(name):
    if name == "export_onnx":
        pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    model = load_model(RELEASE / name)
    logits = model.predictor(model.place("cpu")).logits(GeneratedText("val")[0].image)
    np.testing.assert_allclose(
        logits.main.maps[:, ::8, ::8], json.loads((RELEASE / "logits.json").read_text()), atol=2e-5
    )


@pytest.mark.parametrize(
    "broken",
    [lambda x: x * 1.01, lambda x: x * np.nan, lambda x: x[:, :, :96]],
    ids=["other values", "not finite", "fixed height"],
)
def test_the_self_check_refuses_a_graph_that_differs(broken):
    with pytest.raises(RunError, match="Nothing was exported"):
        compare(lambda x: x, broken)


def test_the_manifests_settings_are_the_ones_in_force(model):
    edit_manifest(model, lambda content: content["postprocess"].update(min_score=0.5))
    edit_manifest(model, lambda content: content["preprocess"].update(short_size=320))
    loaded = load_model(model)
    assert (loaded.config.test_cfg.min_score, loaded.short_size) == (0.5, 320)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content.update(format_version=3), "format_version is 3.*Upgrade psenet"),
        (lambda content: content.pop("postprocess"), "'postprocess' is missing"),
        (lambda content: content.update(config=[]), "not the JSON that psenet writes"),
        (lambda content: content["preprocess"].update(channels="BGR"), "preprocess.channels is 'BGR'"),
        (lambda content: content["postprocess"].update(stride=1), "postprocess.stride is 1"),
        (lambda content: content.update(files={"../model.onnx": ""}), "no format 'onnx' with the files"),
        (lambda content: content["files"].update({"model.onnx": "0"}), "model.onnx does not match its checksum"),
    ],
)
def test_a_newer_or_damaged_export_is_refused_with_the_remedy(model, change, message):
    edit_manifest(model, change)
    with pytest.raises(CheckpointError, match=message):
        psenet.Detector(model)


def test_export_replaces_nothing_unasked_and_never_a_users_file(command, model):
    assert "--overwrite" in command("export", RUN, model, code=2).err
    (model / "notes.txt").write_text("the user's")
    before = snapshot(model)
    assert "notes.txt" in command("export", RUN, model, "--overwrite", code=2).err
    assert "an export already" in command("export", model, "again", code=2).err
    assert snapshot(model) == before
    assert not Path("again").exists()


def test_an_export_that_fails_to_take_its_place_keeps_the_earlier_one(model):
    before = snapshot(model)
    with pytest.raises(StorageError), _staging(load_model(RUN), model, "paddle", overwrite=True) as (_, new):
        new.rmdir()
    assert snapshot(model) == before


def test_a_tasks_config_is_refused_as_no_detectors(command):
    Path("task.yaml").write_text("task: {type: 'digits:Digits'}\ntrain_cfg: {epoch: 1}")
    refusal = command("export", RUN, "out", "--config", "task.yaml", code=2).err
    assert "digits:Digits, and this command is for text detectors" in refusal
