"""Elections in a real etcd."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import psenet
from benchmarks.processes import wait_for
from psenet.errors import ConfigError, RunError, StorageError
from psenet.launcher.runtime.launchers import find_cluster
from psenet.launcher.runtime.rendezvous.election import Election
from psenet.launcher.runtime.rendezvous.terms import Ending
from psenet.system import files
from psenet.system.locks import locked
from tests.runs import TINY, free_port, linux_only
from tests.servers import EtcdServer

pytestmark = linux_only


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    with EtcdServer(tmp_path_factory.mktemp("etcd")) as server:
        yield server


def election_at(master):
    return Election(find_cluster("1:9", master=master).etcd)


def test_of_nodes_that_stand_together_exactly_one_is_elected(etcd):
    rng = random.Random(0)
    nodes = [election_at(etcd.master("race")) for _ in range(6)]
    terms = []
    with ThreadPoolExecutor(len(nodes)) as pool:
        for _ in range(10):
            last = nodes[0].read()
            standing = rng.sample(nodes, rng.randint(1, len(nodes)))
            (term,) = filter(None, pool.map(lambda node, last=last: node.stand(last, "host", 1), standing))
            assert nodes[0].stand(nodes[0].read(), "host", 1) is None
            term.end(None)
            assert nodes[0].stand(last, "host", 1) is None  # from a reading that is out of date
            terms.append(term)
    assert [term.term for term in terms] == sorted({term.term for term in terms})
    assert len({term.record.launch for term in terms}) == 1


def test_a_job_that_has_ended_says_how_and_only_another_command_is_another_launch(etcd):
    election = election_at(etcd.master("ends"))
    first = election.stand(None, "host", 1)
    first.end(Ending(outcome={"step": 3}))
    record = election.read()
    assert Ending(**record.ending).result() == {"step": 3}
    late = election.stand(record, "host", 1)
    late.end(Ending())
    other = election.stand(election.read(), "host", 1, "another command")
    other.end(None)
    assert first.record.launch == late.record.launch != other.record.launch


def test_a_leader_that_cannot_reach_etcd_stops_writing_before_its_successor_begins(etcd, tmp_path, monkeypatch):
    cut_off = election_at(etcd.master("cut"))
    first = cut_off.stand(None, "a", 1)
    other = election_at(etcd.master("cut"))

    def write(text):
        with files.writing_to(tmp_path):
            files.save_text(tmp_path / "file", text)

    with pytest.raises(StorageError), locked(tmp_path, first):  # noqa: PT012
        write("first")
        with monkeypatch.context() as patch:
            patch.setattr(cut_off._clients[0], "port", free_port())
            second = wait_for(lambda: other.stand(other.read(), "b", 1))
            with pytest.raises(StorageError) as doubt:
                write("second")
            assert files.may_pass(doubt.value)
        wait_for(lambda: first.is_lost)
        write("third")
    assert (tmp_path / "file").read_text() == "first"
    second.end(None)
    first.end(Ending())
    assert other.read().ending is None


def test_a_lease_that_has_run_out_is_taken_again_if_nobody_else_leads(etcd, monkeypatch):
    election = election_at(etcd.master("lapse"))
    term = election.stand(None, "a", 1)
    watcher = election_at(etcd.master("lapse"))
    with monkeypatch.context() as patch:
        patch.setattr(election._clients[0], "port", free_port())
        wait_for(lambda: not watcher.read().is_held)
    wait_for(term.is_confirmed)
    assert watcher.read().term == term.term
    term.end(None)


def test_the_next_endpoint_serves_when_one_is_down(etcd):
    election = election_at(f"etcd://127.0.0.1:{free_port()},127.0.0.1:{etcd.port}/several")
    with pytest.raises(OSError, match="refused"):
        election.read()
    assert election.read() is None


def test_an_etcd_that_is_not_there_is_named(tmp_path):
    def train(port):
        psenet.train(
            TINY, checkpoint=tmp_path / "run", nnodes="1:2", master=f"etcd://127.0.0.1:{port}/a", node_timeout=1
        )

    with pytest.raises(RunError, match=r"Gave up on etcd at 127.0.0.1:\d+ \(Connection refused\)"):
        train(free_port())
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(RunError, match="timed out"):
        train(mute.getsockname()[1])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("4:2", 0, "a:1"), r"whose MIN is above its MAX\. Write 2:4"),
        (("0:2", 0, "a:1"), "--nnodes is '0:2'"),
        (("2-4", 0, "a:1"), "a range such as 2:4"),
        (("1:2", None, None), "each node also needs --master"),
        (("1:2", 2, "a:1"), "--node-rank is 2, but --nnodes is 1:2"),
        (("1:2", None, "etcd://a:1"), "a name for the job"),
        (("1:2", None, "etcd://a/job"), "etcd://etcd0:2379/my-job"),
        (("1:2", None, "http://a:1/job"), "Give etcd's address"),
        (("1:2", None, "etcd://me:secret@a:1/job"), "^(?!.*secret).*Give etcd's address"),
    ],
)
def test_options_that_name_no_job_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        find_cluster(*options)
