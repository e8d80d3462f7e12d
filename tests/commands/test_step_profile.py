"""What `psenet doctor CONFIG` says of a model."""

import re

import pytest

from psenet.commands import main
from psenet.models.ops.cpu import library
from tests import user_tasks
from tests.runs import TINY

pytestmark = pytest.mark.skipif(not library.version(), reason="this Paddle has no oneDNN")


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    """It leaves out the findings about the machine, which start processes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("psenet.commands.checkup.examine", lambda *_: ())
    monkeypatch.setattr("psenet.launcher.runtime.placement.Placement.activate", lambda *_: None)

    def run(*arguments, code=0):
        assert main(["doctor", *arguments]) == code
        return "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("is_stream", [False, True])
def test_it_counts_the_fast_operations_and_names_what_is_in_the_way(tmp_path, doctor, is_stream):
    config = user_tasks.write_config(tmp_path, "Pictures", has_hook=True, is_stream=is_stream)
    said = doctor(config, "-o", "train_cfg.schedule=constant")
    assert "convolution (2)" in said
    assert "ReLU, because of a hook" in said
    of_pass, of_step = map(int, re.search(r"take (\d+)% of the forward .* and (\d+)% of the step", said).groups())
    assert 0 <= of_step <= of_pass <= 100
    assert [path.name for path in tmp_path.iterdir()] == [config]


def test_a_detector_runs_as_a_whole_and_each_pass_counts(doctor):
    def convolutions(*overrides):
        said = doctor(TINY, "-o", "data.batch_size=2", *overrides)
        assert "Not as a whole" not in said
        return int(re.search(r"convolution \((\d+)\)", said)[1])

    assert convolutions("train_cfg.accumulate=2") == 2 * convolutions()


def test_it_says_why_nothing_is_fast(tmp_path, doctor):
    assert "too small to gain" in doctor(user_tasks.write_config(tmp_path, "Bare"))
    assert "fast_cpu is False" in doctor("task.json", "-o", "train_cfg.fast_cpu=False")


def test_bad_input_gets_a_clear_error(tmp_path, doctor):
    assert "Give one" in doctor("-o", "data.batch_size=2", code=2)
    assert "the task's own mistake" in doctor(user_tasks.write_config(tmp_path, fault="raise"), code=2)
