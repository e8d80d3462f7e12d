"""Jobs whose nodes come and go, on loopback."""

import contextlib
import json
import re
import signal
from pathlib import Path

import pytest

from benchmarks.processes import wait_for
from psenet.launcher.runs.status import read_status
from tests.runs import ROOT, column, free_port, linux_only, manifest, results, rows, snapshot, train_here
from tests.servers import EtcdServer, S3Server
from tests.user_tasks import write_config

pytestmark = linux_only

OPTIONS = ("data.shards=4", "data.batch_size=8", "train_cfg.epoch=100", "train_cfg.eval_steps=25", "train_cfg.lr=0.01")


class Job:
    """Its nodes share the test's folder, as on a cluster's file system."""

    def __init__(self, python, *arguments, env=None):
        self._python = python
        self._arguments = arguments
        self._env = {"PACED_SECONDS": "0.05", **(env or {})}
        self.nodes = []

    def start(self, *arguments, **env):
        self.nodes.append(self._python(*self._arguments, *arguments, env=self._env | env))
        return self.nodes[-1]

    @property
    def leader(self):
        def leads(node):
            return node.output.count("This node leads the job") > node.output.count("leads no longer. Looking")

        return wait_for(lambda: [node for node in self.nodes if node.process.poll() is None and leads(node)])[-1]

    @contextlib.contextmanager
    def changing_to(self, count):
        """The job then makes steps on that many nodes."""
        known = {node: len(node.output) for node in self.nodes}
        yield

        def news():
            return [node.output[known.get(node, 0) :] for node in self.nodes]

        pattern = rf"(?s)Training on {count} nodes? (?:(?!Training on).)*?(?:LR: (?:(?!Training on).)*?){{3}}"
        try:
            wait_for(lambda: any(re.search(pattern, text) for text in news()), pause=0.2)
        except AssertionError:
            pytest.fail("\n\n".join(news()))


def training(python, folder, *arguments, options=OPTIONS, env=None):
    config = write_config(folder, "Paced", global_noise=True)
    return Job(python, ROOT / "dist_train.py", config, "-o", *options, "train_cfg.log_every=1", *arguments, env=env)


def require_the_bits_of_one_rank(folder):
    """The signal may have cut a validation short, so both runs go a little further."""
    step = manifest(folder)["step"] + 2
    train_here(folder, config=None, resume=True, nprocs=1, stop_after=step)
    train_here("one", *OPTIONS, config="task.json", stop_after=step)
    assert results(folder) == results("one")


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def etcd(tmp_path_factory):
    with EtcdServer(tmp_path_factory.mktemp("etcd")) as server:
        yield server


def test_a_job_that_shrinks_and_grows_repeats_no_step_and_has_the_bits_of_one_rank(tmp_path, python):
    job = training(python, tmp_path, "--nnodes", "2:3", "--master", f"localhost:{free_port()}", "--checkpoint", "run")
    with job.changing_to(3):
        first = job.start("--node-rank", 0)
        wide = job.start("--nprocs", 2)
        doomed = job.start()
    with job.changing_to(2):
        doomed.kill()

    resumes = len(rows("run", "resume"))
    other_data = job.start(PACED_LENGTH="5000")
    too_wide = job.start("--nprocs", 2)
    assert re.search(r"node \d on \S+ differs from node 0 on \S+ in its training data", other_data.finish(2))
    assert "leaves some of the 5 ranks without a shard" in too_wide.finish(2)
    assert len(rows("run", "resume")) == resumes

    with job.changing_to(3):
        newcomer = job.start()
    with job.changing_to(2):
        for process in wide.alive():  # as when a machine shuts down
            process.terminate()
    assert "The job goes on without this node" in wide.finish(75)

    newcomer.kill()
    wait_for(lambda: "Waiting for 1 more node" in first.output.rpartition("is gone")[2])
    assert manifest("run")["step"] == rows("run")[-1]["step"]
    first.process.terminate()
    first.finish(75)
    assert read_status(Path("run")).repeated_steps == 0
    assert column("run", "ranks", "resume")[-3:] == [3, 4, 2]
    require_the_bits_of_one_rank("run")


def test_fewer_ranks_accumulate_what_they_cannot_hold(tmp_path, python):
    place = ("--nnodes", "1:2", "--master", f"localhost:{free_port()}", "--checkpoint", "run")
    job = training(python, tmp_path, *place, options=OPTIONS[1:], env={"PACED_MEMORY": "4"})
    with job.changing_to(2):
        first = job.start("--node-rank", 0)
        doomed = job.start()
    with job.changing_to(1):
        doomed.kill()
    assert "each accumulates passes of 4 or fewer samples" in first.output
    first.process.terminate()
    first.finish(75)
    train_here("one", *OPTIONS[1:], config="task.json", stop_after=manifest("run")["step"])
    assert column("run", "label") == pytest.approx(column("one", "label"))
    assert column("run", "lr") == column("one", "lr")


