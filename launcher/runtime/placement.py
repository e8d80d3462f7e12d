"""Decides on the device, the number of ranks and the threads of each."""

import os
import sys
from dataclasses import dataclass
from typing import Literal

from psenet.errors import ConfigError
from psenet.launcher.runtime.environment import import_paddle, keep_freed_memory, requested_threads
from psenet.system.machine import usable_cores

DEVICES = ("auto", "cpu", "gpu")
_ONE_RANK_ONLY = {
    "win32": "Paddle runs only one rank on Windows. Use --nprocs 1, which uses all cores or one GPU and loads "
    "with threads; for several ranks use WSL 2 or Linux.",
    "darwin": "Paddle runs only one rank on macOS. Use --nprocs 1, which uses all cores and loads with "
    "threads; for several ranks use Linux.",
}


@dataclass(frozen=True)
class Placement:
    device: Literal["cpu", "gpu"]
    #: Over all machines, and on this one.
    ranks: int
    local_ranks: int
    #: For each rank's computation.
    threads: int

    def __str__(self) -> str:
        ranks = f"{self.ranks} {self.device.upper()} {'rank' if self.ranks == 1 else 'ranks'}"
        threads = f" with {self.threads} {'thread' if self.threads == 1 else 'threads'}"
        return ranks if self.device == "gpu" else ranks + threads + (" each" if self.ranks > 1 else "")


def launched_externally() -> bool:
    """Whether `python -m paddle.distributed.launch` has started this process as a rank."""
    return "PADDLE_TRAINER_ID" in os.environ


def check_ranks(nprocs: int | None, platform: str = sys.platform) -> None:
    if nprocs is None:
        return
    if not isinstance(nprocs, int) or nprocs < 1:
        raise ConfigError(f"--nprocs is {nprocs!r}. Set it to 1 or more, or leave it out.")
    if nprocs > 1 and platform in _ONE_RANK_ONLY:
        raise ConfigError(f"--nprocs is {nprocs}, but {_ONE_RANK_ONLY[platform]}")


def count_gpus() -> int:
    import_paddle()
    import paddle

    # A GPU build imports without a GPU, so being compiled with CUDA says nothing.
    return paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0


def gpu_capability() -> int:
    import paddle

    return int(paddle.device.cuda.get_device_capability()[0])


def place(device: str, nprocs: int | None, gpus: int, platform: str = sys.platform) -> Placement:
    check_ranks(nprocs, platform)
    if device not in DEVICES:
        raise ConfigError(f"--device is {device!r}. Set it to one of {', '.join(DEVICES)}.")
    if device == "gpu" and not gpus:
        raise ConfigError(
            "--device is gpu, but Paddle sees no GPU. Install paddlepaddle-gpu and check "
            "CUDA_VISIBLE_DEVICES, or use --device cpu. `psenet doctor` shows what is installed."
        )
    on_gpu = device != "cpu" and gpus > 0
    if launched_externally():
        ranks = int(os.environ.get("PADDLE_TRAINERS_NUM", 1))
        local_ranks = int(os.environ.get("PADDLE_LOCAL_SIZE", ranks))
        if nprocs not in (None, ranks, local_ranks):
            raise ConfigError(f"--nprocs is {nprocs}, but Paddle's launcher started {ranks} ranks. Leave it out.")
    else:
        ranks = local_ranks = nprocs or (gpus if on_gpu and platform not in _ONE_RANK_ONLY else 1)
        if on_gpu and ranks > gpus:
            raise ConfigError(
                f"--nprocs is {ranks}, but the number of visible GPUs is {gpus}. Set it to {gpus} or fewer, "
                "check CUDA_VISIBLE_DEVICES, or use --device cpu."
            )
    threads = requested_threads() or (1 if on_gpu else max(1, usable_cores() // local_ranks))
    return Placement("gpu" if on_gpu else "cpu", ranks, local_ranks, threads)


def use_device(placement: Placement) -> None:
    """Make this process compute as one rank of `placement`."""
    import_paddle()
    import cv2
    import paddle

    paddle.set_device(placement.device)  # "gpu" is the one that the launcher chose for this rank
    paddle.base.core.set_num_threads(placement.threads)
    cv2.setNumThreads(0)  # loading has workers of its own
    if placement.device == "cpu":
        keep_freed_memory()
