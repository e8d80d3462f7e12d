"""The device path on two simulated devices, or with `make test-gpu` on real ones."""

import json
import re

import numpy as np
import pytest

from benchmarks.processes import wait_for
from psenet.datasets.images import encode_png
from psenet.datasets.sources.generated import GeneratedText
from tests.runs import ROOT, column, rows, survive_deaths, train_here, weights
from tests.user_tasks import write_config

RUN, TRAINED = (ROOT / "tests" / "fixtures" / name for name in ("run_v1", "export_v1_paddle"))
OPTIONS = (
    "train_cfg.accumulate=2",
    "train_cfg.ema=0.9",
    "train_cfg.sync_bn=True",
    "data.val={type: GeneratedText, length: 3}",
)


def task(folder, kind, *, epoch=1, **arguments):
    config = {"task": {"type": f"tests.devices.tasks:{kind}", **arguments}, "data": {"batch_size": 6, "num_workers": 1}}
    (folder / "task.json").write_text(json.dumps(config | {"train_cfg": {"epoch": epoch, "dashboards": []}}))
    return ROOT / "dist_train.py", "task.json"


def test_a_run_that_is_stopped_resumed_and_killed_has_the_losses_of_two_cpu_ranks(
    tmp_path, dist_train, device, variables
):
    train_here(
        tmp_path / "start", *OPTIONS, "train_cfg.epoch=2", stop_after=1
    )  # each device draws its own first weights
    options = ("--resume", "start", "--nprocs", "2", "-o", "data.num_workers=1")
    on_cpus = dist_train(*options, "--device", "cpu", "--checkpoint", "cpu")
    said = dist_train(*options, "--device", device, "--stop-after", "3", env=variables).finish()
    assert f"Using 2 {device.upper()} ranks." in said

    command = dist_train(*options, "--device", device, env=variables)
    wait_for(lambda: command.process.poll() is not None or len(rows(tmp_path / "run")) > 3)
    command.ranks()[1].kill()
    assert re.search(r"(?s)Rank 1 was killed by SIGKILL.*Restarting from step", command.finish())
    on_cpus.finish()
    assert column(tmp_path / "run", "step") == list(range(1, 9))
    assert column(tmp_path / "run", "loss") == pytest.approx(column(tmp_path / "cpu", "loss"), abs=1e-4)
    assert column(tmp_path / "run", "images", "eval") == [3]


def test_shards_have_the_same_bits_on_one_device_and_on_two(tmp_path, python, device, variables):
    options = ("--device", device, "-o", "data.shards=3", "train_cfg.epoch=1")
    train = (ROOT / "dist_train.py", write_config(tmp_path, "Bare"), *options, "train_cfg.best=-loss")
    for command in [python(*train, "--nprocs", ranks, "--checkpoint", ranks, env=variables) for ranks in "12"]:
        command.finish()
    assert column(tmp_path / "2", "grad_norm") == column(tmp_path / "1", "grad_norm")
    assert weights(tmp_path / "2") == weights(tmp_path / "1")


LOGITS = """
import sys
from pathlib import Path
import numpy as np
from psenet.datasets.images import read_image
from psenet.commands import main
from psenet.detection.inference.loading import load_model

run, device = sys.argv[1:]
assert main(["export", run, "export"]) == 0
for name, path, place in (("run", run, device), ("export", "export", device), ("cpu", run, "cpu")):
    model = load_model(Path(path))
    np.save(name, model.predictor(model.place(place)).logits(read_image("a.png")).main.maps)
"""


def test_evaluate_predict_and_export_give_what_the_cpu_does(tmp_path, python, device, variables):
    (tmp_path / "a.png").write_bytes(encode_png(GeneratedText("val")[0].image))

    def results(*arguments, on_device=()):
        places = (("cpu",), (device, *on_device))
        commands = [python("-m", "psenet", *arguments, "--json", "--device", *on, env=variables) for on in places]
        return [json.loads(re.search(r"^\{.*", command.finish(), re.M)[0]) for command in commands]

    options = ("-o", "data.val.length=3", "--split", "val")
    wanted, found = results("evaluate", TRAINED, *options, on_device=("--nprocs", "2"))
    assert found == wanted
    assert wanted["hmean"] > 0.5

    wanted, found = ([word["polygon"] for word in one["detections"]] for one in results("predict", TRAINED, "a.png"))
    assert wanted
    np.testing.assert_allclose(found, wanted, atol=1)

    python("-c", LOGITS, RUN, device, env=variables).finish()
    wanted = np.load(tmp_path / "cpu.npy")
    for name in ("run", "export"):
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), wanted, atol=1e-4 * np.abs(wanted).max())


DB = ["model.type=DBNet", "model.detection_head={in_channels: 16, loss_probability: {type: BCELoss}}"]


