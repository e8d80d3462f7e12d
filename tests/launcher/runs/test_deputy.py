"""A deputy's states become the checkpoint exactly if nothing of the run is lost by that."""

import random

import numpy as np

from psenet.launcher.runs import messages, snapshot
from psenet.launcher.runs.deputy import Briefing, Deputy
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runs.heading import Heading
from psenet.launcher.runs.metrics import MetricsLog
from psenet.launcher.runs.position import Position
from tests.runs import column

HEADING = Heading(lineage=["this run"], config={}, dashboards=())


def commit(step):
    return messages.Commit(
        rank=1,
        number=step,
        position=tuple(Position(step, 0, step, 100, 0, "batch")),
        steps=100,
        epochs=1,
        fingerprint="",
        items=2,
        values={"loss": 1 / step},
        seconds={"seconds": 1.0},
        is_held=True,
        own=None,
        digests=None,
        save_every=0,
    )


def states(value):
    return {"model": {"weight": np.float32([value])}}


def stored_run(path, saved, recorded, heading):
    path.mkdir()
    folder = RunFolder(path)
    metrics = MetricsLog(folder.metrics, 0, 0)
    for step in range(1, recorded + 1):
        metrics.append({"event": "train", "step": step, "loss": 1 / step})
        metrics.sync()
        if step == saved:
            folder.save(heading.manifest(commit(step), metrics.size, 0), snapshot.pack(states(step), [{}]))
    return folder


def deputy_of(first, last, landmark, value, best_step=None):
    deputy = Deputy()
    deputy.brief(Briefing(HEADING, 0, landmark, best_step).to_plain())
    for step in range(first, last + 1):
        deputy.hear(commit(step))
    deputy.hear(messages.Own(1, last, {}, has_shared=True))
    deputy.hear(messages.Shared(last, states(value)))
    return deputy


def test_seeded_takeovers_leave_each_row_once_and_skip_no_other_work(tmp_path):
    rng = random.Random(0)
    taken = 0
    for case in range(120):
        saved = rng.randint(1, 4)
        recorded = saved + rng.randint(0, 3)
        first = rng.randint(1, 7)
        last = first + rng.randint(0, 5)
        landmark = rng.choice([None, rng.randint(0, last)])
        is_this_run = rng.random() < 0.9
        value = last if rng.random() < 0.9 else np.nan
        other = Heading(lineage=["another"], config={}, dashboards=())
        folder = stored_run(tmp_path / str(case), saved, recorded, HEADING if is_this_run else other)
        deputy_of(first, last, landmark, value).hand_down(folder)

        follows_on = saved < last and first - 1 <= recorded <= last
        is_taken = is_this_run and value == last and follows_on and (landmark is None or landmark < recorded)
        newest = folder.newest()
        assert newest.manifest.step == (last if is_taken else saved)
        assert newest.read().weights["weight"] == newest.manifest.step
        assert column(folder.path, "loss") == [1 / step for step in range(1, 1 + (last if is_taken else recorded))]
        taken += is_taken
    assert 20 < taken < 100


def test_best_weights_that_never_reached_the_store_are_made_again(tmp_path):
    folder = stored_run(tmp_path / "run", 1, 4, HEADING)
    deputy_of(1, 6, 2, 6, best_step=2).hand_down(folder)
    assert folder.newest().manifest.step == 1


def test_the_leaders_rows_come_before_a_deputys_own(tmp_path):
    folder = stored_run(tmp_path / "run", 1, 1, HEADING)
    deputy = deputy_of(1, 3, None, 3)
    deputy.brief({"row": {"event": "train", "step": 2, "loss": 7}})
    deputy.hand_down(folder)
    assert column(folder.path, "loss") == [1, 7, 1 / 3]
