"""Finds a job's nodes from the options, and from the variables that a launcher or a scheduler has set."""

import itertools
import logging
import os
import re
import socket
from dataclasses import replace

import psutil

from psenet.errors import ConfigError
from psenet.launcher.runtime.cluster import ONE_MACHINE, Cluster

_log = logging.getLogger(__name__)

#: The number of a pod of a Kubernetes Indexed Job.
_INDEX = "JOB_COMPLETION_INDEX"
_PADDLE_JOB = "The PaddleJob"


def find_cluster(nnodes: int | str | None = None, node_rank: int | None = None, master: str | None = None) -> Cluster:
    """The options win over a launcher's variables."""
    _refuse_parameter_servers()
    cluster = _from_paddle() or _from_slurm() or _from_paddle_job() or ONE_MACHINE
    if nnodes is not None:
        most = cluster.with_size(nnodes).nodes
        # A PaddleJob may be scaled, and each pod is told the number of pods at the time when it was made.
        is_launchers = most > 1 if cluster.name == _PADDLE_JOB else most == cluster.nodes
        if not is_launchers:
            cluster = _from_options(nnodes, node_rank, master)
        cluster = cluster.with_size(nnodes)
    elif cluster is ONE_MACHINE and _INDEX in os.environ:
        _log.warning("This pod of an Indexed Job trains alone. For all to train one run, give --nnodes and --master.")
    if master is not None:
        cluster = cluster.with_master(master)
    if node_rank is not None:
        cluster = replace(cluster, node_rank=node_rank)
    if cluster.etcd:  # its nodes may come from any number of a scheduler's jobs
        cluster = replace(cluster, node_rank=None, job_id=f"etcd {cluster.etcd.job}")
    cluster = replace(cluster, job_id=os.environ.get("PSENET_JOB_ID", cluster.job_id))
    if "SLURM_JOB_ID" in os.environ:
        cluster = _in_slurm_job(cluster)
    if cluster.node_rank not in (None, *range(cluster.nodes)):
        raise ConfigError(
            f"--node-rank is {cluster.node_rank!r}, but --nnodes is {cluster.size}. Number the nodes from 0."
        )
    return cluster


def _from_options(nnodes: int | str, node_rank: int | None, master: str | None) -> Cluster:
    cluster = ONE_MACHINE.with_size(nnodes)
    if cluster.nodes == 1:
        return cluster
    if master is None and cluster.min_nodes:
        raise ConfigError(
            f"--nnodes is {nnodes}, so each node also needs --master: either etcd://HOST:PORT/JOB, or HOST:PORT, "
            "where HOST is the node that has --node-rank 0 and PORT is any free port there."
        )
    index = os.environ.get(_INDEX, "")
    node_rank = int(index) if node_rank is None and index.isdecimal() else node_rank
    if master is None or (node_rank is None and not (cluster.min_nodes or cluster.with_master(master).etcd)):
        raise ConfigError(
            f"--nnodes is {nnodes}, so each node also needs its own --node-rank, counted from 0, "
            "and --master HOST:PORT, where HOST is node 0 and PORT is any free port there."
        )
    return replace(cluster, node_rank=node_rank)


def launched_by_paddle() -> bool:
    """Whether `python -m paddle.distributed.launch` has started this process."""
    return "PADDLE_TRAINER_ID" in os.environ


def _from_paddle() -> Cluster | None:
    if not launched_by_paddle():
        return None
    variables, launcher = os.environ, psutil.Process(os.getppid())
    nodes = int(variables.get("PADDLE_TRAINERS_NUM", 1))
    # The launcher has kept this port free for the ranks' store, which gets a new one at each restart instead.
    master = variables.get("PADDLE_MASTER") or variables.get("PADDLE_TRAINER_ENDPOINTS", "").partition(",")[0]
    launch = f"{socket.gethostname()} {launcher.pid} {launcher.create_time():.0f}"
    cluster = Cluster(
        name="Paddle's launcher",
        nodes=nodes,
        node_rank=int(variables["PADDLE_TRAINER_ID"]),
        one_rank_each=True,
        on_this_machine=int(variables.get("PADDLE_LOCAL_SIZE", nodes)),
        local_index=int(variables.get("PADDLE_LOCAL_RANK", 0)),
        launches=(launch,),
        earlier_launches=(launch,),
    )
    return cluster.with_master(master, "PADDLE_MASTER") if nodes > 1 else cluster


