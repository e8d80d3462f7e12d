"""Finds the job's leader, which may be this very node: the one that `--master` names, or the one that etcd elects."""

import logging
import socket
import time
from dataclasses import dataclass, replace

from psenet.errors import ConfigError, Interrupted, RunError
from psenet.launcher.runtime.cluster import Cluster
from psenet.launcher.runtime.job_key import how_to_share, job_key
from psenet.launcher.runtime.rendezvous import addresses
from psenet.launcher.runtime.rendezvous.election import Election, Record, Term
from psenet.launcher.runtime.rendezvous.terms import FIRST_NOTICE_SECONDS, GO_ON, NOTICE_SECONDS, Ending, Past, Witness
from psenet.launcher.runtime.signals import StopSignals
from psenet.launcher.runtime.wire import Wire, WrongKey, silence_for

_log = logging.getLogger(__name__)

_PAUSE_SECONDS = 0.1
_CONNECT_SECONDS = 2
#: An etcd that has never answered is more likely a wrong address than an outage.
_FIRST_CONTACT_SECONDS = 20
#: How long a node leaves the lead to those that may hold more of the run. They may still be taking their ranks'
#: states, or, if the leader fell silent, not have noticed yet.
_DEPUTYS_DELAY = 0.5
_SURVIVORS_DELAY = 5
_NEWCOMERS_DELAY = 12


@dataclass(frozen=True)
class Office:
    """This node leads."""

    cluster: Cluster
    #: Where the others come, if there are any.
    server: socket.socket | None = None
    #: If it was elected, and whether the job had a leader before.
    term: Term | None = None
    is_inherited: bool = False

    def close(self) -> None:
        if self.server:
            self.server.close()
        if self.term:
            self.term.end(None)


class Master:
    """Node 0 leads, at the address of `--master`."""

    def __init__(self, cluster: Cluster, signals: StopSignals, timeout: float, past: Past) -> None:
        self._cluster = cluster
        self._signals = signals
        self._timeout = timeout
        self._past = past
        host, port = cluster.master
        self._sought = f"node 0 at {host}:{port}"
        self._remedy = "Check --master, that one node has --node-rank 0, and that no firewall is in the way."

    def find(
        self,
    ) -> Office | Wire | Ending:
        began = time.monotonic()
        notice_at = began + FIRST_NOTICE_SECONDS
        while True:
            if signal := self._signals.received:
                raise Interrupted(f"Stopped by {signal} while waiting for {self._sought}. Any checkpoint is whole.")
            obstacle = ""
            try:
                if found := self._try():
                    return found
            except OSError as error:
                reason = "the name does not resolve" if isinstance(error, socket.gaierror) else error.strerror
                obstacle = f" ({reason or error})"
            left = began + self._patience - time.monotonic()
            if left < 0:
                option = " (--node-timeout)" if self._patience == self._timeout else ""
                remedy = GO_ON if self._past.run_id else self._remedy
                raise RunError(f"Gave up on {self._sought}{obstacle} after {self._patience:g} s{option}. {remedy}")
            if time.monotonic() >= notice_at:
                notice_at += NOTICE_SECONDS
                _log.warning(f"Waiting for {self._sought}{obstacle}, for up to {left:.0f} s.")
            time.sleep(_PAUSE_SECONDS)

    @property
    def _patience(self) -> float:
        return self._timeout

    def _try(self) -> Office | Wire | Ending | None:
        """Raises `OSError` for what may pass."""
        host, port = self._cluster.master
        if self._cluster.node_rank != 0:
            return self._connect(host, port)
        if self._cluster.nodes == 1:
            return Office(self._cluster)
        try:
            return Office(self._cluster, addresses.listen(host, port))
        except OSError as error:
            raise ConfigError(
                f"--master: node 0 cannot listen on port {port} ({error.strerror}). Give all nodes another port, "
                "and check that only one of them has --node-rank 0."
            ) from None

    def _connect(self, host: str, port: int) -> Wire:
        key = job_key()
        connection = addresses.connect(host, port, _CONNECT_SECONDS)
        try:
            return Wire(connection, key, leads=False, silence=silence_for(self._cluster))
        except WrongKey:
            raise ConfigError(f"The node at {host}:{port} has another job key. {how_to_share()}") from None


class ElectedMaster(Master):
    """A node stands for election only if it cannot reach the last leader. So etcd's own outages change nothing."""

    def __init__(
        self, cluster: Cluster, signals: StopSignals, timeout: float, past: Past, witness: Witness, command: str
    ) -> None:
        """`command` is a digest of what the nodes of one job have in common."""
        super().__init__(cluster, signals, timeout, past)
        self._witness = witness
        self._command = command
        assert cluster.etcd
        self._etcd = cluster.etcd
        self._election = Election(cluster.etcd)
        self._sought = f"etcd at {cluster.etcd}"
        self._remedy = "Check --master, and that no firewall is in the way."
        self._has_answered = False
        #: The last leader that this node has been with, or has failed to reach.
        self._known: Record | None = None
        self._vacant_since: float | None = None

    def find(
        self,
    ) -> Office | Wire | Ending:
        self._vacant_since = None
        return super().find()

    @property
    def _patience(self) -> float:
        return self._timeout if self._has_answered else min(self._timeout, _FIRST_CONTACT_SECONDS)

    def _try(self) -> Office | Wire | Ending | None:
        self._sought = f"etcd at {self._etcd}"
        record = self._election.read()
        self._has_answered = True
        if record and record.ending and self._known and self._known.launch == record.launch:
            return Ending(**record.ending)
        if record is None or record.ending:
            return self._stand(record)
        self._sought = f"the leader at {record.host}:{record.port}"
        if record.is_held or not (self._known and self._known.term == record.term):
            self._known = record
            self._vacant_since = None
            return self._join(record)
        self._vacant_since = self._vacant_since or time.monotonic()
        return self._stand(record) if time.monotonic() >= self._vacant_since + self._delay else None

    @property
    def _delay(self) -> float:
        if self._witness.holds_states:
            return 0
        if not self._past.attempt:
            return _NEWCOMERS_DELAY
        return _DEPUTYS_DELAY if self._witness.is_briefed or not self._past.loss else _SURVIVORS_DELAY

    def _join(self, record: Record) -> Wire | None:
        try:
            return self._connect(record.host, record.port)
        except ConfigError:
            if record.is_held and not self._past.attempt:
                raise
            return None  # the port has found another use, or the stranger is the one who leads

    def _stand(self, last: Record | None) -> Office | None:
        etcd_host, etcd_port = self._election.endpoint
        host = addresses.own_address_towards(etcd_host, etcd_port)
        if addresses.is_loopback(host):  # etcd is on this machine, and the others know that by the same name
            host = etcd_host
        server = addresses.listen(host, 0)
        term = None
        try:
            term = self._election.stand(last, host, server.getsockname()[1], self._command)
        finally:
            if term is None:
                server.close()
        if term is None:
            return None
        self._known = term.record
        name = (f"etcd {term.record.launch}",)
        cluster = self._cluster
        cluster = replace(cluster, launches=cluster.launches + name, earlier_launches=cluster.earlier_launches + name)
        _log.info("This node leads the job, as node 0.")
        return Office(cluster, server, term, is_inherited=last is not None and not last.ending)
