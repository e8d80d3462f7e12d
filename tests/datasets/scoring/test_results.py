import json
import zipfile

import pytest

from psenet.datasets.scoring import Counts, score_results
from psenet.errors import DataError

QUAD = "10,20,90,20,90,40,10,40"
TRUTH = {"gt_a.txt": f"{QUAD},EXIT", "gt_b.txt": f"{QUAD},OPEN"}


def as_folder(path, files):
    path.mkdir()
    for name, content in files.items():
        (path / name).write_text(content, encoding="utf-8")
    return path


def as_zip(path, files):
    """As macOS zips a folder."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("folder/", "")
        for name, content in files.items():
            archive.writestr(f"folder/{name}", content)
        archive.writestr("__MACOSX/folder/._a.txt", b"\0\5\x16\7")
    return path


def score(tmp_path, results):
    return score_results(as_folder(tmp_path / "results", results), as_folder(tmp_path / "truth", TRUTH))


@pytest.mark.shared
def test_icdar_2015_counts_equal_the_official_scripts_image_by_image(shared):
    folder = shared / "data/scoring"
    expected = json.loads((folder / "expected.json").read_bytes())
    scores = score_results(folder / "ic15_results.zip", folder / "ic15_gt.zip")
    assert {
        name: [counts.recall_credit, counts.ground_truth, counts.detections]
        for name, counts in scores.per_image.items()
    } == expected["ic15_iou_per_image_matched_gt_det"]
    assert scores.total.hmean == pytest.approx(expected["ic15_iou"]["hmean"])


@pytest.mark.parametrize("results_as", [as_folder, as_zip])
@pytest.mark.parametrize("truth_as", [as_folder, as_zip])
def test_folders_and_zips_score_alike(tmp_path, results_as, truth_as):
    results = results_as(tmp_path / "results", {"res_a.txt": QUAD, "b.txt": "0,0,5,0,5,5", "a.jpg": ""})
    scores = score_results(results, truth_as(tmp_path / "truth", TRUTH))
    assert scores.per_image == {"a": Counts(1, 1, 1, 1, 1), "b": Counts(1, 1, 1, 0, 0)}
    assert scores.notices == []


@pytest.mark.parametrize("line", [f"{QUAD},0.98", f"{QUAD},EXIT", f"{QUAD},5,30", QUAD.replace(",", ".5, ")])
def test_a_line_may_have_more_points_or_a_confidence(tmp_path, line):
    assert score(tmp_path, {"res_a.txt": line}).per_image["a"].hmean == 1


def test_an_image_without_a_result_file_has_no_detections_and_a_notice(tmp_path):
    scores = score(tmp_path, {"res_a.txt": QUAD})
    assert scores.total == Counts(2, 2, 1, 1, 1)
    assert scores.notices == ["No result file for 1 of 2 images (b): counted as no detections."]


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ({"res_c.txt": QUAD}, r"res_c\.txt: .* has no labels for the image 'c'"),
        ({"res_a.txt": QUAD, "a.txt": QUAD}, r"has results for a too"),
        ({"res_a.txt": f"{QUAD}\n10,20,90,20,90,40,10"}, r"res_a\.txt:2: .*found 7 coordinates"),
        ({"res_a.txt": "10,20,90,20,90,40,x,40"}, r"res_a\.txt:1: .*found 6 coordinates"),
        ({}, r"results holds no results"),
    ],
)
def test_bad_results_are_refused_with_their_place(tmp_path, results, message):
    with pytest.raises(DataError, match=message):
        score(tmp_path, results)


def test_a_zip_with_two_splits_of_the_same_names_is_refused(tmp_path):
    truth = as_zip(tmp_path / "truth.zip", {"train/gt_a.txt": "", "test/gt_a.txt": ""})
    with pytest.raises(DataError, match="labels a too"):
        score_results(as_folder(tmp_path / "results", {"a.txt": ""}), truth)


def test_missing_and_damaged_zips_are_refused(tmp_path):
    truth = as_folder(tmp_path / "truth", TRUTH)
    results = tmp_path / "results.zip"
    with pytest.raises(DataError, match=r"results\.zip does not exist"):
        score_results(results, truth)
    data = as_zip(results, {"a.txt": QUAD}).read_bytes()
    results.write_bytes(data[:100])
    with pytest.raises(DataError, match="neither a folder nor a complete zip"):
        score_results(results, truth)
    results.write_bytes(data.replace(b"10,20", b"11,20"))
    with pytest.raises(DataError, match=r"a\.txt: cannot unpack"):
        score_results(results, truth)


@pytest.mark.shared
def test_total_texts_ground_truth_is_read_from_its_zip(shared):
    folder = shared / "data/scoring"
    total = score_results(folder / "total_text_results.zip", folder / "total_text_gt.zip").total
    assert (total.images, total.ground_truth) == (300, 2214)