def _refuse_parameter_servers() -> None:
    if "PADDLE_PSERVERS_IP_PORT_LIST" in os.environ:
        raise ConfigError(
            "Paddle's launcher has started parameter servers, which psenet does not use. Leave out --server_num and "
            "--trainer_num. In a PaddleJob, remove the Master replica, or run psenet without that launcher."
        )


def is_one_of_several_pods() -> bool:
    """Whether a PaddleJob has started this same command in other pods, with no launcher between."""
    cluster = None if launched_by_paddle() else _from_paddle_job()
    return cluster is not None and cluster.nodes > 1


def _from_paddle_job() -> Cluster | None:
    """Kubeflow's operator gives no pod a number. The first gets its own address as the master, the others its name."""
    variables = os.environ
    if not (variables.get("PADDLE_NNODES") and variables.get("PADDLE_MASTER")):
        return None
    cluster = Cluster(name=_PADDLE_JOB, job_id=variables.get("PADDLE_JOB_ID", ""))
    cluster = cluster.with_size(variables["PADDLE_NNODES"], "PADDLE_NNODES")
    cluster = cluster.with_master(variables["PADDLE_MASTER"], "PADDLE_MASTER")
    return replace(cluster, node_rank=0 if cluster.nodes == 1 or _is_this_host(cluster.master[0]) else None)


def _is_this_host(host: str) -> bool:
    """No name is looked up, since the first pod's may not resolve yet."""
    addresses = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    return host in addresses or host.partition(".")[0] == socket.gethostname().partition(".")[0]


def _from_slurm() -> Cluster | None:
    """Only `srun` sets the variables of a step. A batch script by itself runs on one node."""
    variables = os.environ
    tasks = int(variables.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks == 1 or _typed_into_srun_shell():
        return None
    job, step = int(variables["SLURM_JOB_ID"]), int(variables.get("SLURM_STEP_ID", 0))
    on_this_machine = -(-tasks // int(variables["SLURM_STEP_NUM_NODES"]))
    return Cluster(
        name="srun",
        nodes=tasks,
        node_rank=int(variables["SLURM_PROCID"]),
        # Below the ports that Linux hands out by itself, and apart for jobs that share a machine.
        master=(first_host(variables["SLURM_STEP_NODELIST"]), 20_000 + (job * 16 + step) % 12_000),
        one_rank_each=on_this_machine > 1,
        are_slurm_tasks=on_this_machine > 1,
        on_this_machine=on_this_machine,
        local_index=int(variables.get("SLURM_LOCALID", 0)),
        job_id=f"slurm {job}.{step}",
    )


def _typed_into_srun_shell() -> bool:
    """`srun --pty bash` sets a step's variables too, though only one task runs what is typed there.

    An `srun` that is typed there passes the mark of the terminal on. Its tasks are told by having no terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    this = psutil.Process()
    for task, parent in itertools.pairwise([this, *this.parents()]):
        if parent.name().startswith("slurmstepd"):
            return task != this and task.terminal() is not None
    return True


def _in_slurm_job(cluster: Cluster) -> Cluster:
    """A requeued job keeps its id. Commands that follow each other within one start are no restarts."""
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    *earlier, present = (f"slurm {os.environ['SLURM_JOB_ID']} start {number}" for number in range(restarts + 1))
    return replace(
        cluster, launches=(*cluster.launches, present), earlier_launches=(*cluster.earlier_launches, *earlier)
    )


def first_host(node_list: str) -> str:
    """`gpu[07-09,12],cpu3` gives `gpu07`."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", node_list).partition(",")[0]
