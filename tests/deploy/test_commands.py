"""The manifests' commands, word for word, as processes with a pod's variables, host name and files."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path, PurePosixPath

import pytest

from benchmarks.processes import wait_for
from tests.deploy.manifests import objects, on_request, pod_template
from tests.runs import ROOT, TINY, Command, column, free_port, linux_only, manifest, snapshot
from tests.servers import S3Server

pytestmark = [on_request, linux_only]

UNSHARE = ("unshare", "--user", "--map-root-user", "--mount", "--uts")
#: Gives the process a host name and a resolver of its own, which asks no server.
ENTER = 'mount --bind ../hosts /etc/hosts && mount --bind ../nsswitch /etc/nsswitch.conf && hostname "$0" && exec "$@"'
EXEC = ("-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])")


class Kubelet:
    def __init__(self, folder, s3):
        self._folder = folder
        self._s3 = s3
        self._secrets = {"psenet-key": {"key": "of the pods"}, "psenet-s3": {"BUCKET": s3.BUCKET, **s3.variables}}
        self._addresses = {"localhost": "127.0.0.1"}
        self.configure(epoch=3)
        self.started = []
        (folder / "nsswitch").write_text("hosts: files\npasswd: files\n")

    def configure(self, epoch):
        config = f"_base_ = {TINY!r}\ntrain_cfg = dict(log_every=1, epoch={epoch})\n"
        self._config_maps = {"psenet-config": {"config.py": config}}

    def publish(self, name, address):
        self._addresses[name] = address
        (self._folder / "hosts").write_text("".join(f"{value} {key}\n" for key, value in self._addresses.items()))

    def start(self, name, host, added, address="127.0.0.1", command=None):
        """`added` are the variables from the pod's controller. `command` replaces the manifest's."""
        template = pod_template(name)
        (container,) = template["spec"]["containers"]
        folder = self._folder / f"pod-{len(self.started)}"
        folder.mkdir()
        self.publish(host, address)
        self._mount(template["spec"], container, folder)
        variables = self._variables(template, container, address) | added
        words = [*container.get("command", ["psenet"]), *container.get("args", [])]
        words = [re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], word) for word in words]
        variables |= {"HOSTNAME": host, "HOME": str(folder), "XDG_CACHE_HOME": str(folder / ".cache")}
        variables |= {"NO_PROXY": "*", "no_proxy": "*"}
        variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        prefix = (*UNSHARE, "sh", "-c", ENTER, host)
        self.started.append(Command(*EXEC, *(command or words), cwd=folder, env=variables, prefix=prefix))
        return self.started[-1]

    def run_of(self, name):
        folder = self._folder / "downloaded"
        shutil.rmtree(folder, ignore_errors=True)
        return self._s3.download(f"psenet-{name}", folder)

    def _variables(self, template, container, address):
        fields = {f"metadata.labels['{name}']": value for name, value in template["metadata"]["labels"].items()}
        fields["status.podIP"] = address
        variables = {}
        for source in container.get("envFrom", ()):
            variables |= self._secrets[source["secretRef"]["name"]]
        for entry in container["env"]:
            match entry["valueFrom"]:
                case {"fieldRef": {"fieldPath": path}}:
                    variables[entry["name"]] = fields[path]
                case {"secretKeyRef": {"name": secret, "key": key}}:
                    variables[entry["name"]] = self._secrets[secret][key]
        return variables

    def _mount(self, spec, container, folder):
        """`folder` stands for the container's working folder."""
        paths = {mount["name"]: PurePosixPath(mount["mountPath"]) for mount in container["volumeMounts"]}
        for volume in spec.get("volumes", ()):
            if "configMap" in volume:
                mounted = folder / paths[volume["name"]].relative_to(container["workingDir"])
                mounted.mkdir()
                for name, text in self._config_maps[volume["configMap"]["name"]].items():
                    (mounted / name).write_text(text)


@pytest.fixture
def s3(tmp_path_factory):
    """One for each test, since a manifest names its run."""
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def kubelet(tmp_path, s3):
    if subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("needs user namespaces")
    kubelet = Kubelet(tmp_path, s3)
    yield kubelet
    for pod in kubelet.started:
        pod.kill()


def indexed(kubelet, name, index):
    return kubelet.start(name, f"psenet-{name}-{index}", {"JOB_COMPLETION_INDEX": str(index)})


