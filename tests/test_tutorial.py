"""The tutorial and the guides' examples, as their pages give them."""

import contextlib
import io
import json
import re
import shlex
from pathlib import Path
from random import Random

import pytest
from PIL import Image, ImageDraw, ImageFont

from psenet.commands import main
from tests.runs import ROOT, manifest, rows, weights

PAGE = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
FENCE = re.compile(r"^```(\w+)\n(.*?)^```$", re.M | re.S)
BLOCKS = FENCE.findall(PAGE)
COMMANDS = [shlex.split(line) for language, block in BLOCKS if language == "sh" for line in block.splitlines()]
RUN = Path("checkpoints", "finetune")
PAGES, STEPS, SIZE = 10, 4, (384, 128)
WORDS = ("Invoice", "Payable", "Quality", "Supply", "Company", "Delivery", "August", "Receipt", "Shipping")
#: All that is added to the page's commands: a short run on small crops.
QUICK = [
    "data.batch_size=2",
    "data.num_workers=0",
    "data.train.img_size=96",
    "data.train.final_img_size=None",
    "data.train.min_epoch_size=0",
    "data.train.weigh_by_words=False",
    f"train_cfg.max_steps={STEPS}",
    "train_cfg.dashboards=[]",
]


def write_pdf(path, seeds):
    """A scan at 200 dpi. Returns each page's words with their boxes, in reading order."""
    font, pages, printed = ImageFont.load_default(24), [], []
    for seed in seeds:
        pages.append(Image.new("RGB", SIZE, "white"))
        draw, words = ImageDraw.Draw(pages[-1]), {}
        for place, text in enumerate(Random(seed).sample(WORDS, 6)):
            corner = 12 + 124 * (place % 3), 20 + 52 * (place // 3)
            draw.text(corner, text, "black", font)
            left, top, right, bottom = draw.textbbox(corner, text, font)
            words[text] = [[left - 2, top - 2], [right + 2, bottom + 2]]
        printed.append(words)
    pages[0].save(path, save_all=True, append_images=pages[1:], resolution=200, quality=95)
    return printed


def correct(path, words):
    """Does to a page's file what its reader does in LabelMe."""
    labels = json.loads(path.read_bytes())
    assert labels["flags"] == {"model-labelled": True}
    assert len(labels["shapes"]) == pytest.approx(len(words), abs=2)
    labels["flags"]["model-labelled"] = False
    labels["shapes"] = [{"label": "text", "points": box, "shape_type": "rectangle"} for box in words.values()]
    path.write_text(json.dumps(labels))


def run(command):
    """Runs one of the page's commands in the working folder, and returns what it printed."""
    with io.StringIO() as output, contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        assert main([*command[1:], *(["-o", *QUICK] if command[1] == "train" else [])]) == 0, output.getvalue()
        return output.getvalue()


def test_tutorial_leads_from_a_pdf_to_text(tmp_path, monkeypatch):
    predict, check, train, report, read = COMMANDS
    home = tmp_path / "我的 项目"
    home.mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    scans, new = write_pdf("scans.pdf", range(PAGES)), write_pdf("new.pdf", [PAGES])

    run(predict)
    for number, words in enumerate(scans, 1):
        correct(Path("labelled", f"scans_p{number:04}.json"), words)

    said = run(check)
    assert f"2 held out of {PAGES} images in labelled, with LabelMe labels" in said
    assert "Errors: 0" in said
    assert len(list(Path("samples").glob("*.png"))) == PAGES - 2

    run(train)
    assert manifest(RUN)["step"] == STEPS
    assert manifest(RUN)["config"]["train_cfg"]["pretrain"] == "builtin"
    (tuned,) = rows(RUN, "tune")
    assert tuned["hmean"] > 0.7
    trained = weights(RUN)
    run(train)
    assert weights(RUN) == trained

    run(report)
    page = (RUN / "report.html").read_text(encoding="utf-8")
    assert all(part in page for part in ("<svg", "Starting model's hmean", "Kinds of mistake"))

    pytest.importorskip("rapidocr", reason="the steps before passed, and reading needs the text extra")
    rows_of_text = run(read).splitlines()[:2]
    assert " ".join(rows_of_text).split() == list(new[0])


def test_the_guide_to_a_model_of_ones_own_runs_as_written(tmp_path, python):
    page = (ROOT / "docs" / "own-model.md").read_text(encoding="utf-8")
    blocks = dict(FENCE.findall(page.partition("## The methods")[0]))
    (tmp_path / "digits.py").write_text(blocks["python"])
    (tmp_path / "digits.yaml").write_text(blocks["yaml"])
    for line in blocks["sh"].splitlines():
        python("-m", *line.split()).finish()
    assert json.loads((tmp_path / "checkpoints/digits/best.json").read_text())["value"] > 0.85
    assert "accuracy" in (tmp_path / "checkpoints/digits/report.html").read_text(encoding="utf-8")


def test_the_guide_to_a_loop_of_ones_own_runs_as_written(tmp_path, python):
    page = (ROOT / "docs" / "own-loop.md").read_text(encoding="utf-8")
    blocks = FENCE.findall(page.partition("## Data")[0])
    (tmp_path / "train.py").write_text("".join(block for language, block in blocks if language == "python"))
    python("train.py").finish()
    assert json.loads((tmp_path / "checkpoints/train/best.json").read_text())["value"] > 0.85
