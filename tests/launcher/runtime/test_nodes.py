"""Several nodes on loopback. Each works in a folder of its own, as if on a machine of its own."""

import os
import pickle
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import psenet
from benchmarks.processes import wait_for
from psenet.datasets.images import encode_png, read_image
from psenet.datasets.loading.order import SampleOrder
from psenet.errors import CheckpointError, ConfigError, RunError
from psenet.launcher.runtime.job_key import job_key
from psenet.launcher.runtime.rendezvous import leader as leading
from psenet.launcher.runtime.signals import StopSignals
from psenet.launcher.runtime.wire import Wire
from tests.label_files import write_set
from tests.nodes import follow, leading_at
from tests.runs import ROOT, TINY, Command, column, free_port, linux_only, manifest, rows, weights

pytestmark = linux_only


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def node(tmp_path, port):
    started = []

    def start(number, *arguments, config=(TINY,)):
        (tmp_path / str(number)).mkdir(exist_ok=True)
        place = ("--nnodes", 2, "--node-rank", number, "--master", f"localhost:{port}", "--checkpoint", "run")
        started.append(Command(ROOT / "dist_train.py", *config, *place, *arguments, cwd=tmp_path / str(number)))
        return started[-1]

    yield start
    for command in started:
        command.kill()


def test_two_nodes_survive_every_loss_and_end_with_the_weights_of_one_machine(tmp_path, node, port, dist_train):
    run, options = tmp_path / "0" / "run", ("-o", "train_cfg.epoch=30", "data.val={type: GeneratedText, length: 3}")
    nodes = [node(number, *options) for number in (0, 1)]

    def goes_on(*phrases):
        wait_for(lambda: all(re.search(phrase, nodes[number].output) for number, phrase in phrases), 60)
        wait_for(lambda: rows(run) and rows(run)[-1]["time"] > max(column(run, "time", "resume"), default=0), 60)
        before = len(rows(run))
        wait_for(lambda: len(rows(run)) > before + 4, 60)

    goes_on()
    for garbage in (b"GET / HTTP/1.0\r\n\r\n", pickle.dumps(os.getcwd), b'{"kind": "hello", "identity": 3}\n', b"{"):
        with socket.create_connection(("127.0.0.1", port)) as stray:
            stray.sendall(garbage)
    goes_on()
    assert not rows(run, "resume")

    nodes[1].ranks()[0].kill()
    goes_on(*((number, r"Rank 1 on \S+ \(node 1\) was killed by SIGKILL") for number in (0, 1)))
    for lost in (1, 0):
        nodes[lost].kill()
        wait_for(
            lambda lost=lost: re.search(
                rf"(?s)Node {lost} on \S+ is gone.*Waiting for node {lost}", nodes[1 - lost].output
            )
        )
        resumes = len(rows(run, "resume"))
        nodes[lost] = node(lost, *options)  # with no --resume
        wait_for(lambda resumes=resumes: len(rows(run, "resume")) > resumes, 60)
        goes_on()

    nodes[1].process.send_signal(signal.SIGTERM)
    assert all("Stopped by SIGTERM" in command.finish(75) for command in nodes)
    assert manifest(run)["step"] == len(rows(run)) < 120

    for command in [node(number, "--resume", "run", config=()) for number in (0, 1)]:
        assert "Finished after 120 steps" in command.finish()
    dist_train("--nprocs", "2", *options).finish()
    assert weights(run) == weights(tmp_path / "run")
    assert (run / "best.pdparams").read_bytes() == (tmp_path / "run" / "best.pdparams").read_bytes()
    assert column(run, "step") == list(range(1, 121))
    assert not list((tmp_path / "1").rglob("*.pdparams"))


def test_a_rank_that_hangs_on_another_node_is_named_on_both_and_costs_no_step(tmp_path, node):
    (batch,) = SampleOrder(24, 6, 0).batches(range(2, 3), rank=1, ranks=2)
    keys = {"type": "tests.user_classes:Misbehaves", "at": batch[0].record, "fault": 1000}
    options = (
        "--stall-timeout",
        "4",
        "--max-restarts",
        "0",
        "-o",
        *(f"data.train.{key}={value}" for key, value in keys.items()),
    )
    for command in [node(number, *options) for number in (0, 1)]:
        assert re.search(
            r"\nRank 1 on \S+ \(node 1\) is stuck while loading the batch of step 3.\n$", command.finish(1)
        )
    assert manifest(tmp_path / "0" / "run")["step"] == 2


