"""What a node makes of a pod's variables, and of a master whose name comes late or moves."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import psenet
from benchmarks.processes import wait_for
from psenet.errors import ConfigError, RunError
from psenet.launcher.runtime.cluster import Cluster
from psenet.launcher.runtime.job_key import job_key
from psenet.launcher.runtime.launchers import find_cluster
from psenet.launcher.runtime.rendezvous.master import Master
from psenet.launcher.runtime.rendezvous.terms import Past
from psenet.launcher.runtime.signals import StopSignals
from psenet.launcher.runtime.wire import Wire
from tests.runs import free_port, linux_only

pytestmark = linux_only


@pytest.fixture
def paddle_job(monkeypatch):
    def enter(name, master, pods=3, **more):
        monkeypatch.setattr(socket, "gethostname", lambda: name)
        variables = {"PADDLE_JOB_ID": "job", "PADDLE_NNODES": str(pods), "PADDLE_MASTER": f"{master}:36543"}
        for variable, value in (variables | more).items():
            monkeypatch.setenv(variable, value)

    return enter


@pytest.mark.parametrize(
    ("name", "master", "node_rank"),
    [
        ("job-worker-0", "127.0.0.1", 0),
        ("job-worker-1", "job-worker-0", None),
        ("job-master-0", "127.0.0.1", 0),
        ("job-worker-0", "job-master-0", None),
        ("gpu-worker-7", "127.0.0.1", 0),  # with hostNetwork, a pod has its machine's name
        ("gpu-worker-7", "job-worker-0", None),
    ],
)
def test_the_pod_that_is_given_its_own_address_leads_a_paddle_job(paddle_job, name, master, node_rank):
    paddle_job(name, master)
    cluster = find_cluster()
    assert (cluster.nodes, cluster.node_rank, cluster.master, cluster.job_id) == (3, node_rank, (master, 36543), "job")


@pytest.mark.parametrize("pods", [2, 3, 4])
def test_a_paddle_job_that_is_scaled_keeps_its_range_and_its_master(paddle_job, pods):
    paddle_job("job-worker-1", "job-worker-0", pods)
    cluster = find_cluster("2:4")
    assert (cluster.size, cluster.node_rank, cluster.master[0]) == ("2:4", None, "job-worker-0")
    assert find_cluster("2:4", master="etcd://etcd:2379/job").outlasts_any_node


def test_a_pod_trains_alone_only_if_it_is_told_to(paddle_job):
    paddle_job("job-worker-1", "job-worker-0")
    assert find_cluster(1) == Cluster()


def test_paddles_launcher_in_a_paddle_job_numbers_the_ranks(paddle_job):
    paddle_job("job-worker-1", "127.0.0.1", 2, PADDLE_TRAINER_ID="3", PADDLE_TRAINERS_NUM="4", PADDLE_LOCAL_SIZE="2")
    cluster = find_cluster()
    assert (cluster.nodes, cluster.node_rank, cluster.on_this_machine) == (4, 3, 2)


@pytest.mark.parametrize("role", [{}, {"PADDLE_TRAINER_ID": "0"}], ids=["server", "trainer"])
def test_a_master_replica_under_paddles_launcher_is_refused(paddle_job, role):
    paddle_job("job-master-0", "127.0.0.1", 2, PADDLE_PSERVERS_IP_PORT_LIST="127.0.0.1:1", **role)
    with pytest.raises(ConfigError, match="remove the Master replica"):
        find_cluster()


def test_a_run_under_plain_python_is_refused_in_a_paddle_job(paddle_job, tmp_path, monkeypatch):
    import paddle

    monkeypatch.chdir(tmp_path)
    paddle_job("job-worker-0", "127.0.0.1")
    with pytest.raises(ConfigError, match=r"one of a PaddleJob's 3 pods.*psenet run SCRIPT"):
        psenet.Run({"model": paddle.nn.Linear(1, 1)})
    assert list(tmp_path.iterdir()) == []


def test_the_index_of_an_indexed_job_is_the_node_rank(monkeypatch):
    monkeypatch.setenv("JOB_COMPLETION_INDEX", "2")
    assert find_cluster(3, master="job-0.job:7000").node_rank == 2
    assert find_cluster(3, 1, "job-0.job:7000").node_rank == 1
    assert find_cluster("1:2", master="etcd://etcd:2379/job").node_rank is None
    with pytest.raises(ConfigError, match="--node-rank is 2, but --nnodes is 2"):
        find_cluster(2, master="job-0.job:7000")


class Names(dict):
    """A resolver that asks no server."""

    lookups = 0

    def resolve(self, name):
        self.lookups += 1
        if name not in self:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return self[name]

    def wait_for_lookups(self):
        before = self.lookups
        wait_for(lambda: self.lookups > before + 1, seconds=10)


@pytest.fixture
def names(monkeypatch):
    names = Names()
    monkeypatch.setattr(socket, "gethostbyname", names.resolve)
    return names


def master_at(port, timeout):
    return Master(Cluster(nodes=2, node_rank=1, master=("job-0.job", port)), StopSignals(), timeout, Past())


def test_a_name_that_does_not_resolve_yet_is_waited_for_and_followed_when_it_moves(names):
    port = free_port()
    master = master_at(port, timeout=20)
    with ThreadPoolExecutor() as pool:
        for address in ("127.0.0.2", "127.0.0.3"):
            finding = pool.submit(master.find)
            names.wait_for_lookups()  # which find no address at first, and then one where nobody listens any more
            with socket.create_server((address, port)) as server:
                server.settimeout(10)
                names["job-0.job"] = address
                leaders_end = Wire(server.accept()[0], job_key(), leads=True)
                assert finding.result().peer_address == address
            finding.result().close()
            leaders_end.close()


def test_a_name_that_never_resolves_is_named(names):
    with pytest.raises(RunError, match=r"Gave up on node 0 at job-0.job:7000 \(the name does not resolve\)"):
        master_at(7000, timeout=0.2).find()
