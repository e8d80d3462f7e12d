import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest

from psenet.configs.schema.data import DataConfig, EvalData, Source, TrainData
from psenet.datasets.sources import open_source, open_split
from psenet.datasets.sources.location import locate
from psenet.errors import ConfigError, DataError

TRAIN, TEST = 50, 200  # the shade of each split's images


def write_split(labels, images, shade=TRAIN, stems=("img_1", "img_2", "img_10")):
    """Each image has one word, whose text is the shade of the image that it belongs to."""
    for folder in (labels, images):
        folder.mkdir(parents=True, exist_ok=True)
    for stem in stems:
        (images / f"{stem}.png").write_bytes(cv2.imencode(".png", np.full((8, 12), shade, np.uint8))[1])
        (labels / f"gt_{stem}.txt").write_text(f"1,2,9,2,9,6,1,6,{shade}\n", encoding="utf-8")


def write_icdar(root):
    for split, shade in (("training", TRAIN), ("test", TEST)):
        write_split(root / f"ch4_{split}_localization_transcription_gt", root / f"ch4_{split}_images", shade)


def open_path(path, **settings):
    return open_source(Source(type="TextDataset", path=str(path), **settings), "data.train")


def shades(records):
    """What the first image is, and what its label says that it should be."""
    return records[0].image[0, 0, 0], int(records[0].instances[0].text)


def names(records):
    return [records.name(index) for index in range(len(records))]


def test_records_come_in_natural_order_without_stray_files(tmp_path):
    write_split(tmp_path, tmp_path)
    (tmp_path / "img_2.png").rename(tmp_path / "img_2.PNG")
    for stray in ("Thumbs.db", "._img_1.png", "._gt_img_1.txt", "README.txt"):
        (tmp_path / stray).write_bytes(b"\0\5\x16")
    records = open_path(tmp_path)
    assert names(records) == [record.name for record in records] == ["img_1.png", "img_2.PNG", "img_10.png"]
    assert records[-1].instances[0].polygon.tolist() == [[1, 2], [9, 2], [9, 6], [1, 6]]
    assert "left out" not in records.describe()


LAYOUTS = {
    "beside": ("{}", "{}"),
    "siblings": ("{}_gts", "{}_images"),
    "camel case": ("{}GT", "{}Images"),
    "folder a split": ("{}/labels", "{}/images"),
    "folder a kind": ("labels/{}", "images/{}"),
    "labels inside": ("{}/gt", "{}"),
    "images inside": ("{}", "{}/img"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_either_folder_finds_its_own_partner_though_splits_reuse_names(tmp_path, layout):
    splits = {"train": TRAIN, "test": TEST}
    for split, shade in splits.items():
        write_split(*(tmp_path / name.format(split) for name in LAYOUTS[layout]), shade)
    for split, shade in splits.items():
        for name in LAYOUTS[layout]:
            assert shades(open_path(tmp_path / name.format(split))) == (shade, shade)


def test_a_root_with_one_split_is_enough(tmp_path):
    write_split(tmp_path / "set/labels", tmp_path / "set/photos")
    assert len(open_path(tmp_path)) == 3


def test_the_working_folder_can_be_the_label_folder(tmp_path, monkeypatch):
    write_split(tmp_path / "labels", tmp_path / "photos")
    monkeypatch.chdir(tmp_path / "labels")
    assert len(open_path(".")) == 3


def test_a_root_with_two_splits_gives_the_one_that_is_asked_for(tmp_path):
    write_icdar(tmp_path)
    assert (shades(open_path(tmp_path)), shades(open_path(tmp_path, split="test"))) == ((TRAIN, TRAIN), (TEST, TEST))
    with pytest.raises(DataError, match=r"(?s)none for val.*ch4_test_loc.*ch4_training_loc"):
        open_path(tmp_path, split="val")


def test_labels_are_never_paired_with_another_splits_images(tmp_path):
    write_icdar(tmp_path)
    shutil.rmtree(tmp_path / "ch4_test_images")
    with pytest.raises(DataError, match=r"found no images.*data\.train\.images"):
        open_path(tmp_path / "ch4_test_localization_transcription_gt")


def test_two_fitting_image_folders_are_the_users_choice(tmp_path):
    write_split(tmp_path / "labels", tmp_path / "day", TRAIN)
    write_split(tmp_path / "labels", tmp_path / "night", TEST)
    with pytest.raises(DataError, match=r"(?s)several folders.*day.*night"):
        open_path(tmp_path / "labels")
    assert shades(open_path(tmp_path / "labels", images=str(tmp_path / "night"))) == (TEST, TEST)
    assert shades(open_path(tmp_path / "night")) == (TEST, TEST)


@pytest.mark.parametrize("root", [None, "data/ICDAR2015", "data/ICDAR2015/Challenge4"])
def test_the_originals_layout_is_found(tmp_path, monkeypatch, root):
    write_icdar(tmp_path / "data/ICDAR2015/Challenge4")
    monkeypatch.chdir(tmp_path)
    data = DataConfig(
        train=TrainData(type="PSENET_IC15", split="train", root=root),
        test=EvalData(type="PSENET_IC15", split="test", root=root),
    )
    assert shades(open_split(data, "train", seed=0)) == (TRAIN, TRAIN)
    assert shades(open_split(data, "test", seed=0)) == (TEST, TEST)
    with pytest.raises(ConfigError, match=r"data\.val is not set"):
        open_split(data, "val", seed=0)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Source(type="PSENET_IC15"), r"Challenge4 does not exist.*data\.train\.root"),
        (Source(type="PSENET_IC15", split="val"), r"data\.train\.split: .* no 'val' split"),
        (Source(type="TextDataset", path="gone"), r"data\.train\.path: .*gone does not exist"),
        (Source(type="TextDataset", path="."), r"(?s)found no label files.*gt_<image>\.txt"),
    ],
)
def test_missing_data_gives_the_place_and_the_remedy(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError, match=message):
        open_source(source, "data.train")


