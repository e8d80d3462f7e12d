import shutil
import struct
import sys

import pytest

from psenet.datasets.images import decode_image
from psenet.launcher.commands import main
from psenet.launcher.runs.dashboards import MAX_STEPS, Dashboards
from psenet.launcher.runs.folder import RunFolder
from tests.runs import column, train_here

VALIDATED = ("data.val.type=GeneratedText", "data.val.length=2", "train_cfg.eval_every=1")


def read_tensorboard(folder):
    """(tag, step, value) in the files' order."""
    from tensorboardX.proto.event_pb2 import Event

    for path in (folder / "dashboards").glob("events.out.tfevents.*"):
        for event in map(Event.FromString, records(path.read_bytes(), checksum_size=4)):
            for value in event.summary.value:
                yield value.tag, event.step, value.image.encoded_image_string or value.simple_value


def read_visualdl(folder):
    from visualdl.proto.record_pb2 import Record

    for path in (folder / "dashboards").glob("vdlrecords.*"):
        for record in map(Record.FromString, records(path.read_bytes(), checksum_size=0)):
            for value in record.values:
                yield value.tag, value.id, value.image.encoded_image_string or value.value


def records(data, checksum_size):
    while data:
        start = 8 + checksum_size
        end = start + struct.unpack("<Q", data[:8])[0]
        yield data[start:end]
        data = data[end + checksum_size :]


@pytest.mark.parametrize(
    ("name", "library", "read"),
    [("tensorboard", "tensorboardX", read_tensorboard), ("visualdl", "visualdl", read_visualdl)],
)
def test_a_resume_that_repeats_steps_shows_each_step_and_each_picture_once(tmp_path, name, library, read):
    pytest.importorskip(library)
    run, options = tmp_path / "运行", (*VALIDATED, f"train_cfg.dashboards=[{name}]")
    train_here(run, *options, stop_after=8)
    # As after a crash that came before the checkpoint of step 8 was on the disk.
    shutil.rmtree(RunFolder(run).steps()[-1])
    for path in run.glob("checkpoint.*"):
        path.unlink()
    assert "Resuming after step 4" in train_here(run, *options, resume=True)

    def series(wanted):
        return [(step, value) for tag, step, value in read(run) if tag == wanted]

    assert [step for step, _ in series("train/loss")] == list(range(1, 13))
    assert [loss for _, loss in series("train/loss")] == pytest.approx(column(run, "loss"))
    assert [step for step, _ in series("val/hmean")] == [step for step, _ in series("val/sample_2")] == [4, 8, 12]
    picture = decode_image(series("val/sample_2")[0][1], "sample").astype(int)
    assert (abs(picture - (255, 59, 78)).max(axis=2) < 50).sum() > 50, "misses are outlined in red"


def test_a_long_run_shows_every_nth_step(tmp_path):
    pytest.importorskip("tensorboardX")
    dashboards = Dashboards(RunFolder(tmp_path), ["tensorboard"], 60 * MAX_STEPS, "id", {})
    for step in range(1, 200):
        dashboards.add({"event": "train", "step": step, "loss": 1.0, "time": 0})
    dashboards.close()
    assert [step for _, step, _ in read_tensorboard(tmp_path)] == [60, 120, 180]


def test_a_library_that_is_broken_is_reported_once_and_training_goes_on(tmp_path, monkeypatch):
    (tmp_path / "visualdl.py").write_text("raise TypeError('Descriptors cannot be created directly')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "visualdl", raising=False)
    said = train_here(tmp_path / "run", *VALIDATED, "train_cfg.dashboards=[visualdl]", "train_cfg.epoch=1")
    assert said.count("without the visualdl log, which failed: TypeError: Descriptors") == 1
    assert said.endswith("finished")


def test_without_the_libraries_nothing_is_said_or_written(tmp_path, monkeypatch):
    for library in ("tensorboardX", "visualdl"):
        monkeypatch.setitem(sys.modules, library, None)
    dashboards = Dashboards(RunFolder(tmp_path), ["tensorboard", "visualdl"], 1, "id", {})
    dashboards.add({"event": "train", "step": 1, "loss": 1.0, "time": 0})
    dashboards.close()
    assert not any(tmp_path.iterdir())


def test_overwriting_leaves_nothing_of_the_old_run_to_look_at(tmp_path):
    pytest.importorskip("tensorboardX")
    train_here(tmp_path, *VALIDATED, "train_cfg.dashboards=[tensorboard]", "train_cfg.epoch=1")
    main(["report", str(tmp_path)])
    names = {"review.json", "report.html", "dashboards"}
    assert names <= {path.name for path in tmp_path.iterdir()}
    train_here(tmp_path, overwrite=True, stop_after=1)
    assert not names & {path.name for path in tmp_path.iterdir()}
