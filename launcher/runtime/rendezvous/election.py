"""Who leads a job, as etcd has it.

`/psenet/JOB/leader` names the last node that was elected, and the revision at which it was written is that leader's
term. `/psenet/JOB/lease` is there while that node renews its lease. A node is elected by one transaction, which
requires that the lease is gone and that the leader is still the one it has read.
"""

import base64
import contextlib
import errno
import json
import os
import threading
import time
import uuid
from dataclasses import dataclass, replace
from typing import Any

from psenet.errors import ConfigError, StorageError
from psenet.launcher.runtime.cluster import Etcd
from psenet.launcher.runtime.rendezvous.terms import Ending

#: The shortest that etcd grants by default. A lease that runs out under a live leader only holds up its writes.
_LEASE_SECONDS = 2
_RENEW_SECONDS = 0.4
#: A leader counts on its lease for this much less than etcd does.
_MARGIN_SECONDS = 0.25
#: On a busy machine a renewal may be this late, without that being worth a word.
_LATE_SECONDS = 2
_REQUEST_SECONDS = 2
_VERSION = 1
#: For TLS, as `etcdctl` takes them.
_CERTIFICATES = {"ca_cert": "ETCDCTL_CACERT", "cert_cert": "ETCDCTL_CERT", "cert_key": "ETCDCTL_KEY"}


@dataclass(frozen=True, kw_only=True)
class Record:
    host: str
    port: int
    #: The same for all leaders of a job, and for a node that comes late with the same `command`, which is a digest.
    launch: str
    command: str
    ending: dict[str, Any] | None = None
    #: These two are not stored.
    term: int = 0
    is_held: bool = False

    def to_json(self) -> str:
        stored = {name: value for name, value in vars(self).items() if name not in ("term", "is_held")}
        return json.dumps({"format_version": _VERSION, **stored})


class Election:
    """Each call raises `OSError` while etcd does not answer."""

    def __init__(self, etcd: Etcd) -> None:
        try:
            import etcd3gw
        except ImportError:
            raise ConfigError(
                '--master etcd://… needs the extra "etcd". In the clone, run: pip install ".[etcd]"'
            ) from None
        self.job = etcd.job
        self._etcd = etcd
        certificates = {option: os.environ[name] for option, name in _CERTIFICATES.items() if os.environ.get(name)}
        options = {"protocol": "https" if certificates else "http", "timeout": _REQUEST_SECONDS, "api_path": "/v3/"}
        self._clients = [etcd3gw.Etcd3Client(host, port, **options, **certificates) for host, port in etcd.endpoints]
        for client in self._clients:
            client.session.trust_env = False  # no proxy
        self._failure = etcd3gw.exceptions.Etcd3Exception
        self._leader = _encoded(f"/psenet/{etcd.job}/leader")
        self._lease = _encoded(f"/psenet/{etcd.job}/lease")

    @property
    def endpoint(self) -> tuple[str, int]:
        return self._clients[0].host, self._clients[0].port

    def read(self) -> Record | None:
        answer = self._post("kv/txn", success=[{"request_range": {"key": key}} for key in (self._leader, self._lease)])
        leaders, leases = (part["response_range"].get("kvs") for part in answer["responses"])
        if not leaders:
            return None
        try:
            fields = json.loads(base64.b64decode(leaders[0]["value"]))
            if fields.pop("format_version") == _VERSION:
                return Record(**fields, term=int(leaders[0]["mod_revision"]), is_held=bool(leases))
        except (ValueError, TypeError, KeyError, AttributeError):
            pass
        raise ConfigError(
            f"--master: the key /psenet/{self.job}/leader in etcd is not from this version of psenet. "
            "Delete it, or give the job another name."
        )

    def stand(self, last: Record | None, host: str, port: int, command: str = "") -> "Term | None":
        """None if another node was quicker."""
        if last and (not last.ending or last.command == command):
            record = Record(host=host, port=port, launch=last.launch, command=last.command)
        else:
            record = Record(host=host, port=port, launch=uuid.uuid4().hex, command=command)
        asked_at = time.monotonic()
        lease, seconds = self.grant()
        is_vacant = {"key": self._lease, "target": "CREATE", "create_revision": 0}
        answer = self._post(
            "kv/txn",
            compare=[self._is_still(last.term if last else 0), is_vacant],
            success=[self._put(self._leader, record.to_json()), self._put(self._lease, host, lease)],
        )
        if not answer.get("succeeded"):
            return None
        return Term(self, replace(record, term=int(answer["header"]["revision"])), lease, asked_at + seconds)

    def grant(self) -> tuple[str, int]:
        """A new lease, and its seconds."""
        answer = self._post("lease/grant", TTL=_LEASE_SECONDS)
        return answer["ID"], int(answer["TTL"])

    def renew(self, lease: str) -> int:
        """Its seconds, or 0 if it has run out."""
        answer = self._post("lease/keepalive", ID=lease)
        if "result" not in answer:
            raise OSError(errno.EIO, "etcd has no leader of its own")
        return max(0, int(answer["result"].get("TTL", 0)))

    def hold_again(self, record: Record, lease: str) -> bool:
        """False if another node was elected meanwhile."""
        puts = [self._put(self._lease, record.host, lease)]
        return bool(self._post("kv/txn", compare=[self._is_still(record.term)], success=puts).get("succeeded"))

    def leave(self, record: Record) -> None:
        changes = [{"request_delete_range": {"key": self._lease}}]
        if record.ending:
            changes.append(self._put(self._leader, record.to_json()))
        self._post("kv/txn", compare=[self._is_still(record.term)], success=changes)

    def _is_still(self, term: int) -> dict[str, Any]:
        return {"key": self._leader, "target": "MOD", "mod_revision": term}

    def _put(self, key: str, value: str, lease: str = "0") -> dict[str, Any]:
        return {"request_put": {"key": key, "value": _encoded(value), "lease": lease}}

    def _post(self, path: str, **request: Any) -> Any:
        client = self._clients[0]
        try:
            answer = client.post(client.get_url(path), json=request)
            if not isinstance(answer, dict) or not answer.keys() & {"header", "result", "error"}:
                raise ValueError(answer)
            return answer
        except (self._failure, ValueError) as error:
            self._clients = [*self._clients[1:], client]
            raise OSError(errno.EIO, _reason(error)) from None