def test_each_leader_is_lost_in_turn_from_a_run_in_a_bucket(tmp_path, tmp_path_factory, python, etcd):
    with S3Server(tmp_path_factory.mktemp("s3")) as s3:
        place = ("--nnodes", "2:3", "--master", etcd.master(), "--checkpoint", f"s3://{s3.BUCKET}/run")
        job = training(python, tmp_path, *place, env=s3.variables | {"XDG_CACHE_HOME": str(tmp_path / "cache")})
        with job.changing_to(3):
            founders = [job.start() for _ in range(3)]
        while any(node.process.poll() is None for node in founders):
            with job.changing_to(2):
                job.leader.kill()
            if len(job.nodes) == 5:
                break
            with job.changing_to(3):
                job.start()
        survivors = [node for node in job.nodes if node.process.poll() is None]
        for node in survivors:
            node.process.terminate()
        for node in survivors:
            node.finish(75)
        s3.download("run", "run")
    require_the_bits_of_one_rank("run")


def test_a_leader_that_was_cut_off_writes_nothing_and_an_outage_of_etcd_stops_nothing(tmp_path, python, etcd):
    place = ("--nnodes", "1:2", "--master", etcd.master(), "--checkpoint", "run")
    job = training(python, tmp_path, *place, "-o", "train_cfg.save_every=1000", "train_cfg.eval_steps=1000")
    with job.changing_to(2):
        nodes = [job.start() for _ in range(2)]
    first = job.leader
    (second,) = set(nodes) - {first}

    etcd.stop()
    wait_for(lambda: "etcd does not confirm" in first.output)
    steps = first.output.count("LR: ")
    wait_for(lambda: first.output.count("LR: ") > steps + 3)
    etcd.start()
    wait_for(lambda: "works again" in first.output and len(rows("run")) > steps + 3)
    assert "leads" not in second.output

    frozen = first.alive()
    with job.changing_to(1):
        for process in frozen:
            process.suspend()
    saved = int(re.search(r"Saved step (\d+), which this node's ranks held", second.output)[1])
    assert saved >= first.output.count("LR: ")
    second.process.terminate()
    second.finish(75)
    before = run_files()
    for process in frozen:
        process.resume()
    assert "leads no longer" in first.finish(75)  # it learns how the job has ended
    assert run_files() == before
    assert column("run", "step") == list(range(1, manifest("run")["step"] + 1))


def run_files():
    return {path: content for path, content in snapshot("run").items() if "logs" not in path.parts}


LOOP = """
import os, time
import numpy as np, paddle, psenet

paddle.seed(0)
model = paddle.nn.Linear(1, 1)
optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
run = psenet.Run({"model": model, "optimizer": optimizer})
data = np.arange(int(os.environ.get("LENGTH", 60_000)), dtype="float32").reshape(-1, 1)
for batch in run.batches(data, 6, shuffle=False, num_workers=0):
    (model(batch / 60_000) ** 2).mean().backward()
    optimizer.step()
    optimizer.clear_grad()
    run.log(item=batch.mean())
    time.sleep(0.05 if run.rank == 0 else 0)
"""


def test_an_own_loop_outlasts_a_bad_newcomer_and_a_leader_that_is_told_to_go(tmp_path, python, etcd):
    Path("loop.py").write_text(LOOP)
    job = Job(python, "-m", "psenet", "run", "--nnodes", "1:3", "--master", etcd.master(), "--checkpoint", "run")

    def goes_on(ranks):
        def has_stepped():
            with contextlib.suppress(OSError, ValueError):
                return (
                    json.loads(Path("run/status.json").read_text())["ranks"] == ranks and len(rows("run")) > before + 3
                )

        before = len(rows("run"))
        wait_for(has_stepped)

    nodes = [job.start("loop.py") for _ in range(2)]
    goes_on(2)
    elsewhere = job.start("--checkpoint", "elsewhere", "loop.py")
    said = job.start("loop.py", LENGTH="50000").finish(2)
    assert "elsewhere is not the run that node 0 saves in run" in elsewhere.finish(2)
    assert re.search(r"(?s)goes on without it.*Rank 2 on .*loop.py:10: the data", said)
    goes_on(2)
    leader = job.leader
    leader.process.send_signal(signal.SIGTERM)
    leader.finish(75)
    goes_on(1)
    (last,) = set(nodes) - {leader}
    last.process.terminate()
    last.finish(75)
    assert column("run", "item") == [6 * step + 2.5 for step in range(manifest("run")["step"])]
