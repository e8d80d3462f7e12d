"""The settings that must be in place before Paddle is imported, and an import that makes no noise."""

import contextlib
import ctypes
import gc
import importlib.util
import logging
import os
import platform
import re
import signal
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from psenet.errors import InputError
from psenet.launcher.runtime import preload  # noqa: F401
from psenet.system.logs import root_logger_kept, stderr_muted
from psenet.system.processes import STOP_SIGNALS

_log = logging.getLogger(__name__)

#: Paddle 2's wheels have no kernels for newer cards, such as the H100.
GPU_WHEEL = "Paddle 3's GPU wheel for your CUDA version, from https://www.paddlepaddle.org.cn/en/install/quick"

_GLOG_PREFIX = re.compile(r"^[WE]\d{4} [^]]*] ")
#: Every start prints the versions of the device and its libraries as warnings.
_VERSION_NOTE = re.compile(r"Please NOTE|device: \d+, cuDNN Version")
_QUIET = "ignore:No ccache found,ignore:resource_tracker,ignore:You are using GPU version Paddle"
#: By any of these a user says how OpenMP's threads wait.
_WAITING_VARIABLES = {"KMP_BLOCKTIME", "KMP_LIBRARY", "OMP_WAIT_POLICY"}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
#: Windows' PF_AVX2_INSTRUCTIONS_AVAILABLE.
_AVX2 = 40
#: Room for any system's `struct sigaction`, which is only kept and handed back.
_SIGACTION_BYTES = 512


def paddle_settings() -> dict[str, str]:
    """Environment variables for a process that will import Paddle. The user's own values win."""
    defaults = {"GLOG_minloglevel": "1", "OPENBLAS_NUM_THREADS": "1"}
    if _is_amd_with_avx2():
        # Paddle's MKL otherwise picks kernels a third as fast. This forces AVX2, so Intel is better without.
        defaults["MKL_DEBUG_CPU_TYPE"] = "5"
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "PYTHONWARNINGS": ",".join(filter(None, (os.environ.get("PYTHONWARNINGS"), _QUIET))),
        # Paddle prints a warning for any other value. `use_threads` sets the real number.
        "OMP_NUM_THREADS": "1",
    }


def _is_amd_with_avx2() -> bool:
    if sys.platform == "win32":
        return "AuthenticAMD" in platform.processor() and bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(_AVX2))
    with contextlib.suppress(OSError):
        return {"AuthenticAMD", "avx2"} <= set(Path("/proc/cpuinfo").read_text("ascii", "replace").split())
    return False


def paddle_version() -> str:
    import_paddle()
    return str(sys.modules["paddle"].__version__)


def use_threads(count: int) -> None:
    """Have Paddle compute with so many threads, which sleep once they have waited a millisecond for a job.

    MKL and oneDNN both run on Intel's OpenMP, whose threads would spin for 0.2 s. On a busy machine that takes the core
    from the very thread that they wait for. The wheel also has GNU's OpenMP, but nothing runs on it.
    """
    from threadpoolctl import ThreadpoolController  # which the light install lacks

    if _WAITING_VARIABLES.isdisjoint(os.environ):
        for runtime in ThreadpoolController().select(prefix="libiomp").lib_controllers:
            runtime.dynlib.kmp_set_defaults(b"KMP_BLOCKTIME=1")
    sys.modules["paddle"].base.core.set_num_threads(count)


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. Else Paddle maps, faults in and unmaps every tensor anew on a CPU."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@contextlib.contextmanager
def warnings_passed_on() -> Iterator[None]:
    """Log the warnings that Paddle's C++ prints meanwhile, such as that its wheel was not built for the card."""
    with tempfile.TemporaryFile() as printed:
        terminal = os.dup(2)
        os.dup2(printed.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(terminal, 2)
            os.close(terminal)
            printed.seek(0)
            for line in printed.read().decode(errors="replace").splitlines():
                if line.strip() and not _VERSION_NOTE.search(line):
                    _log.warning(f"Paddle: {_GLOG_PREFIX.sub('', line)}")


def requested_threads() -> int | None:
    """The user's OMP_NUM_THREADS. Importing Paddle sets it to 1, which is no request."""
    value = os.environ.get("OMP_NUM_THREADS", "")
    if value == "1" and "paddle" in sys.modules:
        value = psutil.Process().environ().get("OMP_NUM_THREADS", "")  # as the process started
    return int(value) if value.isdecimal() and int(value) else None


@contextlib.contextmanager
def temporary_environment(values: Mapping[str, str]) -> Iterator[None]:
    previous = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def import_paddle() -> None:
    """Import Paddle silently, and keep the program's signal handlers and logging, which it would change."""
    if "paddle" in sys.modules:
        return
    if importlib.util.find_spec("paddle") is None:
        raise InputError(
            f"PaddlePaddle is not installed. Run `pip install paddlepaddle`, or for NVIDIA GPUs install {GPU_WHEEL}"
        )
    settings = paddle_settings()
    if "MKL_DEBUG_CPU_TYPE" in settings:  # MKL reads it at its first use, not at the import
        os.environ["MKL_DEBUG_CPU_TYPE"] = settings["MKL_DEBUG_CPU_TYPE"]
    with (
        _handlers_kept(),
        _collector_paused(),
        temporary_environment(settings),
        warnings.catch_warnings(),
        root_logger_kept(),
        stderr_muted(),
    ):
        warnings.simplefilter("ignore")
        try:
            importlib.import_module("paddle")
        except (ImportError, OSError) as error:
            raise InputError(
                f"PaddlePaddle is installed, but cannot be imported: {error}. Install what it names, or "
                "uninstall both paddlepaddle and paddlepaddle-gpu and install one of them again."
            ) from error


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """The import makes many objects, and hardly any garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # moves them to the oldest generation, without a look at them
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _handlers_kept() -> Iterator[None]:
    """Through the C library, since `signal.signal` works only in the main thread."""
    if sys.platform == "win32":
        yield
        return
    sigaction = ctypes.CDLL(None).sigaction
    actions = {number: ctypes.create_string_buffer(_SIGACTION_BYTES) for number in STOP_SIGNALS}
    for number, action in actions.items():
        sigaction(number, None, action)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        for number, action in actions.items():
            sigaction(number, action, None)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
