"""Real servers on loopback, for the tests that need one. `.ci/run` installs them."""

import os
import shutil
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

from tests.runs import ROOT, free_port


def find_program(name, package):
    """Skips the test where it is missing."""
    found = shutil.which(name) or shutil.which(name, path=ROOT / "build" / "servers" / "bin")
    if not found:
        pytest.skip(f"needs {name}, from {package}, on the PATH or in build/servers/bin")
    return found


class Server:
    """It can be stopped, and started again on the same port and data."""

    def __init__(self, folder, command, health_url, variables=None):
        self.process = None
        self._log = Path(folder, "server.log")
        self._command = [str(part) for part in command]
        self._health_url = health_url
        self._variables = {"PATH": os.environ["PATH"], "HOME": str(folder), **(variables or {})}

    def start(self):
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(self._command, env=self._variables, stdout=log, stderr=log)
        deadline = time.monotonic() + 60
        while not self._is_ready():
            assert self.process.poll() is None, self._log.read_text()
            assert time.monotonic() < deadline, self._log.read_text()
            time.sleep(0.05)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def _is_ready(self):
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self._health_url, timeout=5):
                return True
        except OSError:
            return False


class S3Server(Server):
    """MinIO, with one bucket."""

    BUCKET = "runs"
    KEY = "key-of-the-tests"
    SECRET = "secret-of-the-tests"

    def __init__(self, folder):
        program = find_program("minio", "conda-forge's minio-server")
        self.port = free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        data = Path(folder, "data")
        (data / self.BUCKET).mkdir(parents=True)
        variables = {
            "MINIO_ROOT_USER": self.KEY,
            "MINIO_ROOT_PASSWORD": self.SECRET,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        command = [program, "server", "--quiet", "--address", f"127.0.0.1:{self.port}", data]
        super().__init__(folder, command, f"{self.endpoint}/minio/health/cluster", variables)

    @property
    def variables(self):
        """What a client needs. With them it looks for no other endpoint, and for no other credentials."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.KEY,
            "AWS_SECRET_ACCESS_KEY": self.SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
        }

    def client(self, prefix=None):
        from obstore.store import S3Store

        return S3Store(
            self.BUCKET,
            prefix=prefix,
            endpoint=self.endpoint,
            aws_endpoint_url_s3=self.endpoint,  # else its variable would win
            access_key_id=self.KEY,
            secret_access_key=self.SECRET,
            region="us-east-1",
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def keys(self, prefix):
        return sorted(entry["path"] for entry in self.client(prefix).list().collect())

    def read(self, prefix, key):
        """None if there is no such object."""
        try:
            return bytes(self.client(prefix).get(key).bytes())
        except FileNotFoundError:
            return None

    def download(self, prefix, folder):
        """As `aws s3 sync` does."""
        client = self.client(prefix)
        for key in self.keys(prefix):
            Path(folder, key).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, key).write_bytes(client.get(key).bytes())
        return Path(folder)

    def upload(self, folder, prefix):
        client = self.client(prefix)
        for path in Path(folder).rglob("*"):
            if path.is_file():
                client.put(path.relative_to(folder).as_posix(), path.read_bytes())


class EtcdServer(Server):
    def __init__(self, folder, also_on=None):
        program = find_program("etcd", "Debian's etcd-server")
        self.port = free_port()
        clients = f"http://127.0.0.1:{self.port}"
        peers = f"http://127.0.0.1:{free_port()}"
        command = [program, "--data-dir", Path(folder, "data"), "--initial-cluster", f"default={peers}"]
        listening = f"{clients},http://{also_on}:{self.port}" if also_on else clients
        command += ["--listen-client-urls", listening, "--advertise-client-urls", clients]
        command += ["--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers]
        super().__init__(folder, command, f"{clients}/health")

    def master(self, job="job"):
        return f"etcd://127.0.0.1:{self.port}/{job}"
