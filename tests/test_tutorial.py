"""The commands of docs/tutorial.md, as the page gives them, on a generated LabelMe folder."""

import contextlib
import importlib.util
import io
import json
import re
import shlex
from pathlib import Path

import cv2
import numpy as np
import paddle
import pytest

from psenet.datasets.sources.generated import SIDE, GeneratedText
from psenet.launcher.commands import main
from tests.runs import ROOT, column, manifest, rows, weights

PAGE = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
COMMANDS = [
    shlex.split(line) for block in re.findall(r"^```\w*\n(.*?)^```", PAGE, re.M | re.S) for line in block.splitlines()
]
RUN = Path("checkpoints", "finetune")
LABELLED, HELD_OUT, NEW, STEPS = 20, 3, 2, 20
#: All that is added to the page's commands: a small network, a short run and a threshold to suit, with no download.
QUICK = [
    "model.backbone.type=tiny",
    "model.backbone.pretrained=False",
    "model.detection_head.in_channels=64",
    "model.detection_head.hidden_dim=16",
    "model.detection_head.num_classes=2",
    "data.batch_size=4",
    "data.num_workers=0",
    "data.train.img_size=64",
    f"data.train.short_size={SIDE}",
    f"data.train.min_epoch_size={4 * STEPS}",
    "train_cfg.epoch=1",
    "train_cfg.lr=0.01",
    "train_cfg.warmup_steps=0",
    "train_cfg.dashboards=[]",
    "test_cfg.min_score=0.5",
]


def write_images(folder, records, labelled):
    folder.mkdir()
    for index in range(len(records)):
        entry = records.entry(index)
        image = folder / f"招牌 {index}.png"
        image.write_bytes(cv2.imencode(".png", cv2.cvtColor(entry.image, cv2.COLOR_RGB2BGR))[1].tobytes())
        if labelled:
            shapes = [
                {"label": word.text, "points": word.polygon.tolist(), "shape_type": "polygon"}
                for word in entry.instances
            ]
            labels = {"shapes": shapes, "imagePath": image.name, "imageHeight": SIDE, "imageWidth": SIDE}
            image.with_suffix(".json").write_text(json.dumps(labels, ensure_ascii=False), encoding="utf-8")


def run(command):
    """Runs one of the page's commands in the working folder, and returns what it printed."""
    arguments = [*command[1:], *(["-o", *QUICK] if command[1] == "train" else [])]
    with io.StringIO() as output, contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        assert main(arguments) == 0, output.getvalue()
        return output.getvalue()


def results(folder):
    return {path.name: path.read_text().splitlines() for path in Path(folder).glob("res_*.txt")}


def picture(path):
    return cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR)


def test_tutorial_leads_from_labelme_files_to_an_onnx_model(tmp_path, monkeypatch):
    assert {command[0] for command in COMMANDS} == {"psenet"}
    check, train, report, predict, export, predict_exported = COMMANDS
    home = tmp_path / "我的 项目"
    home.mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    write_images(Path("labelled"), GeneratedText("train", LABELLED), labelled=True)
    write_images(Path("new"), GeneratedText("test", NEW), labelled=False)

    said = run(check)
    assert f"{HELD_OUT} held out of {LABELLED} images in labelled, with LabelMe labels" in said
    assert "Errors: 0" in said
    assert len(list(Path("samples").glob("*.png"))) == 16

    run(train)
    losses = column(RUN, "loss")
    assert manifest(RUN)["step"] == len(losses) >= STEPS
    assert np.mean(losses[-5:]) < np.mean(losses[:5])
    assert [(row["split"], row["images"]) for row in rows(RUN, "eval")] == [("val", HELD_OUT)]
    assert (RUN / "thresholds.json").is_file()
    (tuned,) = rows(RUN, "tune")
    trained = weights(RUN)
    run(train)
    assert weights(RUN) == trained

    run(report)
    page = (RUN / "report.html").read_text(encoding="utf-8")
    assert all(part in page for part in ("<svg", "hmean", "招牌", "data:image/"))

    run(predict)
    found = results("results")
    assert len(found) == NEW
    assert any(found.values())
    for image in Path("new").iterdir():
        assert f"res_{image.stem}.txt" in found
        (overlay,) = Path("results", "overlays").glob(f"{image.stem}*.overlay.jpg")
        assert picture(overlay).shape == picture(image).shape

    if not importlib.util.find_spec("paddle2onnx") or paddle.__version__.startswith("2."):
        pytest.skip("the steps before the export passed, and that needs paddle2onnx and Paddle 3")
    run(export)
    shipped = json.loads(Path("detector", "export.json").read_text(encoding="utf-8"))
    assert shipped["format"] == "onnx"
    assert all(shipped["postprocess"][key] == tuned[key] for key in ("min_score", "min_area"))
    run(predict_exported)
    assert results("results-onnx") == found


def test_the_guide_to_a_model_of_ones_own_runs_as_written(tmp_path, python):
    page = (ROOT / "docs" / "own-model.md").read_text(encoding="utf-8")
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```$", page, re.M | re.S))
    (tmp_path / "digits.py").write_text(blocks["python"])
    (tmp_path / "digits.yaml").write_text(blocks["yaml"])
    for line in blocks["sh"].splitlines():
        python("-m", *line.split()).finish()
    assert json.loads((tmp_path / "checkpoints/digits/best.json").read_text())["accuracy"] > 0.85
    assert "accuracy" in (tmp_path / "checkpoints/digits/report.html").read_text(encoding="utf-8")
