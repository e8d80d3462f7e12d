"""`psenet run`, with scripts that make a run and with scripts that know nothing of psenet."""

import json
import re
import signal
import textwrap

import numpy as np
import pytest

from benchmarks.processes import wait_for
from psenet.commands import main
from psenet.models.weights.files import read_weights
from tests.runs import column, free_port, linux_only, manifest, rows

PRELUDE = """
import os, sys, time
from pathlib import Path
import numpy as np
import paddle
from paddle import nn

items = [(np.float32([index / 7, 1]), np.float32([index % 2])) for index in range(14)]
paddle.seed(0)
model = nn.Linear(2, 1)
optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
rank = paddle.distributed.get_rank()
"""
RUN = """
import psenet

def step(batch):
    loss = nn.functional.mse_loss(model(batch[0]), batch[1])
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    run.log(loss=loss)
"""


@pytest.fixture
def script(tmp_path, python, monkeypatch):
    """Starts `psenet run` with the options, on a script of the prelude and `text`."""
    monkeypatch.chdir(tmp_path)

    def start(text, *options, here=False):
        (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(text))
        if here:
            monkeypatch.setattr("sys.argv", [])
            monkeypatch.syspath_prepend(tmp_path)
            monkeypatch.setattr("psenet.launcher.runtime.placement.Placement.activate", lambda *_: None)
            monkeypatch.setattr("psenet.launcher.script._count_progress", lambda link: None)
            return main(["run", "--debug", *map(str, options), "train.py"])
        return python("-m", "psenet", "run", *options, "train.py")

    return start


@linux_only
def test_uneven_shares_train_as_one_rank_and_each_rank_keeps_its_own_buffer_through_a_kill(tmp_path, script, capsys):
    text = RUN + textwrap.dedent("""
        model.register_buffer("seen", paddle.zeros([1]))
        run = psenet.Run(dict(model=model, optimizer=optimizer))
        for epoch in run.epochs(2):
            for batch in run.batches(items, 13 if epoch else 5, shuffle=False, num_workers=0):
                if run.step == 2 and rank == 1 and not Path("struck").exists():
                    Path("struck").touch()
                    os._exit(9)
                model.seen += batch[0][:, 0].sum() * (run.share > 0)
                step(batch)
        seen = [index for batch in run.validation_batches(range(7), 4) for index in batch.tolist()]
        print("gathered", run.gather(seen), np.round(run.gather([model.seen.item() * 7])).tolist())
        share = [index.item() for index in psenet.make_loader(range(5), shuffle=True, num_workers=0)]
        print("shares", run.gather([len(share)]), set(run.gather(share)))
    """)
    output = script(text, "--nprocs", 2, "--checkpoint", "two").finish()
    assert "Restarting from step 2" in output
    assert "gathered [0, 1, 2, 3, 4, 5, 6] [48.0, 134.0]\n" in output
    assert "shares [3, 3] {0, 1, 2, 3, 4}\n" in output
    assert "1 restart, 0 repeated steps" in output
    assert script(text, "--checkpoint", "one", here=True) == 0
    assert column("two", "loss") == pytest.approx(column("one", "loss"), abs=1e-6)
    two, one = (read_weights(tmp_path / name / "checkpoint.pdparams") for name in ("two", "one"))
    np.testing.assert_allclose(two["weight"], one["weight"], atol=1e-6)

    capsys.readouterr()
    assert main(["status", "two", "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    assert [status[key] for key in ("state", "step", "steps", "restarts")] == ["finished", 5, 5, 1]
    assert 0 < status["goodput"] < 1
    assert "exited with code 9" in status["last_failure"]
    assert main(["report", "two"]) == main(["status", "two"]) == 0


@linux_only
def test_two_ranks_clip_and_accumulate_over_uneven_batches_as_one_does(tmp_path, script):
    text = """
        import psenet
        from paddle.nn.utils import clip_grad_norm_
        run = psenet.Run(dict(model=model, optimizer=optimizer))
        batches = [[0, 1, 2], [3, 4], [5, 6], [7], [8], [9, 10, 11]]
        for batch in run.batches(items, batch_sampler=batches, num_workers=0):
            nn.functional.mse_loss(model(batch[0]), batch[1]).backward()
            if run.step % 2:
                clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.clear_grad()
    """
    script(text, "--nprocs", 2, "--checkpoint", "two").finish()
    assert script(text, "--checkpoint", "one", here=True) == 0
    two, one = (read_weights(tmp_path / name / "checkpoint.pdparams") for name in ("two", "one"))
    np.testing.assert_allclose(two["weight"], one["weight"], atol=1e-6)


@linux_only
def test_ranks_whose_loops_take_different_numbers_of_steps_are_named_and_spend_no_restart(script):
    output = script(
        RUN
        + textwrap.dedent("""
        run = psenet.Run(dict(model=model, optimizer=optimizer))
        for epoch in run.epochs(2):
            for batch in run.batches(items, 2, num_workers=0):
                if rank == 1 and run.step == 3:
                    break
                step(batch)
        """),
        "--nprocs",
        2,
    ).finish(2)
    assert re.search(
        r"train.py:\d+: rank 0 is exchanging gradients\n  train.py:\d+: rank 1 is at the end of an", output
    )
    assert "Restarting" not in output


@linux_only
def test_a_signal_in_a_long_validation_loses_nothing(tmp_path, script):
    command = script(
        RUN
        + textwrap.dedent("""
        run = psenet.Run(dict(model=model, optimizer=optimizer))
        for epoch in run.epochs(1):
            for batch in run.batches(items, 2, num_workers=0):
                step(batch)
            for batch in run.validation_batches(range(10**4), 2):
                Path("validating").touch()
                time.sleep(0.1 * rank)
            run.gather([])
        """),
        "--nprocs",
        2,
    )
    wait_for((tmp_path / "validating").exists)
    command.process.send_signal(signal.SIGTERM)
    assert "Stopped by SIGTERM at step 7" in command.finish(75)
    assert manifest("checkpoints/train")["step"] == len(rows("checkpoints/train")) == 7


FIT = """
class Items(paddle.io.Dataset):
    def __len__(self):
        return len(items)

    def __getitem__(self, index):
        return items[index]

class Dies(paddle.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        if rank == 1 and "--again" not in sys.argv:
            os.kill(os.getpid(), 9)

fitted = paddle.Model(model)
fitted.prepare(optimizer, nn.MSELoss())
fitted.fit(Items(), batch_size=2, epochs=2, num_workers=1, verbose=2, callbacks=[Dies()])
Path(f"weights{rank}").write_text(str(model.weight.tolist()))
"""


@linux_only
def test_paddles_own_fit_runs_on_two_nodes_and_is_restarted_on_request(tmp_path, script):
    options = "--nnodes", 2, "--master", f"localhost:{free_port()}", "--max-restarts", 1, "--restart-args=--again"
    said, _ = (node.finish() for node in [script(FIT, *options, "--node-rank", number) for number in (0, 1)])
    assert re.search(r"(?s)Epoch 1/2.*Rank 1 on \S+ \(node 1\) was killed by SIGKILL.*Restarting.*Epoch 2/2", said)
    assert (tmp_path / "weights0").read_text() == (tmp_path / "weights1").read_text()


@linux_only
def test_a_script_without_a_run_is_not_restarted_and_its_first_cause_is_named(script):
    command = script(FIT, "--nprocs", 2)
    output = command.finish(1)
    assert "Rank 1 was killed by SIGKILL while running train.py" in output
    assert not re.search("Restarting|Rank 0", output)
    wait_for(lambda: not command.alive(), 10)


@linux_only
def test_steps_batches_and_output_count_as_progress_and_a_stall_shows_the_stacks(tmp_path, script):
    output = script(
        """
        def slowly(works):
            for work in works:
                time.sleep(0.4)
        slowly(paddle.io.DataLoader(items[:5]))
        slowly(optimizer.step() for _ in range(5))
        slowly(os.write(1, b"alive") for _ in range(5))
        def stuck():
            time.sleep(1000)
        stuck()
        """,
        "--stall-timeout",
        1.5,
    ).finish(1)
    assert re.search(r"(?s)(alive){5}.*Rank 0 is stuck while running train.py", output)
    assert "in stuck" in (tmp_path / "checkpoints/train/logs/rank0.log").read_text()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("pass", None),
        ("count += 1; batch[0] *= count", "batch of step 5"),
        (
            "count += 1; model.bias.set_value(model.bias / count)",
            "state 'model' differs after step 5, with a resume after step 4",
        ),
    ],
)
def test_verify_names_what_a_resume_changes(tmp_path, script, capsys, fault, message):
    text = f"""
count = 1
run = psenet.Run(dict(model=model, optimizer=optimizer))
for batch in run.batches(items, 2, steps=20):
    {fault}
    step(batch)
"""
    assert script(RUN + text, "--verify", here=True) == (1 if message else 0)
    said = capsys.readouterr()
    assert (message or "Verified: after 8 steps") in said.out + said.err
    assert not (tmp_path / "checkpoints").exists()