@pytest.mark.parametrize("doomed", [0, 1])
def test_a_node_that_is_killed_after_its_sigterm_leaves_the_other_with_exit_code_75(tmp_path, node, doomed):
    keys = {"type": "tests.user_classes:Misbehaves", "at": 5, "fault": 1000, "once": tmp_path / "hung"}
    nodes = [node(number, "-o", *(f"data.train.{key}={value}" for key, value in keys.items())) for number in (0, 1)]
    wait_for((tmp_path / "hung").exists)
    nodes[doomed].process.send_signal(signal.SIGTERM)
    wait_for(lambda: "Got SIGTERM" in nodes[0].output)
    nodes[doomed].kill()
    assert "Stopped by" in nodes[1 - doomed].finish(75)


def test_a_node_with_other_pixels_is_refused_by_name(tmp_path, node):
    for name in "01":
        write_set(tmp_path / name / "labels")
    changed = tmp_path / "1" / "labels" / "3.png"
    changed.write_bytes(encode_png(np.ascontiguousarray(read_image(changed)[::-1])))
    for command in [node(number, "--data", "labels") for number in (0, 1)]:
        assert re.search(r"different data: node 1 on \S+ differs from node 0 on \S+ in its samples", command.finish(2))


def test_nodes_with_other_source_weights_are_refused_by_name(node):
    def sources(weight):
        return f"data.train={{img_size: 32, sources: [{{type: GeneratedText, length: 8, weight: {weight}}}]}}"

    for command in [node(number, "-o", sources(1 + number)) for number in (0, 1)]:
        assert re.search(r"node 1 on \S+ differs from node 0 on \S+ in its .*source weights", command.finish(2))


def test_node_0_that_comes_back_without_its_folder_does_not_start_over(tmp_path, port):
    with ThreadPoolExecutor() as pool:
        following = pool.submit(follow, port, 30, "of the run that was lost", nodes="2", job_id="", settings={})
        with pytest.raises(CheckpointError, match="waiting to go on with a run that is not in"):
            psenet.train(TINY, checkpoint=tmp_path, resume=True, nnodes=2, node_rank=0, master=f"127.0.0.1:{port}")
        assert isinstance(following.exception(), CheckpointError)


@pytest.fixture
def leader(port, monkeypatch):
    monkeypatch.setattr(leading, "_AFTER_REFUSAL_SECONDS", 0)
    with leading_at(port, timeout=0.5) as leader:
        yield leader


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"nodes": "2:3"}, "It has --nnodes 2:3, and node 0 on .* has 3"),
        ({"version": "9"}, "It has psenet 9"),
        ({"paddle_version": "1.8"}, "It has Paddle 1.8"),
        ({"settings": {"k": 2}}, "(?s)different configs.*k: 1, 2"),
    ],
)
def test_a_node_that_differs_is_refused_and_both_sides_say_why(leader, port, changes, message):
    with pytest.raises(ConfigError, match=message):
        follow(port, **changes)
    wait_for(lambda: leader.roster.refusal)
    with pytest.raises(ConfigError, match=message):
        leader.agree()


def test_a_node_of_another_job_learns_nothing_and_changes_nothing(leader, port):
    with pytest.raises(ConfigError, match=r"^Another job listens at that --master\. Choose another port\.$"):
        follow(port, job_id="b", settings={"k": 2})
    with pytest.raises(RunError, match="Gave up on nodes 1, 2 of 3"):
        leader.agree()


def test_the_second_node_with_one_number_is_refused(port):
    with leading_at(port) as leader:
        leader.outcome, results = "done", []
        first = threading.Thread(target=lambda: results.append(follow(port)))
        first.start()
        wait_for(leader.roster.door.nodes)
        with pytest.raises(ConfigError, match="has --node-rank 1 too"):
            follow(port)
    first.join()
    assert results == ["done"]


