import time
from types import SimpleNamespace

import pytest

from psenet.launcher.engine.loop import Pace
from psenet.system.logs import messages_to


def advice(slow_part, ranks):
    """Runs 120 steps in which only one part takes any time. `Pace` reads no more of a job and a group than this."""
    job, group, sent = SimpleNamespace(order=SimpleNamespace(batch_size=6)), SimpleNamespace(size=ranks, waited=0.0), []
    pace = Pace(job, group)
    for _ in range(120):
        pace.begin_step()
        for part in ("data", "wait", "compute"):
            start = time.perf_counter()
            if part == slow_part:
                time.sleep(0.002)
            if part == "data":
                pace.batch_arrived()
            elif part == "wait":
                group.waited += time.perf_counter() - start
        with messages_to(sent.append):
            times = pace.end_step()
    parts = sum(times[f"{part}_seconds"] for part in ("data", "compute", "wait"))
    assert parts == pytest.approx(times["seconds"], abs=1e-4)
    return sent


@pytest.mark.parametrize(
    ("slow_part", "ranks", "remedy"),
    [("data", 1, "data.num_workers"), ("wait", 2, "A slow rank"), ("wait", 4, "a multiple of 4")],
)
def test_what_holds_the_run_back_is_said_once_with_its_remedy(slow_part, ranks, remedy):
    (text,) = advice(slow_part, ranks)
    assert remedy in text


def test_a_run_that_computes_gets_no_advice():
    assert advice("compute", 2) == []
