"""Nodes without ranks, inside the test's own process, for what leaders and followers say to each other."""

from psenet.launcher.runs.deputy import Deputy
from psenet.launcher.runtime.cluster import Cluster
from psenet.launcher.runtime.node import Work
from psenet.launcher.runtime.rendezvous.follower import Follower
from psenet.launcher.runtime.rendezvous.leader import Leader
from psenet.launcher.runtime.rendezvous.master import Master
from psenet.launcher.runtime.rendezvous.terms import Identity, Past
from psenet.launcher.runtime.signals import StopSignals
from psenet.launcher.runtime.starter import Starter


def identity(**changes):
    fields = {"nodes": "3", "node_rank": 0, "job_id": "a", "device": "cpu", "ranks": 1, "settings": {"k": 1}}
    return Identity(**fields | changes)


class Part:
    def __init__(self, changes):
        self._identity = identity(**{"node_rank": 1} | changes)

    def introduce(self, before):
        return self._identity, None

    def set_up(self, follower, setup, number):
        return {}

    def work(self, attempt):
        return Work(print)


class NoSpares(Starter):
    def prepare_spares(self, placement, runs_main):
        pass


def follow(port, timeout=5, run_id=None, host="127.0.0.1", signals=None, **changes):
    cluster = Cluster(nodes=3, node_rank=1, master=(host, port))
    past = Past(run_id)
    signals = signals or StopSignals()
    wire = Master(cluster, signals, timeout, past).find()
    return Follower(wire, cluster, Part(changes), signals, past, NoSpares(), Deputy()).follow().result()


def leading_at(port, timeout=5, nodes="3"):
    cluster = Cluster(master=("127.0.0.1", port)).with_size(nodes)
    signals = StopSignals()
    return Leader(Master(cluster, signals, timeout, Past()).find(), identity(nodes=nodes), signals, timeout, Past())
