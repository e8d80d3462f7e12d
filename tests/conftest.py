import os

import pytest

from psenet.launcher.runtime.environment import import_paddle
from psenet.system.telemetry import OPT_OUTS
from tests.runs import ROOT, TINY, Command
from tests.servers import S3Server

SHARED = ROOT.parent / "shared"

# Short runs magnify rounding, so their scores hold only if every processor takes the same kernels and type.
# test_own_kernels.py runs some tests again without this.
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")
# Tests share the cores, so a thread that spins while it waits only holds up the one that it waits for.
os.environ.update(OMP_WAIT_POLICY="passive", KMP_BLOCKTIME="0")
os.environ.update(dict.fromkeys(OPT_OUTS.values(), "1"))  # tests import those libraries themselves
os.environ["PSENET_JOB_KEY"] = "of the tests"  # and no key file in the user's home
import_paddle()  # as the product does, with its settings for MKL


def pytest_runtest_setup(item):
    if item.get_closest_marker("shared") and not SHARED.is_dir():
        pytest.skip("needs the reference files and public data in ../shared")


@pytest.fixture(scope="session")
def shared():
    return SHARED


@pytest.fixture
def python(tmp_path):
    """Starts Python commands in the test's folder, and kills whatever they leave running."""
    started = []

    def start(*arguments, **options):
        started.append(Command(*arguments, cwd=tmp_path, **options))
        return started[-1]

    yield start
    for command in started:
        command.kill()


@pytest.fixture
def dist_train(python):
    """Starts the tiny config, saving to `run` unless told otherwise."""
    return lambda *arguments, **options: python(
        ROOT / "dist_train.py", TINY, "--checkpoint", "run", *arguments, **options
    )


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch, tmp_path):
    """The server, with this process and its commands set up for it. Tests share its bucket, and may stop it."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_server.variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws-config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws-credentials"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    if s3_server.process.poll() is not None:
        s3_server.start()
    return s3_server
