"""A run's folder in a real object store, behind a proxy that can watch, hold and refuse requests."""

import contextlib
import http.client
import http.server
import json
import signal
import sys
import threading
import time
import uuid
from dataclasses import dataclass
from urllib.parse import urlsplit

import numpy as np
import pytest

from psenet.errors import CheckpointError, ConfigError, StorageError
from psenet.launcher.runs import best, saver
from psenet.launcher.runs.checkpoint import Manifest, State
from psenet.launcher.runs.destination import Destination
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runs.metrics import read_rows
from psenet.launcher.runs.overwriting import make_room
from psenet.launcher.runs.saved_model import open_model
from psenet.launcher.runs.stores import Need, lease, store_at
from psenet.launcher.runtime.cluster import ONE_MACHINE
from psenet.system import aws, bucket, files, locks
from psenet.system.logs import messages_to
from tests.runs import free_port, linux_only

#: Holds an address in another process. It saves each step when a file tells it to.
HOLDER = """
import sys, time
from pathlib import Path
from tests.launcher.runs.stores.test_bucket_store import Term, claimed, save
with claimed(sys.argv[1], Term(int(sys.argv[2])) if sys.argv[2:] else None) as folder:
    for step in range(1, 100):
        while not Path(f"go-{step}").exists():
            time.sleep(0.01)
        save(folder, step)
        Path(f"saved-{step}").touch()
"""
RESUMER = """
import sys
from tests.launcher.runs.stores.test_bucket_store import claimed
with claimed(sys.argv[1]):
    pass
"""


@dataclass
class Term:
    term: int
    job: str = "job"
    error: StorageError | None = None

    def check(self):
        if self.error:
            raise self.error


@contextlib.contextmanager
def claimed(address, mandate=None, overwrite=False):
    destination = Destination.of("run", address, not overwrite, overwrite)
    destination.check()
    with destination.claimed(ONE_MACHINE, mandate=mandate):
        yield destination.folder