@pytest.mark.parametrize(
    ("kind", "arguments", "options", "writes"),
    [
        (
            "CountingDetector",
            {
                "overrides": [
                    f"model.detection_head.{key}_weight=0.2" for key in ("loss_kernel.gap", "loss_text.presence")
                ]
            },
            ("-o", "train_cfg.accumulate=3", "train_cfg.ema=0.9", "train_cfg.sync_bn=True", "train_cfg.clip_grad=0.01"),
            0,
        ),
        ("CountingDetector", {"overrides": DB}, ("--nprocs", "1", "-o", "train_cfg.optimizer=SGD"), 0),
        ("CountingTask", {"copies": 2}, ("--nprocs", "1", "-o", "train_cfg.optimizer=Muon"), 2),
    ],
    ids=["PSENet", "DBNet", "a task that makes two copies itself"],
)
def test_batches_are_prefetched_and_a_step_waits_only_for_one_read(
    tmp_path, python, simulated, kind, arguments, options, writes
):
    python(*task(tmp_path, kind, **arguments), "--checkpoint", "run", *options, env=simulated).finish()
    run = tmp_path / "run"
    assert np.diff(column(run, "reads"))[-3:] == pytest.approx([1, 1, 1], abs=1e-3)
    assert np.diff(column(run, "writes"))[-1] == pytest.approx(writes, abs=1e-3)  # the first steps copy constants
    assert column(run, "prefetched")[-4:] == pytest.approx([1] * 4)


EVERY_WAY_IN = """
import sys
import paddle
import psenet
from psenet.commands import main
from psenet.errors import InputError

config, model = sys.argv[1:]
commands = [("train", config), ("run", "script.py"), ("doctor",), ("evaluate", model), ("predict", model, "a.png")]
for name, *rest in commands:
    ranks = () if name == "predict" else ("--nprocs", "1")
    print("EXIT", main([name, "--device", "sim", *ranks, *rest]))
paddle.set_device("sim")
for start in (lambda: psenet.Detector(model, device="sim"), lambda: psenet.Run({})):
    try:
        start()
    except InputError as error:
        print(error, "EXIT", error.exit_code)
"""


def test_a_device_that_gives_zeros_is_refused_on_every_way_in(tmp_path, python, simulated):
    (tmp_path / "a.png").write_bytes(encode_png(GeneratedText("val")[0].image))
    (tmp_path / "script.py").write_text("print('It went on')")
    variables = simulated | {"SIM_LACKS_KERNELS": "1", "PYTHONUNBUFFERED": "1"}
    output = python("-c", EVERY_WAY_IN, write_config(tmp_path, "Bare"), RUN, env=variables).finish()
    refusal = r"cannot compute on this SIM: 2 \* \(1 \+ 2 \+ 3\) gave 0\nUse --device cpu, or install .*\s+EXIT 2"
    assert len(re.findall(refusal, output)) == 7, output
    assert not re.search("Traceback|Restarting|It went on", output)


def test_a_gradient_that_arrives_in_pieces_is_summed_whole(tmp_path, python, device, variables):
    options = (*task(tmp_path, "Recomputed"), "--nprocs", "2", "-o", "train_cfg.optimizer=SGD", "train_cfg.lr=0.1")
    for command in [python(*options, "--device", on, "--checkpoint", on, env=variables) for on in ("cpu", device)]:
        command.finish()
    for key in ("loss", "grad_norm"):
        assert column(tmp_path / device, key) == pytest.approx(column(tmp_path / "cpu", key), abs=1e-4)


def test_running_out_of_device_memory_names_the_rank_and_spends_no_restart(tmp_path, python, simulated):
    output = python(*task(tmp_path, "Failing", fault="exhaust"), env=simulated).finish(1)
    assert re.search(
        r"Rank 1 ran out of memory on its device\. Raise train_cfg.accumulate, or lower data.batch_size", output
    )
    assert "Restarting" not in output


def test_an_error_of_the_local_device_blames_no_peer(tmp_path, python, simulated):
    output = python(*task(tmp_path, "Failing", fault="break"), "--max-restarts", "0", env=simulated).finish(1)
    assert "Rank 1 failed while computing step 1" in output
    assert not re.search("Rank 0|lost contact", output)


def test_doctor_trains_on_the_devices_and_passes_on_paddles_warning(python, device, variables):
    output = python(
        "-m", "psenet", "doctor", "--device", device, "--nprocs", "2", env=variables | {"SIM_WARNS": "1"}
    ).finish()
    assert re.findall(r"^ok +(.+?)  ", output, re.M)[-4:] == ["Two ranks", "Convolution", "Training", "Resume"]
    assert "images a second" in output
    assert ("is not compatible with Paddle" in output) == (device == "sim")
    assert "Please NOTE" not in output


def test_a_death_at_any_point_of_a_step_changes_no_bit(tmp_path, python, device, variables):
    survive_deaths(python, tmp_path, device, variables)