def workers(kubelet, command=None):
    """As Kubeflow's operator starts them."""
    job = objects("paddlejob")["PaddleJob"]
    name = job["metadata"]["name"]
    count = job["spec"]["paddleReplicaSpecs"]["Worker"]["replicas"]
    (port,) = pod_template("paddlejob")["spec"]["containers"][0]["ports"]
    pods = []
    for index in range(count):
        host = f"{name}-worker-0" if index else "127.0.0.1"
        added = {"PADDLE_JOB_ID": name, "PADDLE_NNODES": str(count), "PADDLE_MASTER": f"{host}:{port['containerPort']}"}
        pods.append(kubelet.start("paddlejob", f"{name}-worker-{index}", added, command=command))
    return pods


def require_one_finished_run(kubelet, name, pods):
    for pod in pods:
        assert f"Training on {len(pods)} nodes" in pod.finish()
    run = kubelet.run_of(name)
    assert column(run, "step") == list(range(1, manifest(run)["steps"] + 1))


def test_the_fixed_job_waits_for_the_name_of_pod_0_and_finishes(kubelet):
    second = indexed(kubelet, "fixed", 1)
    wait_for(lambda: "the name does not resolve" in second.output or second.process.poll() is not None)
    first = indexed(kubelet, "fixed", 0)
    service = objects("fixed")["Service"]["metadata"]["name"]
    assert pod_template("fixed")["spec"]["subdomain"] == service
    kubelet.publish(f"psenet-fixed-0.{service}", "127.0.0.1")
    require_one_finished_run(kubelet, "fixed", [second, first])


def test_the_fixed_job_goes_on_with_a_new_pod_0_that_has_another_address_and_an_empty_disk(kubelet, s3):
    kubelet.configure(epoch=12)
    kubelet.publish("psenet-fixed-0.psenet-fixed", "127.0.0.2")
    doomed = indexed(kubelet, "fixed", 0)
    second = indexed(kubelet, "fixed", 1)
    wait_for(lambda: s3.read("psenet-fixed", "checkpoint.json"), pause=0.2)
    doomed.kill()
    kubelet.publish("psenet-fixed-0.psenet-fixed", "127.0.0.3")
    require_one_finished_run(kubelet, "fixed", [indexed(kubelet, "fixed", 0), second])
    assert column(kubelet.run_of("fixed"), "step", "resume")[-1] > 0


def test_the_elastic_job_finishes_on_two_pods_and_a_late_one_changes_nothing(kubelet):
    kubelet.publish(objects("etcd")["Service"]["metadata"]["name"], "127.0.23.79")
    kubelet.start("etcd", "psenet-etcd-0", {}, address="127.0.23.79")
    require_one_finished_run(kubelet, "elastic", [indexed(kubelet, "elastic", index) for index in (1, 6)])

    def saved():
        return {path: content for path, content in snapshot(kubelet.run_of("elastic")).items() if ".pd" in path.name}

    before = saved()
    indexed(kubelet, "elastic", 0).finish()
    assert before
    assert saved() == before


def test_the_paddle_job_finishes(kubelet):
    require_one_finished_run(kubelet, "paddlejob", workers(kubelet))


def test_paddles_launcher_makes_one_run_of_a_paddle_jobs_pods(kubelet):
    launcher = ["python", "-m", "paddle.distributed.launch", ROOT / "dist_train.py"]
    for pod in workers(kubelet, [*launcher, "config/config.py", "--checkpoint", "s3://runs/psenet-launched"]):
        pod.finish()
    assert json.loads((kubelet.run_of("launched") / "status.json").read_text())["ranks"] == 2


def test_psenet_run_makes_one_group_of_a_paddle_jobs_pods(kubelet, tmp_path):
    script = tmp_path / "count.py"
    script.write_text(
        "import pathlib, paddle, paddle.distributed as dist\n"
        "dist.init_parallel_env()\n"
        "count = paddle.ones([1])\n"
        "dist.all_reduce(count)\n"
        "pathlib.Path(__file__).with_name(f'rank-{dist.get_rank()}').write_text(str(count.item()))\n"
    )
    for pod in workers(kubelet, ["psenet", "run", "--nprocs", "2", script]):
        pod.finish()
    assert [path.read_text() for path in tmp_path.glob("rank-*")] == ["4.0"] * 4


def test_the_operators_variables_do_not_disturb_an_evaluation_on_two_ranks(python, dist_train):
    dist_train("-o", "data.val.type=GeneratedText", "data.val.length=4", "train_cfg.epoch=1").finish()
    variables = {"PADDLE_NNODES": "3", "PADDLE_MASTER": f"127.0.0.1:{free_port()}"}
    assert "hmean" in python("-m", "psenet", "evaluate", "run", "--nprocs", 2, env=variables).finish()