def test_a_node_beyond_the_most_stands_by_and_its_signal_is_its_own(port):
    def start(number, signals=None):
        following = pool.submit(follow, port, nodes="1:2", node_rank=None, signals=signals)
        wait_for(lambda: roster.poll() or sum(node.has_agreed for node in roster.door.nodes()) == number)
        return following

    with ThreadPoolExecutor() as pool:
        with leading_at(port, nodes="1:2") as leader:
            roster = leader.roster
            roster.share(None)
            roster.expect({})
            signals = StopSignals()
            first, second, third = start(1), start(2, signals), start(3)
            leader.agree()
            assert [node.number for node in roster.others] == [1]
            signals.note("SIGTERM")
            wait_for(lambda: roster.poll() or second.done())
            assert "The job goes on without this node" in str(second.exception())
            wait_for(lambda: roster.poll() or roster.door.nodes()[-1].is_warm)
            roster.refuse(roster.others[0], ConfigError("Go."))
            leader.agree()
            assert [node.number for node in roster.others] == [3]
            leader.outcome = "done"
        assert (str(first.exception()), third.result()) == ("Go.", "done")


def test_a_port_in_use_a_name_that_cannot_be_and_a_master_that_never_comes(tmp_path, port, monkeypatch):
    def train(node_rank, host):
        psenet.train(
            TINY, checkpoint=tmp_path / "run", nnodes=2, node_rank=node_rank, master=f"{host}:{port}", node_timeout=1
        )

    with socket.create_server(("127.0.0.1", port)), pytest.raises(ConfigError, match=f"cannot listen on port {port}"):
        train(0, "127.0.0.1")
    with pytest.raises(RunError, match=f"Gave up on node 0 at 127.0.0.1:{port} .* after 1 s"):
        train(1, "127.0.0.1")
    with pytest.raises(ConfigError, match="Give node 0's name or IPv4 address"):
        train(1, "no..name")
    assert not (tmp_path / "run").exists()


def test_a_stranger_takes_no_place_hears_nothing_and_does_not_end_the_wait(leader, port, monkeypatch):
    monkeypatch.setenv("PSENET_JOB_KEY", "a guess")
    with pytest.raises(ConfigError, match=r"has another job key\. Set PSENET_JOB_KEY"):
        follow(port)
    with socket.create_connection(("127.0.0.1", port)) as stranger, stranger.makefile("rb") as answers:
        stranger.sendall(answers.readline() + answers.read(32) + b"x" * 32)
        assert answers.read() == bytes(32)
    with pytest.raises(RunError, match="Gave up on nodes 1, 2 of 3"):
        leader.agree()


def test_a_node_tells_a_false_node_0_nothing_and_is_not_fooled_by_its_own_proof(port):
    with socket.create_server(("127.0.0.1", port)) as server, ThreadPoolExecutor() as pool:
        following = pool.submit(follow, port)
        with server.accept()[0] as line, line.makefile("rb") as heard:
            line.sendall(heard.readline() + heard.read(32))
            line.sendall(heard.read(32))
            assert heard.read() == b""
        assert "has another job key" in str(following.exception())


def test_a_message_that_was_not_signed_for_its_line_closes_that(port):
    with socket.create_server(("127.0.0.1", port)) as server, ThreadPoolExecutor() as pool:
        accepting = pool.submit(lambda: Wire(server.accept()[0], b"key", leads=True))
        connection = socket.create_connection(("127.0.0.1", port))
        Wire(connection, b"key", leads=False).send("true")
        assert accepting.result().receive(5)["kind"] == "true"
        connection.sendall(bytes(32) + b'{"kind": "forged"}\n')
        assert accepting.result().receive(5)["kind"] == "closed"


def test_nodes_that_share_a_home_folder_share_a_key_that_only_their_user_can_read(tmp_path, monkeypatch):
    monkeypatch.delenv("PSENET_JOB_KEY")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with ThreadPoolExecutor(8) as pool:
        (key,) = set(pool.map(lambda _: job_key(), range(8)))
    assert len(key) == 64
    assert (tmp_path / "psenet" / "job.key").stat().st_mode & 0o777 == 0o600
