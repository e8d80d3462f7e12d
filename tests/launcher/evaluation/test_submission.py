import zipfile

import numpy as np
import pytest

from psenet.errors import ConfigError, DataError
from psenet.launcher.evaluation.submission import writing_results
from tests.blots import Pages, box


def test_a_zip_has_a_file_for_each_image_with_clockwise_integers(tmp_path):
    with writing_results(tmp_path / "new" / "submit.zip", Pages()) as write:
        write("imgs/a.b.JPG", [box(0.4, 1.6, 10, 5), box(0, 0, 2, 2)[::-1]])
        write("../..\\空 #1.png", [])
    with zipfile.ZipFile(tmp_path / "new" / "submit.zip") as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == {
            "res_a.b.txt": b"0,2,10,2,10,7,0,7\n0,0,2,0,2,2,0,2\n",
            "res_.._空 #1.txt": b"",
        }


def test_any_other_path_is_a_folder(tmp_path):
    with writing_results(tmp_path / "submit_ctw", Pages()) as write:
        write("a.jpg", [np.array([(0, 0), (9, 0), (9, 9), (5, 7), (0, 9)])])
    assert (tmp_path / "submit_ctw" / "res_a.txt").read_bytes() == b"0,0,9,0,9,9,5,7,0,9\n"


def test_a_failed_evaluation_keeps_the_earlier_zip(tmp_path):
    (tmp_path / "submit.zip").write_bytes(b"earlier")
    with pytest.raises(DataError), writing_results(tmp_path / "submit.zip", Pages()):
        raise DataError
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


def test_what_stands_in_the_way_is_found_before_the_first_image(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="cannot be written"), writing_results(tmp_path / "file" / "a.zip", Pages()):
        pass
    twins = Pages(names="{}/a.jpg")
    with pytest.raises(DataError, match=r"0/a\.jpg and 1/a\.jpg"), writing_results(tmp_path / "a.zip", twins):
        pass
