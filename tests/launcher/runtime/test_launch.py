import os
import re
import signal

import pytest

import psenet
from benchmarks.processes import wait_for
from psenet.errors import ConfigError
from tests.runs import linux_only

PROGRAM = """
import os, sys, time
from pathlib import Path
import numpy as np
import psenet

def add_up(size):
    import paddle, paddle.distributed as dist
    dist.init_parallel_env()
    total = paddle.to_tensor([dist.get_rank() + 1.0])
    dist.all_reduce(total)
    print("hello")
    return total.item(), bytes(size)

def with_plain_workers(fail):
    import paddle, paddle.distributed as dist
    batches = iter(paddle.io.DataLoader([np.zeros(9)] * 99, num_workers=1))
    next(batches)
    dist.barrier()
    if fail and dist.get_rank() == 1:
        raise KeyError("the first cause")
    Path("ready").touch()
    dist.barrier() if fail else time.sleep(1000)

if __name__ == "__main__":
    if sys.argv[1] == "add":
        print([(total, len(data)) for total, data in psenet.launch(add_up, (10**6,), 2)])
    else:
        psenet.launch(with_plain_workers, (sys.argv[1] == "fail",), 2)
"""


@pytest.fixture
def program(tmp_path, python):
    (tmp_path / "program.py").write_text(PROGRAM)
    return lambda mode: python("program.py", mode)


@linux_only
def test_ranks_print_and_return_large_results_with_no_framework_noise(program):
    assert program("add").finish().replace("hello", "").strip() == "[(3.0, 1000000), (3.0, 1000000)]"


@linux_only
def test_a_failure_is_reported_with_its_rank_and_ends_plain_workers_too(program):
    command = program("fail")
    output = command.finish(1)
    assert re.search(r"RunError: Rank 1 failed while running with_plain_workers", output)
    assert output.endswith("KeyError: 'the first cause'\n")
    wait_for(lambda: not command.alive(), 10)


@linux_only
@pytest.mark.parametrize(("name", "code"), [("SIGTERM", 1), ("SIGKILL", -9)])
def test_nothing_outlives_the_caller(tmp_path, program, name, code):
    command = program("wait")
    wait_for((tmp_path / "ready").exists)
    workers = [worker.pid for worker in command.workers()]
    command.process.send_signal(signal.Signals[name])
    assert ("Interrupted: Stopped by SIGTERM" in command.finish(code)) == (name == "SIGTERM")
    wait_for(lambda: not command.alive(), 10)
    assert len(workers) == 2
    assert not [name for name in os.listdir("/dev/shm") for pid in workers if name.startswith(f"paddle_{pid}_")]


def test_one_rank_works_everywhere_and_a_lambda_is_refused():
    assert psenet.launch(divmod, (7, 2), 1) == [(3, 1)]
    with pytest.raises(ConfigError, match="top of a module"):
        psenet.launch(lambda: None)
