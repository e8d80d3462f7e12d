"""A user's own task gets all that the detector does."""

import json
import re
from pathlib import Path

import numpy as np
import paddle
import pytest

import psenet
from psenet.commands import main
from psenet.errors import CheckpointError, ConfigError, DataError, InputError
from psenet.launcher.runs.metrics import read_rows
from psenet.models.weights.files import read_weights
from tests import user_tasks
from tests.runs import ROOT, column, linux_only, manifest, rows, train_here, weights
from tests.user_tasks import LENGTHS, config, point, write_config

EVERYTHING = ("train_cfg.ema=0.9", "train_cfg.accumulate=2", "train_cfg.optimizer=AdamW", "train_cfg.schedule=cosine")


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stored(folder):
    return [Path(folder, name).read_bytes() for name in ("checkpoint.pdparams", "checkpoint.pdopt", "best.pdparams")]


@pytest.mark.parametrize("kind", ["Points", "OwnHooks"])
def test_a_resume_in_mid_epoch_is_exact(kind):
    train_here("whole", *EVERYTHING, config=config(kind))
    for step in (1, 5, 7, None):
        train_here("broken", *EVERYTHING, config=config(kind), resume=True, stop_after=step)
    assert stored("broken") == stored("whole")
    assert column("broken", "loss") == column("whole", "loss")
    slots = {key.partition("/")[2] for key in read_weights(Path("whole/checkpoint.pdopt"))}
    assert ("mean_square" in slots) == (kind == "OwnHooks")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_task_with_common_habits_trains_on_its_own_split_and_in_train_mode(tmp_path, python, workers):
    options = ("train_cfg.best=-loss", f"data.num_workers={workers}")
    python(ROOT / "dist_train.py", write_config(tmp_path, "Habits", sizes=[1]), "-o", *options).finish()
    calls = [json.loads(line) for line in Path("journal").read_text().splitlines()]
    trained, validated = ([call for call in calls if call["training"] is mode] for mode in (True, False))
    assert len(trained) == 15
    assert {call["touched"] for call in trained} == {1}
    items = [{item for call in side for item in call["items"]} for side in (trained, validated)]
    assert (len(items[0]), len(items[1]), items[0] & items[1]) == (30, 10, set())