def test_the_originals_layout_with_no_labels_is_refused(tmp_path):
    write_split(tmp_path / "ch4_test_localization_transcription_gt", tmp_path / "ch4_test_images", stems=())
    with pytest.raises(DataError, match="holds no labels"):
        open_source(Source(type="PSENET_IC15", split="test", root=str(tmp_path)), "data.test")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gt_img_10.txt", b"1,2,9,2,9,6,1,6,A\n1,2,3\n", r"gt_img_10\.txt:2: expected 8 coordinates"),
        ("gt_img_3.txt", b"", r"gt_img_3\.txt: there is no image img_3"),
        ("img_2.jpg", b"", r"gt_img_2\.txt: the labels fit img_2\.jpg and img_2\.png"),
    ],
)
def test_bad_labels_are_refused_on_opening(tmp_path, name, content, message):
    write_split(tmp_path, tmp_path)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        open_path(tmp_path)


def test_an_image_is_decoded_only_when_asked_for(tmp_path):
    write_split(tmp_path, tmp_path)
    (tmp_path / "img_2.png").write_bytes(b"damaged")
    records = open_path(tmp_path)
    assert records.name(1) == "img_2.png"
    with pytest.raises(DataError, match=r"img_2\.png: cannot decode"):
        records[1]


def test_an_empty_label_file_is_an_image_without_text_and_a_missing_one_is_mentioned(tmp_path):
    write_split(tmp_path, tmp_path)
    (tmp_path / "gt_img_1.txt").write_bytes(b"")
    (tmp_path / "gt_img_2.txt").unlink()
    records = open_path(tmp_path)
    assert [len(record.instances) for record in records] == [0, 1]
    assert "left out: 1 with no labels" in records.describe()


def test_limit_keeps_the_first_records(tmp_path):
    write_split(tmp_path, tmp_path)
    assert [record.name for record in open_path(tmp_path, limit=2)] == ["img_1.png", "img_2.png"]
    assert len(open_path(tmp_path, limit=9)) == 3
    assert len({open_path(tmp_path, limit=limit).fingerprint() for limit in (1, 2, None)}) == 3


def test_the_fingerprint_follows_the_labels_and_not_the_place(tmp_path):
    write_split(tmp_path / "a", tmp_path / "a")
    moved = shutil.copytree(tmp_path / "a", tmp_path / "b")
    fingerprints = {open_path(tmp_path / "a").fingerprint(), open_path(moved).fingerprint()}
    assert len(fingerprints) == 1
    for line in (b"1,2,9,2,9,6,1,7,A", b"1,2,9,2,9,6,1,6,###", b""):
        (moved / "gt_img_2.txt").write_bytes(line)
        fingerprints.add(open_path(moved).fingerprint())
    assert len(fingerprints) == 4


def test_threads_read_at_once(tmp_path):
    for shade in range(20):
        write_split(tmp_path, tmp_path, shade, stems=[str(shade)])
    with ThreadPoolExecutor(4) as pool:
        records = list(pool.map(open_path(tmp_path).__getitem__, [*range(20)] * 5))
    assert [record.image[0, 0, 0] for record in records] == [*range(20)] * 5
    assert [int(record.instances[0].text) for record in records] == [*range(20)] * 5


def test_chinese_names_need_no_utf8_locale(tmp_path):
    write_split(tmp_path / "数据 集/标注", tmp_path / "数据 集/图片", stems=["街景"])
    script = (
        "import sys; from psenet.configs.schema.data import Source; from psenet.datasets import sources;"
        "print(sources.open_source(Source(type='TextDataset', path=sys.argv[1]), 'data')[0].image.shape)"
    )
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], env=os.environ | locale)
    assert output.strip() == b"(8, 12, 3)"


@pytest.mark.shared
@pytest.mark.parametrize(("folder", "counts"), [("training", (1000, 11886, 7418)), ("test", (500, 5230, 3153))])
def test_icdar_2015_has_its_published_counts(shared, folder, counts):
    labels = shared / f"data/ICDAR2015/Challenge4/ch4_{folder}_localization_transcription_gt"
    location = locate(Source(type="TextDataset", path=str(labels)), "data")
    assert location.images.name == f"ch4_{folder}_images"
    images = list(location.parts[0].reading)
    ignored = [word.ignore for image in images for word in image.instances]
    assert (len(images), len(ignored), sum(ignored)) == counts
