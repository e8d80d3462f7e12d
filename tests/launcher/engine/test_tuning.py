"""The fast CPU kernels under a user's own loop or script."""

import json

import numpy as np
import paddle
import pytest

import psenet
from psenet.commands import main
from psenet.errors import ConfigError
from psenet.launcher.engine.tuning import Tuning
from psenet.launcher.runtime.accelerators import Cpu, accelerator
from psenet.models.ops import has_fast_bfloat16
from psenet.models.ops.cpu import profile
from tests.runs import column, free_port, linux_only, weights
from tests.user_tasks import convolutional, picture

pytestmark = pytest.mark.skipif(not Cpu("cpu").precisions(), reason="this Paddle has no oneDNN")

PRELUDE = """
import json, sys
import paddle
import psenet
from psenet.models.ops.cpu import profile
from tests.user_tasks import convolutional, picture

paddle.seed(0)
model = convolutional()
optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
items = [picture(index) for index in range(16)]

def step(images, labels):
    with profile.recording() as recorded:
        loss = paddle.nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    with open("seen.json", "w") as file:
        json.dump([bool(recorded.fast), "_apply_optimize" in vars(optimizer)], file)
    return loss
"""
LOOP = """
run = psenet.Run(dict(model=model, optimizer=optimizer))
for batch in run.batches(items, 4, num_workers=0):
    run.log(loss=step(*batch))
"""
NO_RUN = "step(*map(paddle.to_tensor, zip(*items)))"


@pytest.fixture(autouse=True)
def scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("psenet.launcher.runtime.placement.Placement.activate", lambda *_: None)
    monkeypatch.setattr("psenet.launcher.script._count_progress", lambda link: None)
    (tmp_path / "loop.py").write_text(PRELUDE + LOOP)
    (tmp_path / "plain.py").write_text(PRELUDE + NO_RUN)


def run_here(*options, script="loop.py"):
    return main(["run", "--debug", "--device", "cpu", *options, script])


def was_fast(folder):
    """The layers, and the optimizer."""
    return json.loads((folder / "seen.json").read_text())


def test_a_loop_computes_as_the_options_say_and_resumes_to_the_bit(tmp_path, capsys):
    first_losses = []
    for number, options in enumerate([["--no-fast-cpu"], [], ["--amp", "bfloat16"]]):
        assert run_here(*options, "--checkpoint", f"whole-{number}") == 0
        assert was_fast(tmp_path) == [number > 0] * 2
        assert ("only emulates" in capsys.readouterr().out) == (number == 2 and not has_fast_bfloat16())
        assert run_here(*options, "--checkpoint", f"broken-{number}", "--stop-after", "2") == 0
        assert run_here(*options, "--checkpoint", f"broken-{number}", "--resume") == 0
        assert weights(f"broken-{number}") == weights(f"whole-{number}")
        first_losses.append(column(f"whole-{number}", "loss")[0])
    plain, single, half = first_losses
    assert abs(single - plain) < 2e-6 < abs(half - plain) < 2e-2


@pytest.mark.parametrize(("is_fast", "precision"), [(True, "bfloat16"), (False, "float32")])
def test_auto_says_what_it_takes(monkeypatch, capsys, is_fast, precision):
    monkeypatch.setattr("psenet.models.ops.has_fast_bfloat16", lambda: is_fast)
    assert run_here("--amp", "auto", "--checkpoint", "auto", "--stop-after", "1") == 0
    assert f"Computing Sequential in {precision}" in capsys.readouterr().out
    assert run_here("--amp", precision, "--checkpoint", "named", "--stop-after", "1") == 0
    assert weights("auto") == weights("named")


def test_verify_takes_the_options(tmp_path):
    assert run_here("--verify", "--no-fast-cpu") == 0
    assert was_fast(tmp_path) == [False, False]


def test_a_script_without_a_run_is_fast_only_if_asked(tmp_path, python, capsys):
    assert run_here("--amp", "bfloat16", script="plain.py") == 0
    assert was_fast(tmp_path) == [False, False]
    assert "--amp did nothing. Add --fast-cpu" in capsys.readouterr().out
    python("-m", "psenet", "run", "--device", "cpu", "--fast-cpu", "plain.py").finish()
    assert was_fast(tmp_path) == [True, True]


def test_amp_is_refused_where_it_can_do_nothing(capsys):
    assert run_here("--amp", "bfloat16", "--no-fast-cpu") == 2
    assert "--no-fast-cpu turns them off" in capsys.readouterr().err
    with pytest.raises(ConfigError, match=r"paddle\.amp\.auto_cast"):
        Tuning(amp="auto").check(accelerator("gpu"))


@linux_only
def test_nodes_must_have_the_same_options(python):
    job = "-m", "psenet", "run", "--nnodes", 2, "--master", f"127.0.0.1:{free_port()}", "--node-timeout", 60
    python(*job, "--node-rank", 0, "loop.py")
    said = python(*job, "--node-rank", 1, "--no-fast-cpu", "loop.py").finish(2)
    assert "--fast-cpu: None, False" in said


def result_and_gradient(model, network):
    paddle.seed(1)
    result = model(paddle.to_tensor([picture(index)[0] for index in range(4)]))
    result.square().sum().backward()
    gradient = network[0].weight.grad.numpy()
    network.clear_gradients()
    return np.concatenate([result.numpy().ravel(), gradient.ravel()])


def test_closing_a_run_gives_paddle_its_layers_and_optimizers_back():
    model = convolutional()
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())
    with profile.recording() as recorded, psenet.Run({"model": model, "optimizer": optimizer}):
        result_and_gradient(model, model)
    assert recorded.fast["Convolution"] == 2
    with profile.recording() as recorded:
        result_and_gradient(model, model)
    assert not recorded.fast
    assert "_apply_optimize" not in vars(optimizer)


class Outer(paddle.nn.Layer):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, images):
        return self.network(images)


class Decorated(Outer):
    @paddle.jit.to_static(full_graph=True)
    def forward(self, images):
        return self.network(images)


WRAPPERS = {
    "to_static": paddle.jit.to_static,
    "full_graph": lambda model: paddle.jit.to_static(model, full_graph=True),
    "decorated": lambda model: Outer(Decorated(model)),
    "DataParallel": paddle.DataParallel,
}


@pytest.mark.parametrize("is_before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=list(WRAPPERS))
def test_paddles_wrappers_give_right_results(wrap, is_before):
    network = convolutional()
    network.eval()
    expected = result_and_gradient(network, network)
    model = wrap(Outer(network)) if is_before else Outer(network)
    with psenet.Run({"model": model}):
        model = model if is_before else wrap(model)
        for _ in range(2):
            np.testing.assert_allclose(result_and_gradient(model, network), expected, atol=1e-4)