def test_parameter_groups_resume_exactly_and_a_tuple_is_a_list_from_the_start():
    habits = config("Habits", sizes=(1, 2))
    train_here("whole", "train_cfg.best=-loss", config=habits)
    train_here("broken", "train_cfg.best=-loss", config=habits, stop_after=3)
    train_here("broken", config=None, resume=True)
    assert stored("broken") == stored("whole")
    slots = read_weights(Path("whole/checkpoint.pdopt"))
    assert slots["0.bias/beta1_pow_acc"] == pytest.approx(0.5**16)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("stream", "is a stream. Set train_cfg.max_steps"),
        ("LBFGS", "LBFGS that cannot be used"),
        ({1: "a"}, "task.fault is {1: 'a'}, which cannot be saved"),
        (np.ones(2), "task.fault is array"),
    ],
)
def test_what_cannot_be_resumed_is_refused(fault, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        train_here("run", "train_cfg.best=-loss", config=config("Misfit", fault=fault))


def test_a_tasks_data_is_told_by_its_content_and_not_by_its_place(tmp_path):
    Path("here").mkdir()
    for index in range(12):
        Path("here", str(index)).write_text(str(index))
    train_here("run", config=config("Files", root="here"), stop_after=1)
    Path("here").rename("there")
    assert "training data" not in train_here("run", "task.root=there", config=None, resume=True, stop_after=2)
    Path("there/3").write_text("99")
    with pytest.raises(DataError, match="in a sample of its items"):
        train_here("run", config=None, resume=True)
    assert "The run as it was is kept" in train_here("run", config=None, resume=True, reload_data=True)


def test_a_mistyped_best_at_a_resume_costs_no_step_and_no_weights():
    train_here("run", config=config(), stop_after=6)
    before = stored("run")
    with pytest.raises(ConfigError, match="best is '-eror'"):
        train_here("run", "train_cfg.best=-eror", config=config(), resume=True)
    assert stored("run") == before


def test_a_resume_takes_a_required_key_from_the_stored_options():
    incomplete = config() | {"train_cfg": {"dashboards": [], "eval_every": 0}}
    train_here("run", "train_cfg.epoch=1", config=incomplete, stop_after=1)
    assert "Finished after 5 steps" in train_here("run", config=incomplete, resume=True)


def test_a_parameter_with_no_gradient_is_left_alone_even_by_weight_decay():
    train_here("run", *EVERYTHING, config=config(), stop_after=1)
    first = read_weights(Path("run/checkpoint.pdparams"))
    train_here("run", config=config(), resume=True)
    last = read_weights(Path("run/checkpoint.pdparams"))
    assert {key for key in first if np.array_equal(first[key], last[key])} == {"idle.weight", "idle.bias"}


@linux_only
@pytest.mark.parametrize("fault", ["exit", "hang"])
def test_ranks_with_workers_and_an_lmdb_survive_a_fault_bit_for_bit(tmp_path, python, fault):
    name = write_config(tmp_path, path=user_tasks.write_points(tmp_path / "points"), global_noise=True)
    options = (ROOT / "dist_train.py", name, "--nprocs", "2", "-o", *EVERYTHING, "data.batch_size=10")
    whole = python(*options, "data.num_workers=2", "--checkpoint", "whole")
    broken = python(
        *options, "data.num_workers=1", f"task.fault={fault}", "--checkpoint", "run", "--stall-timeout", "6"
    )
    assert re.search(
        rf"Rank \d {'exited with code 3' if fault == 'exit' else 'is stuck'} while computing step 4", broken.finish()
    )
    assert "Restarting from step 3" in broken.output
    whole.finish()
    assert stored("run") == stored("whole")


@linux_only
def test_uneven_shares_on_three_ranks_train_and_validate_as_one_rank_does(tmp_path, python):
    name, options = write_config(tmp_path, dropout=0, batch_norm=False), ("data.batch_size=7", "train_cfg.accumulate=2")
    python(ROOT / "dist_train.py", name, "--nprocs", "3", "--checkpoint", "three", "-o", *options).finish()
    train_here("one", *options, config=name)
    for key, event in (("loss", "train"), ("label", "train"), ("grad_norm", "train"), ("error", "eval")):
        assert column("three", key, event) == pytest.approx(column("one", key, event), abs=1e-5)
    held_out = [point(index)[0][0] for index in range(LENGTHS["train"], sum(LENGTHS.values()))]
    assert column("three", "feature", "eval") == pytest.approx([np.mean(held_out)] * 3, abs=1e-6)


def test_the_best_weights_are_those_of_the_lowest_error_and_paddle_loads_them():
    said = train_here("run", "train_cfg.epoch=6", "train_cfg.lr=0.3", config=config(batch_norm=False))
    errors, best = column("run", "error", "eval"), json.loads(Path("run/best.json").read_text())
    assert len(set(errors)) > 1
    assert (best["metric"], best["value"]) == ("-error", min(errors))
    assert re.search(r"Loss: \d\.\d{3} \| label: \d\.\d{3}\n", said)
    assert "val split: error " in said

    task = user_tasks.Points()
    model = task.build_model()
    model.set_state_dict(paddle.load("run/best.pdparams"))
    model.eval()
    batch = [paddle.to_tensor(part) for part in task.collate(task.build_dataset("val"))]
    assert task.evaluate(model, batch)["error"].item() == pytest.approx(min(errors))


def test_without_evaluate_the_validation_loss_chooses_and_the_report_has_its_curves():
    train_here("run", "train_cfg.best=None", config=config("Bare"))
    assert json.loads(Path("run/best.json").read_text())["value"] == min(column("run", "loss", "eval"))
    assert main(["report", "run"]) == 0
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert page.count("<svg") >= 3
    assert "hmean" not in page.lower()
    assert main(["predict", "run", "run/report.html"]) == 2


def test_patience_ends_a_run_at_the_same_step_however_it_was_broken():
    options = ("train_cfg.epoch=50", "train_cfg.best=flat", "train_cfg.patience=2")
    assert "early" in train_here("whole", *options, config=config())
    for step in (7, 10, None):
        train_here("broken", *options, config=config(), resume=True, stop_after=step)
    assert manifest("whole")["step"] == manifest("broken")["step"] == 15
    assert weights("whole") == weights("broken")
    assert "already finished, after 15 steps. To go on, raise train_cfg.patience" in train_here(
        "whole", config=config(), resume=True
    )
    train_here("whole", "train_cfg.patience=3", config=config(), resume=True)
    assert manifest("whole")["step"] == 20


def test_the_class_itself_will_do_and_callbacks_get_every_row(capsys):
    settings = config()
    settings["task"]["type"] = user_tasks.Points
    settings["train_cfg"]["callbacks"] = [user_tasks.failing, "tests.user_tasks:journal"]
    assert not psenet.train(settings, checkpoint="run", stop_after=2).finished
    capsys.readouterr()
    result = psenet.train(resume="run")
    assert [json.loads(line) for line in Path("journal").read_text().splitlines()] == [
        *read_rows(Path("run/metrics.jsonl"))
    ]
    assert (result.finished, result.metrics) == (True, {"val": rows("run", "eval")[-1]})
    said = capsys.readouterr().out
    assert said.count("ValueError: the callback's own mistake") == 1
    assert re.search(r"Traceback \(most recent call last\):\n +File \S+user_tasks.py", said)


def test_pretrain_serves_a_task_and_another_width_is_refused_at_a_resume():
    train_here("first", config=config(), stop_after=2)
    assert "Loaded 12 of 12 tensors" in train_here("second", "train_cfg.pretrain=first", config=config(), stop_after=1)
    with pytest.raises(CheckpointError, match=r"model has changed: task\.width was saved as None and is now 4"):
        train_here("first", "task.width=4", config=config(), resume=True)


@pytest.mark.parametrize(
    ("override", "kind", "message"),
    [
        ("task.type=nowhere:Task", ConfigError, "task.type: importing nowhere:Task raised ModuleNotFoundError"),
        ("task.type=tests.user_tasks:Network", ConfigError, "not a subclass of psenet.Task"),
        ("task.type=tests.user_tasks:point", ConfigError, "not a subclass of psenet.Task"),
        ("task.type=tests.user_tasks:Unfinished", ConfigError, "lacks build_dataset, loss"),
        ("task.type=Points", ConfigError, "module:name"),
        ("task.widht=3", ConfigError, "Did you mean task.width?"),
        ("task.width=many", InputError, "in build_model"),
        ("task.fault=vector", ConfigError, "Points.loss: 'loss' has the shape [6"),
        ("task.fault=number", ConfigError, "Points.loss returned a float. Return a tensor"),
        ("task.fault=no loss", ConfigError, "returned the keys ['error']"),
        ("task.fault=lr", ConfigError, "the key 'lr', which metrics.jsonl cannot take"),
        ("task.fault=ragged", DataError, "is (an array of shape (3,), int)"),
        ("train_cfg.best=accuracy", ConfigError, "does not return. Set train_cfg.best to one of error, feature, flat"),
        ("train_cfg.callbacks=nowhere:f", ConfigError, "train_cfg.callbacks: importing nowhere:f"),
        ("train_cfg.epoch=auto", ConfigError, "a whole number of 1 or more."),
        ("model.backbone.type=tiny", ConfigError, "model belongs to a text detector"),
        ("data.batch_size=31", DataError, "only 30 samples"),
    ],
)
def test_a_mistake_is_named_before_anything_is_trained(override, kind, message):
    with pytest.raises(kind, match=re.escape(message)):
        train_here("run", override, config=config())
    assert not rows("run")


def test_a_mistake_met_in_a_rank_spends_no_restart_and_an_exception_shows_the_users_frames(tmp_path, python):
    start = (ROOT / "dist_train.py", write_config(tmp_path), "--max-restarts", "1", "--checkpoint")
    ragged = python(*start, "a", "-o", "task.fault=ragged", "data.num_workers=1")
    raising = python(*start, "b", "-o", "task.fault=raise")
    assert not re.search("Restarting|Traceback", ragged.finish(2))
    assert re.search(
        r"step 1:\nTraceback \(most recent call last\):\n +File \S+user_tasks.py.* in loss\n", raising.finish(1)
    )


SCRIPT = """
import psenet
from tests import user_tasks

class Mine(user_tasks.Bare):
    pass

def main():
    psenet.train({"task": {"type": Mine}, "train_cfg": {"epoch": 1}}, checkpoint="run")
"""


def test_a_task_in_a_script_needs_the_main_guard(tmp_path, python):
    (tmp_path / "bare.py").write_text(SCRIPT + "main()\n")
    bare = python("bare.py")
    bare.finish(1)
    prompt = python("-c", SCRIPT + "main()\n")
    assert re.search(r'ConfigError: \S*bare.py:10: .*Put this line under `if __name__ == "__main__":`', bare.finish(1))
    assert "Move it to a module" in prompt.finish(1)
    assert not (tmp_path / "run").exists()


def test_a_local_class_is_refused():
    class Local(user_tasks.Bare):
        pass

    with pytest.raises(ConfigError, match="Define it at the top of a module"):
        psenet.load_config({"task": {"type": Local}, "train_cfg": {"epoch": 1}})


def test_a_stream_trains_for_max_steps_validates_every_few_and_resumes_exactly():
    options = ("train_cfg.epoch=None", "train_cfg.max_steps=12", "train_cfg.eval_steps=5", "train_cfg.accumulate=2")
    train_here("whole", *options, config=config("Streamed"))
    for step in (3, 5, 10, None):
        train_here("broken", *options, config=config("Streamed"), resume=True, stop_after=step)
    assert stored("broken") == stored("whole")
    assert column("broken", "step", "eval") == column("whole", "step", "eval") == [5, 10, 12]
    assert column("broken", "epoch") == [1] * 5 + [2] * 5 + [3] * 2
    held_out = [point(index)[0][0] for index in range(LENGTHS["train"], sum(LENGTHS.values()))]
    assert column("whole", "feature", "eval") == pytest.approx([np.mean(held_out)] * 3, abs=1e-6)


@pytest.mark.parametrize("scheduler", ["OneCycleLR", "ReduceOnPlateau"])
def test_all_that_a_demanding_task_changes_is_trained_and_saved(scheduler):
    demanding = config("Demanding", scheduler=scheduler)
    demanding["train_cfg"]["best"] = "flat"
    train_here("whole", config=demanding)
    for step in (1, 7, None):
        train_here("broken", config=demanding, resume=True, stop_after=step)
    assert stored("broken") == stored("whole")
    rates = column("broken", "lr")
    assert rates == column("whole", "lr")
    assert rates[-1] < rates[4] / 2
    assert column("broken", "calls", "eval") == [5, 10, 15]
    slots = read_weights(Path("broken/checkpoint.pdopt"))
    assert slots["parameter 0/value"] != 1
    assert slots["layers.0.weight/beta1_pow_acc"] == pytest.approx(0.9**13)


@linux_only
def test_two_ranks_train_an_unfrozen_layer_and_an_extra_parameter_as_one_rank_does(tmp_path, python):
    name = write_config(tmp_path, "Demanding", scheduler="OneCycleLR")
    python(ROOT / "dist_train.py", name, "--nprocs", "2", "--checkpoint", "two").finish()
    train_here("one", config=name)
    assert column("two", "loss") == pytest.approx(column("one", "loss"), abs=1e-4)


def test_verify_passes_a_sound_task_and_leaves_no_run(tmp_path):
    assert "Verified: after 8 steps" in train_here("run", *EVERYTHING, config=config(), verify=True)
    assert not list(tmp_path.iterdir())