def test_a_second_start_without_resume_is_refused_in_plain_words(script, capsys):
    text = RUN + "run = psenet.Run(dict(model=model))\nlist(run.batches(items, 7))"
    assert [script(text, here=True) for _ in range(2)] == [0, 2]
    assert "--resume" in capsys.readouterr().err


def test_epochs_around_a_loader_of_ones_own_are_refused(script, capsys):
    text = "run = psenet.Run(dict(optimizer=optimizer))\nfor _ in run.epochs(2):\n    optimizer.step()"
    assert script(RUN + text, here=True) == 2
    assert "Loop over run.batches" in capsys.readouterr().err


@linux_only
def test_an_optimizer_that_the_run_was_not_given_is_noticed(script):
    text = "run = psenet.Run(dict(model=model))\nfor batch in run.batches(items, 2, steps=3):\n    step(batch)"
    assert "Put the optimizer that trains them among" in script(RUN + text, "--nprocs", 2).finish(2)


def test_a_script_that_is_not_there_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["run", "trian.py"]) == main(["run", "-m", "no.where"]) == main(["status", "."]) == 2
    assert re.search(
        r"(?s)trian.py: cannot read it.*-m no.where: no such module.*holds no run", capsys.readouterr().err
    )
    assert not list(tmp_path.iterdir())


def test_a_breakpoint_works_under_debug(tmp_path, python):
    (tmp_path / "train.py").write_text(
        PRELUDE + RUN + "run = psenet.Run(dict(model=model))\nfor batch in run.batches(items, 14):\n    breakpoint()\n"
    )
    typing = ("sh", "-c", 'printf "p batch[0].shape\\nc\\n" | "$@"', "sh")
    assert re.search(r"\(Pdb\) .*14, 2", python("-m", "psenet", "run", "--debug", "train.py", prefix=typing).finish())
