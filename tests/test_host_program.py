"""What psenet does to the program that imports it. Each test needs a process in which nothing is imported yet."""

import json
import platform
import sys

import pytest

from psenet.system.telemetry import OPT_OUTS, import_without_telemetry
from tests.runs import ROOT, TINY, linux_only

LOGGING = """
import logging, psenet
{before}
def state():
    return list(logging.root.handlers), logging.root.level, logging.root.manager.disable
found = state()
{call}
assert state() == found, state()
logging.basicConfig(format="host: %(message)s")
logging.getLogger("app").info("unasked")
logging.getLogger("app").error("heard")
logging.getLogger("paddle.base.io").error("Paddle is heard too")
"""
DETECT = "import numpy; psenet.Detector('builtin', device='cpu')(numpy.zeros((32, 32), 'uint8'))"
CONFIGURED = "logging.basicConfig(level=logging.ERROR, format='host: %(message)s')"


@pytest.mark.parametrize(
    ("before", "call"),
    [
        ("", DETECT),
        (CONFIGURED, DETECT),
        ("", "list(psenet.make_loader(lambda: [1, 2], batch_size=1, num_workers=0))"),
        ("", f"psenet.train({TINY!r}, device='cpu', stop_after=1); psenet.launch(int, device='cpu')"),
    ],
    ids=["Detector", "Detector after basicConfig", "make_loader", "train and launch"],
)
def test_its_logging_stays_as_it_was(python, before, call):
    said = python("-c", LOGGING.format(before=before, call=call)).finish()
    assert "host: heard" in said
    assert "Paddle is heard too" in said
    assert "unasked" not in said


PADDLES_OWN = """
import paddle
from paddle import nn, optimizer
def state():
    owners = paddle, paddle.Tensor, nn.functional, nn.Layer, nn.Conv2D, optimizer.Optimizer, optimizer.Adam
    return [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
found = state()
import psenet
for name in psenet.__all__:
    getattr(psenet, name)
assert state() == found
"""


def test_importing_it_changes_nothing_in_paddle(python):
    python("-c", PADDLES_OWN).finish()


IN_A_THREAD = """
import signal, sys, threading, psenet
signal.signal(signal.SIGTERM, lambda *_: print("handled"))
thread = threading.Thread(target=psenet.Detector, args=["builtin"])
thread.start()
thread.join()
assert "paddle" in sys.modules
signal.raise_signal(signal.SIGTERM)
"""


@linux_only
def test_its_signal_handlers_outlast_a_detector_that_another_thread_builds(python):
    assert python("-c", IN_A_THREAD).finish() == "handled\n"


WAITING = """
import ctypes, os, sys, psenet
del os.environ["OMP_WAIT_POLICY"], os.environ["KMP_BLOCKTIME"]
{before}
psenet.Detector("builtin")
print("waits", ctypes.CDLL(sys.modules["paddle"].base.libpaddle.__file__).kmp_get_blocktime())
"""


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="looks for Intel's OpenMP")
@pytest.mark.parametrize(
    ("before", "milliseconds"), [("", 1), ("os.environ['KMP_BLOCKTIME'] = '7'", 7), ("import paddle", 200)]
)
def test_threads_do_not_spin_unless_that_is_the_programs_choice(python, before, milliseconds):
    assert f"waits {milliseconds}\n" in python("-c", WAITING.format(before=before)).finish()


TELEMETRY = """
import json, os, sys
from pathlib import Path

for name in {names}:
    del os.environ[name]
at_import = {{}}

class Watcher:
    def find_spec(self, name, *_):
        if name in {opt_outs}:
            at_import[name] = os.environ.get({opt_outs}[name])

sys.meta_path.insert(0, Watcher())
import psenet, psenet.models.weights.hub
from psenet.launcher.runs.dashboards import Dashboards
from psenet.launcher.runs.folder import RunFolder

psenet.Detector({export!r})
Dashboards(RunFolder(Path()), ["mlflow"], 1, "id", {{}})
print(json.dumps(at_import), flush=True)
os._exit(0)  # without waiting for MLflow to set up its store
"""


def test_each_library_is_told_not_to_report_before_it_is_imported(python, tmp_path):
    for library in OPT_OUTS:
        pytest.importorskip(library)
    export = str(ROOT / "tests" / "fixtures" / "export_v1_onnx")
    script = TELEMETRY.format(names=list(OPT_OUTS.values()), opt_outs=OPT_OUTS, export=export)
    home = dict.fromkeys(("HOME", "XDG_CACHE_HOME"), str(tmp_path))
    at_import = json.loads(python("-c", script, env=home).finish().splitlines()[-1])
    assert not list(tmp_path.rglob("deviceid"))  # which ONNX Runtime makes for its reports
    assert at_import == {"huggingface_hub": "1", "mlflow": "1", "onnxruntime": "1"}


def test_mlflow_takes_that_value_and_the_users_own_wins(monkeypatch):
    switch = pytest.importorskip("mlflow.environment_variables").MLFLOW_DISABLE_TELEMETRY
    monkeypatch.delenv(switch.name)
    import_without_telemetry("mlflow")
    assert switch.get() is True
    monkeypatch.setenv(switch.name, "false")
    import_without_telemetry("mlflow")
    assert switch.get() is False
