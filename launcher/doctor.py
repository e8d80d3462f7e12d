"""What `psenet doctor` looks at."""

import os
import platform
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import psutil

import psenet
from psenet.configs.loader import load_detector_config
from psenet.configs.schema import DataConfig
from psenet.datasets.loading.plan import Machine, plan_loading
from psenet.errors import InputError, Interrupted, RunError
from psenet.launcher.detection.samples import sample_bytes
from psenet.launcher.runtime.accelerators import Placement, count_devices, place
from psenet.launcher.runtime.node import Work
from psenet.launcher.runtime.signals import StopSignals
from psenet.launcher.runtime.supervisor import Supervisor

_GB = 2**30
#: Three generations of ResNet-50 with Adam, the weights of ten epochs, and the best weights.
_RUN_BYTES = 2.2 * _GB
_DEADLINE_SECONDS = 30


class Finding(NamedTuple):
    level: Literal["ok", "note", "FAILED"]
    subject: str
    text: str
    remedy: str = ""


def examine() -> Iterator[Finding]:
    yield Finding("ok", "psenet", f"{psenet.__version__}, Python {platform.python_version()}, {platform.platform()}")
    gpus = None
    try:
        gpus = count_devices().get("gpu", 0)
        yield from _paddle(gpus)
    except InputError as error:
        yield Finding("FAILED", "Paddle", "not usable", str(error))
    machine = Machine.here()
    memory = psutil.virtual_memory().available / _GB
    yield Finding("ok", "Cores", f"{machine.cores} usable of {os.cpu_count()}, with {memory:.1f} GB of memory free")
    if sys.platform == "linux":
        yield _shared_memory(machine.shared_memory)
    yield _disk(Path.cwd())

    placement = place("auto", None, visible={"gpu": gpus or 0})
    share = -(-DataConfig.batch_size // placement.ranks) * sample_bytes(load_detector_config("psenet_r50_ic15_736"))
    plan = plan_loading("auto", machine, ranks=placement.ranks, on_gpu=bool(gpus), batch_bytes=share)
    yield Finding("ok", "Workers", str(plan))
    if sys.platform != "linux":
        yield Finding("note", "Ranks", "Paddle runs only one rank here", "For several, use Linux or WSL 2.")
    elif gpus is not None:
        yield _two_ranks(place("gpu" if gpus > 1 else "cpu", 2))


def _paddle(gpus: int) -> Iterator[Finding]:
    import paddle

    with_cuda = paddle.is_compiled_with_cuda()
    yield Finding(
        "ok", "Paddle", f"{paddle.__version__}, {f'CUDA {paddle.version.cuda()}' if with_cuda else 'CPU'} build"
    )
    if gpus:
        yield Finding("ok", "Devices", ", ".join(paddle.device.cuda.get_device_name(n) for n in range(gpus)))
    elif with_cuda:
        remedy = "If there is one, check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES."
        yield Finding("note", "Devices", "CPU only: this GPU build sees no GPU", remedy)
    elif shutil.which("nvidia-smi"):
        remedy = "To use a GPU, run `pip uninstall paddlepaddle` and then `pip install paddlepaddle-gpu`."
        yield Finding("note", "Devices", "CPU only, though an NVIDIA driver is installed", remedy)
    else:
        yield Finding("ok", "Devices", "CPU only")


def _shared_memory(free: int | None) -> Finding:
    remedy = "Loading works all the same, but is faster with more. In Docker, use --shm-size=8g."
    if free is None:
        return Finding("note", "Shared memory", "/dev/shm cannot be written", remedy)
    text = f"{free / 2**20:,.0f} MB free in /dev/shm"
    return Finding("ok", "Shared memory", text) if free >= _GB else Finding("note", "Shared memory", text, remedy)


def _disk(folder: Path) -> Finding:
    free = shutil.disk_usage(folder).free
    text = f"{free / _GB:,.1f} GB free in {folder}"
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return Finding("note", "Disk", f"{text}, which cannot be written ({error.strerror})", "Use --checkpoint DIR.")
    if free < _RUN_BYTES:
        return Finding("note", "Disk", text, "A ResNet-50 run needs 2.2 GB. Free some, or use --checkpoint DIR.")
    return Finding("ok", "Disk", text)


def _two_ranks(placement: Placement) -> Finding:
    backend, start = "NCCL" if placement.device == "gpu" else "gloo", time.monotonic()
    with StopSignals() as signals:
        try:
            sums = Supervisor(placement=placement, signals=signals, stall_timeout=_DEADLINE_SECONDS).run(Work(_add_up))
            problem = "" if sums == [3.0, 3.0] else f"1 + 2 gave {sums}"
        except RunError as error:
            problem = str(error)
        if signals.received:
            raise Interrupted(f"Stopped by {signals.received}.")
    if not problem:
        return Finding(
            "ok", "Two ranks", f"all-reduce over {backend} works ({time.monotonic() - start:.1f} s to start)"
        )
    remedy = {
        "NCCL": "Run again with NCCL_DEBUG=INFO, and check that libnccl is installed. Try NCCL_P2P_DISABLE=1.",
        "gloo": "Unset GLOO_SOCKET_IFNAME or give it an interface that exists, and allow loopback connections.",
    }[backend]
    return Finding(
        "FAILED", "Two ranks", f"all-reduce over {backend}: {problem}", f"{remedy} --nprocs 1 needs neither."
    )


def _add_up(group: Any) -> float:
    import paddle

    group.all_reduce(total := paddle.full([1], group.rank + 1.0))
    return float(total.item())
