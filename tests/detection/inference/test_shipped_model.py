"""The weights that are in the package. `test_builtin.py` tests the code around them."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

import psenet
from psenet.datasets.generated import typefaces
from psenet.datasets.records import Instance
from psenet.datasets.scoring import score_image
from psenet.detection.inference import builtin
from psenet.detection.inference.make_builtin import MOST_BYTES


@pytest.fixture(scope="module")
def detector():
    return psenet.Detector("builtin", device="cpu")


def printed(size, height, lines):
    """Black words of this height in pixels on white, and their boxes."""
    image, font, words = Image.new("RGB", size, "white"), ImageFont.load_default(height), []
    draw = ImageDraw.Draw(image)
    for row, line in enumerate(lines):
        left, top = height / 2, height * (0.4 + 2 * row)
        for text in line.split():
            draw.text((left, top), text, "black", font)
            x0, y0, x1, y1 = np.add(draw.textbbox((left, top), text, font), np.array([-1, -1, 1, 1]) * height / 12)
            words.append(Instance(np.float32([(x0, y0), (x1, y0), (x1, y1), (x0, y1)]), text=text))
            left = x1 + height / 2
    return np.asarray(image), words


def test_it_is_small():
    assert sum(path.stat().st_size for path in builtin.FOLDER.iterdir()) <= MOST_BYTES


@pytest.mark.parametrize(
    ("size", "height", "lines"),
    [
        pytest.param((2480, 3508), 44, ["Payable by thirty days Quality Supply Company"] * 8, id="A4 at 300 dpi"),
        pytest.param((200, 60), 26, ["Daily Light"], id="snippet"),
        pytest.param((1600, 1200), 300, ["Highway", "Parking"], id="huge letters"),
    ],
)
def test_it_finds_words_of_any_size_with_no_setting(detector, size, height, lines):
    image, words = printed(size, height, lines)
    assert score_image([word.polygon for word in detector(image)], words, "iou").summary()["hmean"] >= 0.8


def test_it_finds_the_same_words_in_bfloat16_as_in_float32(monkeypatch):
    """That is the default on newer processors. Others emulate it here."""
    monkeypatch.setattr("psenet.models.ops.has_fast_bfloat16", lambda: True)
    image, _ = printed((420, 120), 26, ["Payable by thirty days", "Quality Supply Company"])
    rounded = psenet.Detector("builtin", device="cpu")(image)
    exact = psenet.Detector("builtin", device="cpu", overrides={"test_cfg.float32": True})(image)
    assert len(rounded) == len(exact) == 7
    assert [word.score for word in rounded] != [word.score for word in exact]
    for found, wanted in zip(rounded, exact, strict=True):
        np.testing.assert_allclose(found.polygon, wanted.polygon, atol=2)
        assert found.score == pytest.approx(wanted.score, abs=0.03)


INVOICE = [
    "Invoice for goods delivered",
    "Payable within thirty days",
    "Quality Supply Company",
    "Thank you for buying",
]


def hmean(found, labels):
    return score_image([one.polygon for one in found], labels).hmean


@pytest.mark.parametrize("turns", range(1, 4))
def test_a_turned_page_gives_the_upright_ones_lines_and_crops(detector, turns):
    image, _ = printed((480, 240), 24, INVOICE)
    (upright,), (turned,) = (detector.pages(pixels) for pixels in (image, np.rot90(image, turns)))
    assert [len(line.words) for line in turned.lines] == [4, 4, 3, 4]
    for ours, theirs in zip(upright.lines, turned.lines, strict=True):
        assert np.abs(upright.crop(ours).astype(int) - turned.crop(theirs)).mean() < 8


def test_it_finds_lone_digits_in_a_table(detector):
    image, font, digits = Image.new("RGB", (900, 700), "white"), ImageFont.load_default(22), []
    draw = ImageDraw.Draw(image)
    for row, digit in enumerate("1472019538"):
        top = 30 + 60 * row
        draw.rectangle((20, top, 500, top + 60), outline="black")
        draw.rectangle((500, top, 880, top + 60), outline="black")
        draw.text((40, top + 18), "Copper washer", "black", font)
        draw.text((690, top + 30), digit, "black", font, anchor="mm")
        digits.append((690, top + 30))
    centres = np.array([word.polygon.mean(axis=0) for word in detector(np.asarray(image))])
    assert [np.abs(centres - digit).max(axis=1).min() < 6 for digit in digits] == [True] * 10


def test_it_finds_small_print_beside_a_heading_on_a_large_sheet(detector):
    sheet = np.full((5000, 7000, 3), 255, np.uint8)
    sheet[200:700, 200:3200], heading = printed((3000, 500), 240, ["Ground Floor"])
    sheet[4000:4240, 6000:6480], notes = printed((480, 240), 22, INVOICE)
    labels = [Instance(word.polygon + 200) for word in heading]
    labels += [Instance(word.polygon + np.float32((6000, 4000))) for word in notes]
    assert hmean(detector(sheet), labels) > 0.9


def test_print_that_a_limit_keeps_too_small_is_reported(command, monkeypatch):
    monkeypatch.setattr("psenet.detection.inference.predictor._MAX_PIXELS", 10_000)
    sheet = np.full((3000, 4000, 3), 255, np.uint8)
    sheet[2000:2240, 3000:3480], _ = printed((480, 240), 16, INVOICE)
    Image.fromarray(sheet).save("sheet.png")
    result = command("predict", "builtin", "sheet.png", "--json")
    assert json.loads(result.out)["incomplete"] is True
    assert "sheet.png: some print is too small" in result.err


@pytest.mark.parametrize("downwards", [False, True])
def test_chinese_comes_out_as_runs_in_its_order(detector, downwards):
    face = typefaces.Face("NotoSansCJK-Regular")
    if not typefaces.installed([face]):
        pytest.skip("needs the font Noto Sans CJK")
    image, runs = Image.new("RGB", (400, 400), "white"), []
    for row, text in enumerate(["增值税专用发票", "购买方名称与地址电话", "货物或应税劳务名称", "价税合计大写"]):
        places = [
            (330 - 50 * row, 30 + 25 * n) if downwards else (30 + 25 * n, 30 + 50 * row) for n in range(len(text))
        ]
        for place, character in zip(places, text, strict=True):
            ImageDraw.Draw(image).text(place, character, "black", typefaces.open_font(face, 24), anchor="mm")
        (x0, y0), (x1, y1) = np.subtract(places[0], 14), np.add(places[-1], 14)
        runs.append(Instance(np.float32([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])))
    (page,) = detector.pages(np.asarray(image))
    assert hmean(page.words, runs) == 1
    assert [hmean([line], [run]) for line, run in zip(page.lines, runs, strict=True)] == [1] * 4


def test_text_is_read_by_words_lines_and_rows_and_scored(command, predict_json, tmp_path):
    pytest.importorskip("rapidocr", reason="needs the text extra")
    image, words = printed((480, 240), 24, INVOICE)
    Image.fromarray(np.rot90(image)).save("sideways.png")
    (page,) = predict_json("builtin", "sideways.png", "--text", "--lines", "--out", "out")
    assert [word["text"] for word in page["detections"]] == " ".join(INVOICE).split()
    assert [line["text"] for line in page["lines"]] == page["text"].splitlines() == INVOICE
    assert (tmp_path / "out/text/sideways.txt").read_text(encoding="utf-8").splitlines() == INVOICE
    assert [word.text for word in psenet.Detector("builtin", text=True)(image)] == " ".join(INVOICE).split()

    (labels := tmp_path / "labels").mkdir()
    Image.fromarray(image).save(labels / "a.png")
    rows = [",".join([*map(str, word.polygon.ravel()), word.text.replace("days", "years")]) for word in words]
    (labels / "gt_a.txt").write_text("\n".join(rows))
    scores = json.loads(command("evaluate", "builtin", "--data", labels, "--text", "--json").out)
    assert scores["text_hmean"] == pytest.approx(scores["hmean"] - 1 / len(words))
    assert scores["rapidocr"]["hmean"] >= scores["rapidocr"]["text_hmean"] > 0

    (labels / "gt_a.txt").write_text("10,10,400,10,400,40,10,40,Invoice for goods delivered")
    assert "add --lines" in command("evaluate", "builtin", "--data", labels).err
    assert command("predict", "builtin", labels / "a.png", "--text").out.splitlines() == INVOICE
