"""The manifests on a real API server and Job controller. No pod runs: the tests report its end, as a kubelet would."""

import subprocess
import uuid

import pytest
import requests
import yaml

from benchmarks.processes import wait_for
from tests.deploy.manifests import FOLDER, objects, on_request, pod_template
from tests.runs import free_port
from tests.servers import EtcdServer, Server, find_program

pytestmark = on_request

PACKAGE = "conda-forge's kubernetes-server"
TOKEN = "token-of-the-tests"
PLURALS = {
    "Job": "jobs",
    "NetworkPolicy": "networkpolicies",
    "Pod": "pods",
    "Service": "services",
    "StatefulSet": "statefulsets",
}


class ApiServer(Server):
    def __init__(self, folder, etcd):
        port = free_port()
        key = folder / "accounts.key"
        subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
        (folder / "tokens.csv").write_text(f"{TOKEN},tests,1,system:masters\n")
        self.url = f"https://127.0.0.1:{port}"
        self.certificate = folder / "apiserver.crt"
        options = {
            "etcd-servers": f"http://127.0.0.1:{etcd.port}",
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": port,
            "cert-dir": folder,
            "token-auth-file": folder / "tokens.csv",
            "service-account-issuer": self.url,
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-cluster-ip-range": "10.0.0.0/24",
            "disable-admission-plugins": "ServiceAccount",
        }
        command = [find_program("kube-apiserver", PACKAGE), *(f"--{name}={value}" for name, value in options.items())]
        super().__init__(folder, command, health_url=None)

    def call(self, method, path, body=None):
        headers = {"Authorization": f"Bearer {TOKEN}"}
        if method == "PATCH":
            headers["Content-Type"] = "application/merge-patch+json"
        with requests.Session() as session:
            session.trust_env = False  # no proxy
            return session.request(
                method, self.url + path, json=body, headers=headers, verify=str(self.certificate), timeout=30
            )

    def _is_ready(self):
        try:
            return self.call("GET", "/readyz").ok
        except OSError:
            return False


class JobController(Server):
    def __init__(self, folder, api):
        config = {
            "clusters": [{"name": "it", "cluster": {"server": api.url, "certificate-authority": str(api.certificate)}}],
            "users": [{"name": "it", "user": {"token": TOKEN}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "current-context": "it",
        }
        (folder / "config").write_text(yaml.safe_dump(config))
        command = [find_program("kube-controller-manager", PACKAGE), f"--kubeconfig={folder / 'config'}"]
        command += ["--controllers=job-controller", "--leader-elect=false", "--secure-port=0"]
        super().__init__(folder, command, health_url=None)

    def _is_ready(self):
        return True


class Namespace:
    """It admits only pods that meet the strictest of the Pod Security Standards."""

    def __init__(self, api):
        self._api = api
        self._name = uuid.uuid4().hex
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        api.call("POST", "/api/v1/namespaces", {"metadata": {"name": self._name, "labels": labels}}).raise_for_status()

    def create(self, entry):
        return self._api.call("POST", f"{self._path(entry['apiVersion'], entry['kind'])}?fieldValidation=Strict", entry)

    def start(self, name):
        self.create(objects(name)["Job"]).raise_for_status()

    def pending(self, *indexes):
        """Waits until the pods that have not ended are those, and returns their names by index."""

        def names():
            pods = self._api.call("GET", self._path("v1", "Pod")).json()["items"]
            return {
                int(pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"]): pod["metadata"]["name"]
                for pod in pods
                if pod["status"]["phase"] == "Pending"
            }

        wait_for(lambda: set(names()) == set(indexes), pause=0.2)
        return names()

    def end(self, pod, code, *conditions):
        container = {"name": "psenet", "state": {"terminated": {"exitCode": code}}}
        status = {
            "phase": "Failed" if code else "Succeeded",
            "conditions": [{"type": condition, "status": "True"} for condition in conditions],
            "containerStatuses": [container],
        }
        self._api.call("PATCH", f"{self._path('v1', 'Pod')}/{pod}/status", {"status": status}).raise_for_status()

    def status(self):
        (job,) = self._api.call("GET", self._path("batch/v1", "Job")).json()["items"]
        return job["status"]

    def outcome(self):
        def ending():
            return {condition["type"] for condition in self.status().get("conditions", ())} & {"Complete", "Failed"}

        return wait_for(ending, pause=0.2).pop()

    def _path(self, version, kind):
        return f"/{'api' if version == 'v1' else 'apis'}/{version}/namespaces/{self._name}/{PLURALS[kind]}"


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with (
        EtcdServer(tmp_path_factory.mktemp("etcd")) as etcd,
        ApiServer(tmp_path_factory.mktemp("api"), etcd) as server,
        JobController(tmp_path_factory.mktemp("controller"), server),
    ):
        yield server


@pytest.fixture
def namespace(api):
    return Namespace(api)


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.yaml")))
def test_a_manifest_is_accepted_without_a_warning(namespace, name):
    for entry in objects(name).values():
        if entry["kind"] == "PaddleJob":  # the server lacks Kubeflow's definition, so it gets one of the pods
            template = pod_template(name)
            entry = {"apiVersion": "v1", "kind": "Pod", **template, "metadata": template["metadata"] | {"name": "pod"}}
        answer = namespace.create(entry)
        assert answer.status_code == 201, answer.text
        assert answer.headers.get("Warning") is None


def test_a_misspelt_field_is_refused(namespace):
    job = objects("fixed")["Job"]
    job["spec"]["backofLimit"] = 1
    assert 'unknown field "spec.backofLimit"' in namespace.create(job).json()["message"]


def test_a_fixed_job_counts_no_eviction_and_no_saved_stop(namespace):
    namespace.start("fixed")
    pods = namespace.pending(0, 1)
    namespace.end(pods[0], 137, "DisruptionTarget")
    namespace.end(pods[1], 75)
    replacements = namespace.pending(0, 1)
    assert "failed" not in namespace.status()
    namespace.end(replacements[0], 0)
    assert namespace.outcome() == "Complete"


def test_a_fixed_job_ends_at_wrong_input(namespace):
    namespace.start("fixed")
    namespace.end(namespace.pending(0, 1)[1], 2)
    assert namespace.outcome() == "Failed"


def test_an_elastic_job_outlasts_a_refused_newcomer_and_completes(namespace):
    namespace.start("elastic")
    namespace.end(namespace.pending(0, 1, 2, 3)[3], 2)
    for pod in namespace.pending(0, 1, 2, 4).values():
        namespace.end(pod, 0)
    assert namespace.outcome() == "Complete"


def test_an_elastic_job_completes_without_the_pods_that_found_no_machine(namespace):
    namespace.start("elastic")
    pods = namespace.pending(0, 1, 2, 3)
    namespace.end(pods[1], 0)
    namespace.end(pods[3], 0)
    assert namespace.outcome() == "Complete"
    assert namespace.pending() == {}


def test_an_elastic_job_ends_if_every_pod_has_wrong_input(namespace):
    namespace.start("elastic")
    for indexes in (range(4), range(4, 8)):
        for pod in namespace.pending(*indexes).values():
            namespace.end(pod, 2)
    assert namespace.outcome() == "Failed"
