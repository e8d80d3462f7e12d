"""Hosts on one switch, with etcd and an S3 server beside them. This process must have a network of its own."""

import contextlib
import os
import re
import shlex
import socket
import subprocess
import sys
import threading
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.cluster import relay
from benchmarks.cluster.ledger import Ledger
from benchmarks.processes import ROOT, TAG, kill_all, tagged, wait_for
from tests.servers import EtcdServer, S3Server

_NETWORK = "10.77.0"
_SERVERS = f"{_NETWORK}.1"


def _ip(words: str, *, prefix: Sequence[str] = ()) -> None:
    subprocess.run([*prefix, "ip", *words.split()], check=True)


class Site:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.ledger = Ledger()
        self._stack = contextlib.ExitStack()
        self._count = 0

    def __enter__(self) -> "Site":
        for words in ("link set lo up", "link add switch type bridge", f"addr add {_SERVERS}/24 dev switch"):
            _ip(words)
        _ip("link set switch address 02:00:00:00:00:01 up")  # else it changes with the hosts
        for name in ("etcd", "s3"):
            (self.folder / name).mkdir()
        self.etcd = self._stack.enter_context(EtcdServer(self.folder / "etcd", also_on=_SERVERS))
        self.s3 = self._stack.enter_context(S3Server(self.folder / "s3"))
        front = socket.create_server((_SERVERS, self.s3.port))
        arguments = (front, ("127.0.0.1", self.s3.port), self.ledger.tap)
        threading.Thread(target=relay.serve, args=arguments, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def add_host(self) -> "Host":
        self._count += 1
        return self._stack.enter_context(contextlib.closing(Host(self, self._count)))

    def place(self, job: str) -> list[str]:
        """The options that put a job here."""
        return ["--master", f"etcd://{_SERVERS}:{self.etcd.port}/{job}", "--checkpoint", f"s3://{self.s3.BUCKET}/{job}"]


class Host:
    """It has its own name, address, processes, working folder and cache."""

    def __init__(self, site: Site, number: int) -> None:
        self.name = f"host{number}"
        self.process: subprocess.Popen[bytes] | None = None
        self.is_cut_off = False
        self._site = site
        self._folder = site.folder / self.name
        self._folder.mkdir()
        self._log = self._folder / "output.log"
        self._log.touch()
        self._began_at = 0
        self._tag = uuid.uuid4().hex
        # The relay holds the namespace.
        relaying = [sys.executable, relay.__file__, "127.0.0.1", str(site.s3.port), _SERVERS]
        script = f"ip link set lo up && exec {shlex.join([relaying[0], '-I', *relaying[1:]])}"
        self._relay = subprocess.Popen(["unshare", "--net", "sh", "-c", script])
        network = f"/proc/{self._relay.pid}/ns/net"
        wait_for(lambda: os.readlink(network) != os.readlink("/proc/self/ns/net"))
        self._inside = ["nsenter", f"--net={network}"]
        _ip(f"link add {self.name} type veth peer name eth0 netns {self._relay.pid}")
        _ip(f"link set {self.name} master switch up")
        _ip(f"addr add {_NETWORK}.{number + 1}/24 dev eth0", prefix=self._inside)
        _ip("link set eth0 up", prefix=self._inside)

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    @property
    def output(self) -> str:
        """Of its present command."""
        with self._log.open("rb") as log:
            log.seek(self._began_at)
            return log.read().decode(errors="replace")

    @property
    def leads(self) -> bool:
        roles = re.findall(r"This node (leads the job|has lost its lease)", self.output)
        return self.is_running and roles[-1:] == ["leads the job"]

    def start(self, arguments: Sequence[object], env: Mapping[str, str] | None = None) -> None:
        command = shlex.join([sys.executable, str(ROOT / "dist_train.py"), *map(str, arguments)])
        apart = ["unshare", "--uts", "--pid", "--fork", "--mount-proc"]
        variables = os.environ | self._site.s3.variables | {TAG: self._tag, "XDG_CACHE_HOME": str(self._folder)}
        variables |= {"PSENET_JOB_KEY": "of the benchmark", "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
        variables.pop("PYTHONDONTWRITEBYTECODE", None)
        self._began_at = self._log.stat().st_size
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [*self._inside, *apart, "sh", "-c", f"hostname {self.name}; {command}; exit $?"],
                cwd=self._folder,
                env=variables | dict(env or {}),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def terminate(self) -> None:
        """SIGTERM, to the command alone."""
        for process in tagged(self._tag):
            if process.cmdline()[1:2] == [str(ROOT / "dist_train.py")]:
                process.terminate()

    def kill(self) -> None:
        """Its connections close, unless it is cut off."""
        kill_all(tagged(self._tag))
        if self.process:
            self.process.wait()

    def cut_off(self) -> None:
        """Its packets vanish, and nothing tells either side."""
        self.is_cut_off = True
        _ip(f"link set {self.name} nomaster")

    def reconnect(self) -> None:
        self.is_cut_off = False
        _ip(f"link set {self.name} master switch")

    def close(self) -> None:
        self.kill()
        self._relay.kill()
        self._relay.wait()


def await_steps(hosts: Sequence[Host], nodes: int | None = None, count: int = 3, seconds: float = 180) -> Host:
    """Returns the leader, once it has made `count` more steps on the nodes that it has by then.

    The job must log every step.
    """
    known = {host: len(host.output) for host in hosts}

    def has_stepped(host: Host) -> bool:
        output = host.output
        start = output.rfind("Training on ")
        is_wanted = nodes is None or output.startswith(f"Training on {nodes} node", start)
        return is_wanted and output.count("LR: ", max(start, known[host])) >= count

    def leaders() -> list[Host]:
        return [host for host in hosts if host.leads and not host.is_cut_off and has_stepped(host)]

    return wait_for(leaders, seconds, "the job makes no steps", pause=0.2)[0]
