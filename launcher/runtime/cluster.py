"""Which node of how many this process is, and where node 0 listens: from the options, or from a launcher."""

import itertools
import os
import re
import socket
from dataclasses import dataclass, replace

import psutil

from psenet.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Cluster:
    #: Who said so, for messages.
    name: str = "--nnodes"
    nodes: int = 1
    node_rank: int = 0
    master: tuple[str, int] = ("127.0.0.1", 0)
    #: A launcher that starts a process for each device makes each a node of one rank. Several then share a machine.
    one_rank_each: bool = False
    on_this_machine: int = 1
    local_index: int = 0
    #: Whether those share out the machine's devices as tasks of `srun`, and may so get more than one.
    are_slurm_tasks: bool = False
    #: Nodes with another belong to another job.
    job_id: str = ""
    #: How a launcher names this start of the command, and its earlier starts, whose run this one must continue.
    launches: tuple[str, ...] = ()
    earlier_launches: tuple[str, ...] = ()


ONE_MACHINE = Cluster()


def find_cluster(nnodes: int | None = None, node_rank: int | None = None, master: str | None = None) -> Cluster:
    """The options win over a launcher's variables."""
    cluster = _from_paddle() or _from_slurm() or ONE_MACHINE
    if nnodes is not None and nnodes != cluster.nodes:
        cluster = ONE_MACHINE
        if not isinstance(nnodes, int) or nnodes < 1:
            raise ConfigError(f"--nnodes is {nnodes!r}. Set it to 1 or more, or leave it out.")
        if nnodes > 1 and (node_rank is None or master is None):
            raise ConfigError(
                f"--nnodes is {nnodes}, so each node also needs its own --node-rank, counted from 0, "
                "and --master HOST:PORT, where HOST is node 0 and PORT is any free port there."
            )
    cluster = replace(
        cluster,
        nodes=nnodes or cluster.nodes,
        node_rank=cluster.node_rank if node_rank is None else node_rank,
        master=cluster.master if master is None else _address(master),
        job_id=os.environ.get("PSENET_JOB_ID", cluster.job_id),
    )
    if "SLURM_JOB_ID" in os.environ:
        cluster = _in_slurm_job(cluster)
    if cluster.node_rank not in range(cluster.nodes):
        raise ConfigError(
            f"--node-rank is {cluster.node_rank!r}, but --nnodes is {cluster.nodes}. Number the nodes from 0."
        )
    return cluster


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
    return Cluster(
        name="Paddle's launcher",
        nodes=nodes,
        node_rank=int(variables["PADDLE_TRAINER_ID"]),
        master=_address(master) if nodes > 1 else ONE_MACHINE.master,
        one_rank_each=True,
        on_this_machine=int(variables.get("PADDLE_LOCAL_SIZE", nodes)),
        local_index=int(variables.get("PADDLE_LOCAL_RANK", 0)),
        launches=(launch,),
        earlier_launches=(launch,),
    )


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


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or ":" in host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise ConfigError(f"--master is {text!r}. Give node 0's name or IPv4 address and a port, such as node0:7000.")
    return host, int(port)
