"""What `psenet doctor` looks at: the machine, and then the devices at work."""

import contextlib
import io
import os
import platform
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import psutil

import psenet
from psenet.configs.loader import load_detector_config
from psenet.datasets.loading.plan import Machine, plan_loading
from psenet.detection.samples import sample_bytes
from psenet.errors import InputError, Interrupted, RunError
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runs.metrics import Row, read_rows
from psenet.launcher.runtime.accelerators import accelerator, count_devices
from psenet.launcher.runtime.environment import GPU_WHEEL
from psenet.launcher.runtime.node import Work
from psenet.launcher.runtime.placement import Placement, place
from psenet.launcher.runtime.signals import StopSignals
from psenet.launcher.runtime.supervisor import Supervisor
from psenet.launcher.train import train

_GB = 2**30
#: Three checkpoints of ResNet-50 with Adam, the weights of ten epochs, and the best weights.
_RUN_BYTES = 2.2 * _GB
_DEADLINE_SECONDS = 60
#: As a share of the largest value. NVIDIA's TF32 convolutions keep only three digits.
_TOLERANCE = 0.01
_STEPS, _IMAGES_A_RANK = 6, 4
_COLLECTIVE_REMEDIES = {
    "nccl": "Run again with NCCL_DEBUG=INFO, and check that libnccl is installed. Try NCCL_P2P_DISABLE=1.",
    "gloo": "Unset GLOO_SOCKET_IFNAME or give it an interface that exists, and allow loopback connections.",
}
_DEVICE_REMEDY = "Check that this Paddle build fits the device, its driver and its libraries."


class Finding(NamedTuple):
    level: Literal["ok", "note", "FAILED"]
    subject: str
    text: str
    remedy: str = ""


def examine(device: str = "auto", nprocs: int | None = None) -> Iterator[Finding]:
    yield Finding("ok", "psenet", f"{psenet.__version__}, Python {platform.python_version()}, {platform.platform()}")
    visible = None
    try:
        visible = count_devices()
        yield from _paddle(visible)
    except InputError as error:
        yield Finding("FAILED", "Paddle", "not usable", str(error))
    machine = Machine.here()
    memory = psutil.virtual_memory().available / _GB
    yield Finding("ok", "Cores", f"{machine.cores} usable of {os.cpu_count()}, with {memory:.1f} GB of memory free")
    if sys.platform == "linux":
        yield _shared_memory(machine.shared_memory)
    yield _disk(Path.cwd())
    if visible is None:
        return

    placement = place(device, nprocs, visible=visible)
    yield _workers(placement, machine)
    if sys.platform != "linux":
        yield Finding("note", "Ranks", "Paddle runs only one rank here", "For several, use Linux or WSL 2.")
    elif nprocs is None and placement.accelerator.is_host:
        placement = place("cpu", 2)
    findings = list(_compute(placement))
    yield from findings
    if all(finding.level == "ok" for finding in findings):
        yield from _train(placement)


def _paddle(visible: dict[str, int]) -> Iterator[Finding]:
    import paddle

    with_cuda = paddle.is_compiled_with_cuda()
    build = "XPU" if paddle.is_compiled_with_xpu() else "CPU"
    if with_cuda:
        build = f"CUDA {paddle.version.cuda()}, cuDNN {paddle.version.cudnn()}"
    yield Finding("ok", "Paddle", f"{paddle.__version__}, {build} build")
    if visible:
        names = [accelerator(kind).describe(index) for kind, count in visible.items() for index in range(count)]
        yield Finding("ok", "Devices", ", ".join(names))
    elif with_cuda:
        remedy = "If there is one, check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES."
        yield Finding("note", "Devices", "CPU only: this GPU build sees no GPU", remedy)
    elif shutil.which("nvidia-smi"):
        remedy = f"To use a GPU, run `pip uninstall paddlepaddle`, and then install {GPU_WHEEL}"
        yield Finding("note", "Devices", "CPU only, though an NVIDIA driver is installed", remedy)
    else:
        yield Finding("ok", "Devices", "CPU only")
    yield _cpu_kernels()


def _cpu_kernels() -> Finding:
    from psenet.models.ops import has_fast_bfloat16
    from psenet.models.ops.cpu import library

    if version := library.version():
        return Finding("ok", "CPU kernels", f"oneDNN {version}, in float32{' and bfloat16' * has_fast_bfloat16()}")
    remedy = "A CPU is several times as fast with the wheel for x86-64 Linux, in WSL 2 too, or with an ONNX export."
    return Finding(
        "note", "CPU kernels", "plain layers, since this Paddle has no oneDNN 3 that psenet can call", remedy
    )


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