def save(folder, step, run="first", size=4, is_best=False):
    """As the recorder does: a row, its checkpoint, any best weights, and then a row that comes after those."""

    def append(event):
        with folder.metrics.open("a") as file:
            print(json.dumps({"event": event, "step": step, "time": 0, "run": run}), file=file)

    append("train")
    weights = {"w": np.full(size, step, np.float32)}
    place = {"epoch": 0, "iter": step, "step": step, "steps_per_epoch": 1000}
    folder.save(Manifest(**place, lineage=[run], data_fingerprint="", config={}), State(weights, {}), folder.steps())
    if is_best:
        best.save_best(folder.path, best.Best(step, "hmean", step, run), weights)
        append("best")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Proxy(http.server.ThreadingHTTPServer):
    def __init__(self, s3):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.s3 = s3
        self.prefix = uuid.uuid4().hex
        self.address = f"s3://runs/{self.prefix}"
        #: It may hold a request, or return a status to answer it with.
        self.before = lambda request: None
        self.after_write = lambda: None
        self.writes = []
        self.one_at_a_time = threading.Lock()

    def step(self):
        return json.loads(self.s3.read(self.prefix, "checkpoint.json") or "{}").get("step")

    def handle_error(self, request, client_address):
        """Clients are killed, and give up."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def answer(self):
        proxy = self.server
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.key = urlsplit(self.path).path.partition(f"{proxy.prefix}/")[2]
        self.is_conditional = "If-Match" in self.headers or "If-None-Match" in self.headers
        status = proxy.before(self)
        headers = [("Content-Length", "0"), ("ETag", '"any"')]
        body = b""
        if status is None:
            with proxy.one_at_a_time, contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.s3.port)) as s3:
                s3.request(self.command, self.path, self.body, dict(self.headers))
                response = s3.getresponse()
                status = response.status
                headers = [pair for pair in response.getheaders() if pair[0] != "Transfer-Encoding"]
                body = response.read()
                if self.command not in ("GET", "HEAD") and self.key != ".lease" and status < 300:
                    proxy.writes.append((self.key, len(self.body), self.headers.get("x-amz-meta-psenet-term")))
                    proxy.after_write()
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer


@pytest.fixture
def proxy(s3, monkeypatch):
    with Proxy(s3) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


@pytest.fixture
def holder(proxy, python, tmp_path):
    """Starts `HOLDER`, and returns it with a function that has it save a step."""

    def start(*arguments):
        command = python("-c", HOLDER, proxy.address, *arguments)

        def save_step(step):
            (tmp_path / f"go-{step}").touch()
            wait_until(lambda: (tmp_path / f"saved-{step}").exists() or command.process.poll() is not None)

        save_step(1)
        wait_until(lambda: proxy.step() == 1 or command.process.poll() is not None)
        assert command.process.poll() is None, command.output
        return command, save_step

    return start


def test_a_kill_after_any_write_leaves_a_whole_run(proxy, s3, monkeypatch):
    """Through a first checkpoint, a step that is saved twice, and an overwrite."""
    client = s3.client()
    contents = {}
    moments = []

    def note_moment():
        etags = {entry["path"]: entry["e_tag"] for entry in client.list(proxy.prefix).collect()}
        etags.pop(f"{proxy.prefix}/.lease")
        contents.update({etag: client.get(path).bytes() for path, etag in etags.items() if etag not in contents})
        is_setting_aside = proxy.writes[-1][0].startswith("generations/replaced/")
        if not is_setting_aside or proxy.writes[-1][0].endswith("replaced/checkpoint.json"):
            moments.append(etags)

    proxy.after_write = note_moment
    for size, step in enumerate([1, 3, 3], 1):
        with claimed(proxy.address) as folder:
            save(folder, step, size=size, is_best=size < 3)
    with claimed(proxy.address, overwrite=True) as folder:
        make_room(folder)
        save(folder, 3, run="second")

    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3.endpoint)
    seen = []
    for number, moment in enumerate(moments):
        for path, etag in moment.items():
            client.put(f"{number}-{path}", contents[etag])
        address = f"s3://runs/{number}-{proxy.prefix}"
        with contextlib.suppress(KeyboardInterrupt), claimed(address) as folder:
            newest = Destination.of("run", address, True, False).find_origin()
            seen.append((newest.run_id, newest.manifest.step) if newest else ("", 0))
            if newest:
                rows = list(read_rows(folder.metrics))
                assert {row["run"] for row in rows} == {newest.run_id}
                assert rows[-1]["step"] >= newest.manifest.step
                record = best.read_best(folder.path)
                assert all(record.step >= row["step"] for row in rows if row["event"] == "best")
                assert record is None or record.val_fingerprint == newest.run_id
            raise KeyboardInterrupt  # which leaves without uploading
    assert seen == sorted(seen)
    assert sorted(set(seen)) == [("", 0), ("first", 1), ("first", 3), ("second", 3)]
    names = ("checkpoint.json", "checkpoint.pdopt", "checkpoint.pdparams")
    checkpoints = [place + name for place in ("", "generations/step-000000003/") for name in names]
    assert s3.keys(proxy.prefix) == [".lease", *checkpoints, "metrics.jsonl"]


def test_a_slow_link_gets_the_rows_and_the_newest_checkpoint_and_large_files_once(proxy, s3, tmp_path):
    arrived = threading.Event()
    let_go = threading.Event()

    def hold(request):
        if request.key.endswith("pdparams"):
            arrived.set()
            let_go.wait()

    size = lease.PART_BYTES // 3
    proxy.before = hold
    with claimed(proxy.address) as folder:
        save(folder, 1, size=size)
        arrived.wait()
        for step in (2, 3, 4):  # which prunes the one that is on its way
            save(folder, step, size=size)
        wait_until(lambda: b'"step": 4' in (s3.read(proxy.prefix, "metrics.jsonl") or b""))
        let_go.set()
    synced = RunFolder(s3.download(proxy.prefix, tmp_path / "synced"))
    assert [open_model(step).weights["w"][-1] for step in (*synced.steps(), synced.path)] == [1, 4, 4]
    sizes = [size for key, size, _ in proxy.writes if key.endswith("pdparams")]
    assert max(sizes) == lease.PART_BYTES
    assert sum(sizes) // (4 * size) == 2


def test_a_folder_that_is_copied_to_a_bucket_goes_on_there_with_all_that_it_has(proxy, s3, tmp_path):
    local = RunFolder(tmp_path / "run")
    local.path.mkdir()
    save(local, 1, is_best=True)
    local.keep(local.newest())
    save(local, 2)
    (local.path / "checkpoint_10ep.pdparams").write_bytes(b"weights")
    s3.upload(local.path, proxy.prefix)
    for place in ("", "generations/step-000000002/"):
        s3.client(proxy.prefix).put(place + "checkpoint.pdparams", b"damaged")
    said = []
    with messages_to(said.append), claimed(proxy.address) as folder:
        assert folder.newest().manifest.step == 1
        save(folder, 3)
    assert f"{proxy.address}/checkpoint.pdparams is damaged" in "".join(said)
    assert s3.read(proxy.prefix, "checkpoint_10ep.pdparams") == b"weights"
    generations = {key.split("/")[1] for key in s3.keys(proxy.prefix) if key.startswith("generations/")}
    assert generations == {"kept-000000001", "step-000000001", "step-000000003"}
    for name, step in [("", 1), ("/checkpoint.pdparams", 3), ("/generations/kept-000000001", 1)]:
        assert open_model(store_at(proxy.address + name).fetch(Need.MODEL)).weights["w"][0] == step


@pytest.mark.parametrize("has_another_come_between", [False, True])
def test_what_a_killed_holder_could_not_upload_is_used_unless_it_is_stale(
    proxy, holder, python, tmp_path, has_another_come_between
):
    command, save_step = holder()
    with pytest.raises(CheckpointError, match=f"is in use by process {command.process.pid}"), claimed(proxy.address):
        pass
    assert store_at(proxy.address).is_in_use()
    proxy.before = lambda request: 503
    save_step(2)
    command.kill()
    proxy.before = lambda request: None
    assert not store_at(proxy.address).is_in_use()

    if has_another_come_between:
        python("-c", RESUMER, proxy.address, env={"XDG_CACHE_HOME": str(tmp_path / "elsewhere")}).finish()
    python("-c", RESUMER, proxy.address).finish()
    assert proxy.step() == (1 if has_another_come_between else 2)
    assert not list((tmp_path / "cache").rglob("*.pdparams"))


@linux_only
def test_a_leader_that_was_frozen_in_a_request_replaces_nothing_of_its_successor(proxy, holder, s3):
    command, save_step = holder(1)
    held = []
    let_go = threading.Event()

    def hold(request):
        if request.headers.get("x-amz-meta-psenet-term") == "1" and request.key != ".lease":
            held.append(request.key)
            let_go.wait()

    proxy.before = hold
    save_step(2)
    wait_until(lambda: len(held) >= 2)  # the rows, and the weights
    command.process.send_signal(signal.SIGSTOP)
    with claimed(proxy.address, Term(2)) as folder:
        save(folder, 2, size=7)
    let_go.set()
    command.process.send_signal(signal.SIGCONT)
    with claimed(proxy.address, Term(3)), pytest.raises(CheckpointError, match="is in use"):
        claimed(proxy.address, Term(2)).__enter__()
    for step in range(3, 100):
        if command.process.poll() is None:
            time.sleep(0.1)
            save_step(step)
    assert "was taken over by" in command.finish(1)
    terms = [term for _, _, term in proxy.writes if term]
    assert terms == sorted(terms)
    assert open_model(store_at(proxy.address).fetch(Need.MODEL)).weights["w"].size == 7


def test_a_leader_writes_nothing_while_in_doubt_or_once_deposed_and_forgets_what_it_had(proxy):
    mandate = Term(1)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(claimed(proxy.address, mandate))
        mandate.error = StorageError("in doubt")
        mandate.error.__cause__ = OSError("etcd is away")
        said = []
        with messages_to(said.append):
            save(folder, 1)
            wait_until(lambda: said)
        assert not proxy.writes
        mandate.error = None
        wait_until(lambda: proxy.step() == 1)
        proxy.before = lambda request: 503
        save(folder, 5, is_best=True)
        mandate.error = StorageError("deposed")
        proxy.before = lambda request: None
        with pytest.raises(StorageError, match="deposed"):
            stack.close()
    lease_of_another = lease.Lease(bucket.Bucket(store_at(proxy.address).address), Term(2))
    lease_of_another.take()
    with claimed(proxy.address, Term(3)) as again:
        assert again == folder
        assert again.newest().manifest.step == 1
        assert best.read_best(again.path) is None


def test_a_holder_on_another_host_is_waited_out_only_if_it_is_silent(proxy, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)
    with contextlib.ExitStack() as stack:
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(locks, "this_host", lambda: "elsewhere")
            stack.enter_context(claimed(proxy.address))
        with pytest.raises(CheckpointError, match="is in use"), claimed(proxy.address):
            pass
        stack.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)
    said = []
    with messages_to(said.append), claimed(proxy.address):
        assert "Waiting up to 1 s" in said[0]


@pytest.mark.parametrize("fault", ["refuses", "ignores"])
def test_a_store_without_conditional_writes_needs_a_mandate(proxy, s3, fault):
    def answer(request):
        if request.is_conditional and fault == "ignores":
            s3.client(proxy.prefix).put(request.key, request.body)
        return {"refuses": 501, "ignores": 200}[fault] if request.is_conditional else None

    proxy.before = answer
    with pytest.raises(CheckpointError, match="has no conditional writes"), claimed(proxy.address):
        pass
    assert not s3.keys(proxy.prefix)
    with claimed(proxy.address, Term(1)) as folder:
        save(folder, 1)
    assert proxy.step() == 1


def test_saving_goes_on_while_the_store_is_down_but_not_for_ever(s3, monkeypatch):
    address = f"s3://runs/{uuid.uuid4().hex}"
    monkeypatch.setattr(files, "WAIT_SECONDS", 0.3)
    said = []
    with messages_to(said.append), contextlib.ExitStack() as stack:
        folder = stack.enter_context(claimed(address))
        said.clear()  # the claim may have had to try again, and that is not this outage
        s3.stop()
        save(folder, 1)
        wait_until(lambda: said)
        s3.start()
        wait_until(lambda: "Uploading works again" in said[-1])
        s3.stop()
        save(folder, 2)
        with pytest.raises(StorageError, match="a resume on this machine uploads it"):
            stack.close()
    assert "does not answer (connection refused). Trying again." in said[0]
    s3.start()
    monkeypatch.setattr(saver, "OUTAGE_SECONDS", 0.3)

    def save_during_an_outage():
        with claimed(address) as folder:
            assert store_at(address).newest_manifest().step == 2
            s3.stop()
            wait_until(lambda: save(folder, 3))

    with pytest.raises(StorageError, match="Uploading has failed for"):
        save_during_an_outage()


@pytest.mark.parametrize("is_silent", [False, True])
def test_a_server_that_is_not_there_is_bad_input(proxy, monkeypatch, is_silent):
    monkeypatch.setattr(files, "WAIT_SECONDS", 0)
    monkeypatch.setattr(bucket, "TIMEOUT_SECONDS", 0.1)
    proxy.before = lambda request: time.sleep(5)
    if not is_silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(StorageError, match="timed out" if is_silent else "refused"), claimed(proxy.address):
        pass


def test_without_the_extra_an_address_is_bad_input(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(ConfigError, match=r"s3://runs/a needs the extra s3"):
        bucket.Bucket(store_at("s3://runs/a").address)


def test_profiles_are_read_and_variables_win(s3, monkeypatch, tmp_path):
    """No client is made here."""
    (tmp_path / "aws-config").write_text("[profile lab]\nregion = eu-west-1\n[profile sso]\nsso_session = work\n")
    (tmp_path / "aws-credentials").write_text("[lab]\naws_access_key_id = key\naws_secret_access_key = 100%\n")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert aws.client_settings() == {"endpoint": s3.endpoint, "region": "us-east-1"}
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.delenv(name)
    keys = {"access_key_id": "key", "secret_access_key": "100%"}
    assert aws.client_settings() == {"endpoint": s3.endpoint, "region": "eu-west-1", **keys}
    for profile, message in [("sso", "export-credentials"), ("none", "has no keys"), ("", "no credentials")]:
        monkeypatch.setenv("AWS_PROFILE", profile)
        with pytest.raises(ConfigError, match=message):
            aws.client_settings()