class Term:
    """An elected leader's time in office, and its `Mandate`. A thread renews the lease."""

    def __init__(self, election: Election, record: Record, lease: str, expires_at: float) -> None:
        self.record = record
        self.job = election.job
        self.term = record.term
        #: Whether another node is known to have been elected since.
        self.is_lost = False
        self._election = election
        self._lease = lease
        self._expires_at = expires_at
        self._has_ended = False
        self._changed = threading.Condition()
        self._renewer = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)
        self._renewer.start()

    def is_confirmed(self) -> bool:
        """Whether no other node can be leading now. It waits for a renewal that is only late."""

        def is_known() -> bool:
            return self.is_lost or time.monotonic() < self._expires_at - _MARGIN_SECONDS

        with self._changed:
            seconds = self._expires_at + _LATE_SECONDS - time.monotonic()
            return self._changed.wait_for(is_known, max(0, seconds)) and not self.is_lost

    def check(self) -> None:
        if self.is_confirmed():
            return
        if self.is_lost:
            raise StorageError("Another node leads the job now, so this one writes nothing more.") from None
        doubt = OSError(errno.ETIMEDOUT, "etcd does not confirm that this node leads")
        raise StorageError(f"{doubt.strerror}. Any earlier checkpoint is kept. Check etcd.") from doubt

    def end(self, ending: Ending | None) -> None:
        """Without an `ending`, the job goes on under the next leader."""
        with self._changed:
            if self._has_ended:
                return
            self._has_ended = True
            self._changed.notify_all()
        self._renewer.join()
        self._expires_at = 0
        with contextlib.suppress(OSError):  # then the lease runs out
            self._election.leave(replace(self.record, ending=vars(ending) if ending else None))

    def _keep_renewing(self) -> None:
        while not self.is_lost:
            with self._changed:
                if self._changed.wait_for(lambda: self._has_ended, _RENEW_SECONDS):
                    return
            with contextlib.suppress(OSError):
                self._renew()

    def _renew(self) -> None:
        asked_at = time.monotonic()
        seconds = self._election.renew(self._lease)
        if not seconds:
            lease, seconds = self._election.grant()
            self.is_lost = not self._election.hold_again(self.record, lease)
            self._lease = lease
        with self._changed:
            self._expires_at = asked_at + seconds
            self._changed.notify_all()


def _encoded(text: str) -> str:
    return base64.b64encode(text.encode()).decode()


def _reason(error: BaseException) -> str:
    """The client's own text is a chain of Python objects."""
    if isinstance(error, ValueError):
        return "that is no etcd"
    answer = getattr(error, "detail_text", None)
    if error.__context__ is None:
        with contextlib.suppress(ValueError, KeyError, TypeError):
            return str(json.loads(answer or "")["message"])
        return "that is no etcd 3.4 or later, or it wants TLS"
    while error.__context__:
        error = error.__context__
    return str(getattr(error, "strerror", None) or error)