def _workers(placement: Placement, machine: Machine) -> Finding:
    """What the original's recipe would get."""
    recipe, on_gpu = load_detector_config("psenet_r50_ic15_736"), not placement.accelerator.is_host
    share = -(-recipe.data.batch_size // placement.ranks) * sample_bytes(recipe)
    plan = plan_loading("auto", machine, ranks=placement.ranks, on_gpu=on_gpu, batch_bytes=share)
    return Finding("ok", "Workers", str(plan))


def _compute(placement: Placement) -> Iterator[Finding]:
    ranks, backend, start = placement.ranks, placement.accelerator.backend, time.monotonic()
    subject = {1: "One rank", 2: "Two ranks"}.get(ranks, f"{ranks} ranks")
    remedy = f"{_COLLECTIVE_REMEDIES.get(backend, _DEVICE_REMEDY)} --nprocs 1 needs no collective."
    with StopSignals() as signals, tempfile.TemporaryDirectory(prefix="psenet-") as logs:
        try:
            supervisor = Supervisor(placement=placement, signals=signals, stall_timeout=_DEADLINE_SECONDS)
            sums, differences = zip(*supervisor.run(Work(_in_rank, Path(logs))), strict=True)
        except RunError as error:
            yield Finding("FAILED", subject, f"starting {placement}: {error}", remedy if ranks > 1 else _DEVICE_REMEDY)
            return
        if signals.received:
            raise Interrupted(f"Stopped by {signals.received}.")
    if set(sums) != {ranks * (ranks + 1) / 2}:
        yield Finding("FAILED", subject, f"all-reduce over {backend}: 1 to {ranks} added up to {sums}", remedy)
    elif ranks > 1:
        yield Finding("ok", subject, f"all-reduce over {backend} works ({time.monotonic() - start:.1f} s to start)")
    text = f"forward and backward on {placement.device} are within {np.max(differences):.0e} of NumPy's on the CPU"
    agrees = np.max(differences) < _TOLERANCE
    yield Finding("ok", "Convolution", text) if agrees else Finding("FAILED", "Convolution", text, _DEVICE_REMEDY)


def _in_rank(group: Any) -> tuple[float, float]:
    """The sum of the ranks' numbers, and how far a convolution and its gradients lie from the right ones."""
    import paddle

    group.all_reduce(total := paddle.full([1], group.rank + 1.0))
    rng = np.random.default_rng(0)
    x, weight, slopes = (rng.normal(size=shape) for shape in ((2, 32, 18, 18), (32, 32, 3, 3), (2, 32, 16, 16)))
    tensors = [paddle.to_tensor(array, "float32", stop_gradient=False) for array in (x, weight)]
    y = paddle.nn.functional.conv2d(*tensors)
    y.backward(paddle.to_tensor(slopes, "float32"))

    def patches(array: np.ndarray) -> np.ndarray:
        return np.lib.stride_tricks.sliding_window_view(array, (3, 3), axis=(2, 3))

    padded = np.pad(slopes, ((0, 0), (0, 0), (2, 2), (2, 2)))
    pairs = [
        (y, np.einsum("nchwij,kcij->nkhw", patches(x), weight)),
        (tensors[0].grad, np.einsum("nkhwij,kcij->nchw", patches(padded), weight[..., ::-1, ::-1])),
        (tensors[1].grad, np.einsum("nchwij,nkhw->kcij", patches(x), slopes)),
    ]
    differences = [np.abs(found.numpy() - right).max() / np.abs(right).max() for found, right in pairs]
    return float(total.item()), float(np.max(differences))


def _train(placement: Placement) -> Iterator[Finding]:
    """A few steps of the quick start, and the last of them again from the checkpoint in their middle."""
    batch_size = _IMAGES_A_RANK * placement.ranks
    keys = {"data.batch_size": batch_size, "data.train.length": _STEPS * batch_size, "train_cfg.epoch": 1}
    keys |= {"train_cfg.save_every": _STEPS // 2, "train_cfg.eval_every": 0}

    def run(folder: Path, resume: Path | bool) -> list[Row]:
        with contextlib.redirect_stdout(io.StringIO()):
            train(
                "quickstart",
                nprocs=placement.ranks,
                device=placement.device,
                nnodes=1,
                checkpoint=folder,
                resume=resume,
                overrides={**keys, "train_cfg.dashboards": []},
                max_restarts=0,
                stall_timeout=_DEADLINE_SECONDS,
            )
        return [row for row in read_rows(RunFolder(folder).metrics) if row["event"] == "train"]

    subject = "Training"
    with tempfile.TemporaryDirectory(prefix="psenet-") as scratch:
        try:
            whole = run(Path(scratch, "whole"), False)
            speed = statistics.median(row["images_per_second"] for row in whole)
            yield Finding("ok", subject, f"{_STEPS} steps of quickstart on {placement}, at {speed:.0f} images a second")
            subject = "Resume"
            again = run(Path(scratch, "again"), RunFolder(Path(scratch, "whole")).steps()[0])
        except (RunError, InputError) as error:
            yield Finding("FAILED", subject, str(error))
            return
    difference = abs(again[-1]["loss"] / whole[-1]["loss"] - 1)
    text = f"from step {_STEPS // 2}, the last loss {f'differs by {difference:.0e}' if difference else 'is the same'}"
    yield Finding("ok" if difference < _TOLERANCE else "FAILED", subject, text)
