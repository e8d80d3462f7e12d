"""On PYTHONPATH, this makes system calls fail in a process and all its children.

While the file `$DISK_FAULT` exists, writes to any folder named `run` fail with the errno that it names, or are `slow`.
`$LOCK_FAULT` names the errno of every `flock`, `$HOST_NAME` renames the host, and `$LIMITS` sets psenet's patience.
"""

import errno
import fcntl
import io
import os
import socket
import time


def failing(call, is_affected):
    def wrapper(*arguments, **options):
        if is_affected(*arguments, **options):
            try:
                with open(os.environ["DISK_FAULT"]) as trigger:
                    fault = trigger.read()
            except FileNotFoundError:
                fault = ""
            if fault == "slow":
                time.sleep(0.2)
            elif fault:
                fail(fault)
        return call(*arguments, **options)

    return wrapper


def fail(name):
    raise OSError(getattr(errno, name), os.strerror(getattr(errno, name)))


def in_run(path, *_, **__):
    return "run" in (os.readlink(f"/proc/self/fd/{path}") if isinstance(path, int) else str(path)).split("/")


if "DISK_FAULT" in os.environ:
    os.fsync, os.replace = failing(os.fsync, in_run), failing(os.replace, in_run)
    io.open = failing(io.open, lambda path, mode="r", *_, **__: "+" in mode and in_run(path))
if "LOCK_FAULT" in os.environ:
    fcntl.flock = lambda *_: fail(os.environ["LOCK_FAULT"])
if "HOST_NAME" in os.environ:
    socket.gethostname = lambda: os.environ["HOST_NAME"]
if "LIMITS" in os.environ:
    from psenet.system import files, locks

    files.WAIT_SECONDS = locks.LEASE_SECONDS = float(os.environ["LIMITS"])
