import os
import shutil
import subprocess
import sys
from pathlib import Path

import paddle
import pytest

#: `make test-gpu` names a real kind of device here. It needs two of them.
DEVICE = os.environ.get("PSENET_TEST_DEVICE", "sim")


@pytest.fixture(scope="session")
def device():
    return DEVICE


@pytest.fixture(scope="session")
def variables(tmp_path_factory):
    """Those under which a command sees the devices."""
    if DEVICE != "sim":
        return {"NVIDIA_TF32_OVERRIDE": "0"}  # which would keep only three digits
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the simulated devices need Linux and g++")
    folder = tmp_path_factory.mktemp("plug-in")
    source, headers = Path(__file__).with_name("simulated.cc"), paddle.sysconfig.get_include()
    build = ["g++", "-std=c++17", "-shared", "-fPIC", f"-I{headers}", source, "-o", folder / "libsim.so", "-ldl"]
    subprocess.run(build, check=True)
    return {"CUSTOM_DEVICE_ROOT": str(folder), "FLAGS_use_stride_kernel": "0"}


@pytest.fixture
def simulated(variables):
    if DEVICE != "sim":
        pytest.skip("only a simulated device counts copies, or fails on request")
    return variables
